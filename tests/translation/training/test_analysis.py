import ast

import pytest

from tests.translation.training.cases import REFUSED, analysed, case_of, folder_of
from torchport.translation.training.analysis import training_ops
from torchport.translation.training.formulas import rate_expression
from torchport.translation.training.objectives import Part
from torchport.translation.training.plan import TrainingError
from torchport.translation.training.terms import STEP
from torchport_compat.graph import Ref, read_graph


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_accounted_for_is_named(name):
    with pytest.raises(TrainingError, match=f"'[^']*{case_of(name)['refused']}[^']*'"):
        analysed(name)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("exponential", "optim.exponential_decay(0.5, step, 3, 0.7)"),
        ("staircase", "optim.exponential_decay(0.5, step * 8, 20, 0.7, staircase=True)"),
        ("inverse_time", "optim.inverse_time_decay(0.5, step, 2, 0.6, staircase=True)"),
        ("piecewise", "optim.piecewise_constant(step, [4, 7], [0.5, 0.1, 0.3])"),
        ("polynomial", "optim.polynomial_decay(0.5, step, 8, 0.05, 2)"),
        ("cycle", "optim.polynomial_decay(0.5, step, 4, 0.05, 1, cycle=True)"),
        ("cosine", "optim.cosine_decay(0.5, step, 8, 0.1)"),
        ("restarts", "optim.cosine_decay_restarts(0.5, step, 5, 1.5, 0.8, 0.1)"),
        ("linear_cosine", "optim.linear_cosine_decay(0.5, step, 8, 0.7, 0.1, 0.01)"),
        ("warm_up", "0.05 * step if step < 6 else optim.cosine_decay(0.3, step - 6, 9, 0)"),
    ],
)
def test_a_rate_reads_as_it_was_written(name, source):
    rate = analysed(f"rate_{name}").updates[0].rate
    assert ast.unparse(rate_expression(rate, {STEP: "step"})) == source


def test_the_loss_is_found_though_no_edge_leads_to_it():
    (regularized,) = analysed("regularized").objectives
    assert (str(regularized), regularized.parts) == ("AddN:0", (Part(1, Ref("Mean")),))
    assert regularized.penalties == ((0.025, 2, ("hidden/kernel", "logits/kernel")),)
    assert str(*analysed("towers").objectives) == "0.5 * a/Mean:0 + 0.5 * b/Mean:0"
    partly = analysed("reports_less", loss=Ref("Mean"))
    assert (str(*partly.objectives), str(partly.reported)) == ("add:0", "Mean:0")
    assert str(*analysed("actor_by_fed_gradient").objectives) == "Tanh:0 along Neg:0"


@pytest.mark.parametrize(
    ("name", "reduction"),
    [("adam", "mean"), ("summed", "sum"), ("unreduced", "sum"), ("penn_treebank", "mean")],
)
def test_a_summed_loss_is_told_from_a_mean(name, reduction):
    assert analysed(name).reduction == reduction


def test_each_training_op_has_its_own_variables_and_slots():
    assert training_ops(read_graph(folder_of("adversarial"))) == ["Momentum", "judging"]
    assert analysed("adversarial").frozen == ("maker/kernel", "maker/bias")
    slots = analysed("second_op").updates[0].slots
    assert slots == {"m": "hidden/kernel/Adam_2", "v": "hidden/kernel/Adam_3"}
