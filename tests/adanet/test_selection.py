"""Moving averages, evaluators, NaN candidates and reports."""

import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.adanet.searches import HELD_OUT, Built, Net, X, Y, always, batches, optimizer, search
from torchport import adanet
from torchport.runtime import NanLossError
from torchport_compat.errors import ConfigError, TorchportWarning


class Constant(nn.Module):
    """Always favours one class."""

    def __init__(self, favourite):
        super().__init__()
        self.register_buffer("logits", 3 * F.one_hot(torch.tensor(favourite), 3).float())

    def forward(self, features):
        return self.logits.expand(len(features), 3)


def favouring(favourite, name=None):
    return Built(name or f"says_{favourite}", lambda: Net(Constant(favourite)))


def labelled(*classes):
    return [(X[:4], torch.full((4,), each)) for each in classes]


def exploding(name="nan"):
    return Built(name, make_optimizer=lambda parameters: torch.optim.SGD(parameters, math.inf))


class InTurn(adanet.Generator):
    def __init__(self, *turns):
        self.turns, self.calls = turns, {}

    def generate_candidates(self, previous, iteration_number, previous_reports, all_reports):
        self.calls[iteration_number] = previous, previous_reports, all_reports
        return self.turns[iteration_number]


def members(estimator):
    return [member.key for member in estimator.ensemble().subnetworks]


def test_the_average_is_debiased_restarts_each_iteration_and_a_lone_candidates_stays_fresh():
    right, wrong = (F.cross_entropy(Constant(0)(X[:1]), torch.tensor([n])).item() for n in (0, 1))
    estimator = search(None, always(favouring(0)), steps=2)
    expected = [
        right,
        (0.09 * right + 0.1 * wrong) / 0.19,
        wrong,
        (0.09 * wrong + 0.1 * right) / 0.19,
    ]
    data = labelled(0, 1, 1, 0)
    for step, average in enumerate(expected, 1):
        iteration = estimator.train(data, steps=1).module
        assert iteration.global_step == step
        assert [*iteration.moving_averages().values()] == pytest.approx(
            [average] * len(iteration.candidates)
        )


def test_ties_go_to_the_first_candidate_which_is_the_previous_ensemble(tmp_path):
    estimator = search(tmp_path, always(favouring(0, "b"), favouring(0, "a")), steps=2)
    assert members(estimator.train(labelled(0), steps=6)) == ["t0_b"]
    files = [json.loads((tmp_path / f"architecture-{n}.json").read_text()) for n in range(3)]
    assert [each["subnetworks"] for each in files] == [
        [{"builder_name": "b", "iteration_number": 0}]
    ] * 3


@pytest.mark.parametrize("evaluator", [None, adanet.Evaluator(labelled(0))])
@pytest.mark.parametrize("steps", [3, 4])
def test_force_grow_also_holds_for_the_last_iteration(evaluator, steps):
    for force_grow, expected in [(False, ["t0_says_0"]), (True, ["t0_says_0", "t1_says_1"])]:
        generator = InTurn([favouring(0)], [favouring(1), favouring(2)])
        estimator = search(None, generator, steps=2, force_grow=force_grow, evaluator=evaluator)
        assert members(estimator.train(labelled(0), steps=steps)) == expected


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    ("options", "winner"),
    [
        ({}, 2),
        ({"steps": 1}, 1),
        ({"metric_name": "accuracy", "objective": "maximize"}, 2),
        ({"metric_name": "accuracy"}, 0),
        ({"metric_name": "ones", "objective": "maximize"}, 1),
    ],
)
def test_an_evaluator_chooses_on_its_own_data_also_in_mid_iteration(options, winner, steps):
    estimator = search(
        generator=always(*map(favouring, range(3))),
        steps=2,
        evaluator=adanet.Evaluator(labelled(1, 2, 2), **options),
        metric_fn=lambda predictions: {"ones": predictions["class_ids"] == 1},
    )
    assert members(estimator.train(labelled(0), steps=steps)) == [f"t0_says_{winner}"]


@pytest.mark.parametrize("steps", [1, 4])  # after one step only the weights are NaN
@pytest.mark.parametrize("evaluator", [None, adanet.Evaluator(batches(HELD_OUT), "accuracy")])
def test_a_nan_candidate_is_dropped_with_a_warning_and_harms_no_other(evaluator, steps, tmp_path):
    options = {"steps": steps, "evaluator": evaluator, "force_grow": True}
    options["config"] = {"seed": 0, "gradient_clip_val": 0.5}
    estimator = search(tmp_path, always(exploding(), Built("sound")), **options)
    with pytest.warns(TorchportWarning, match=r"t\d_nan_grow.* is dropped") as caught:
        estimator.train(batches(), steps=2 * steps)
    assert sum(each.category is TorchportWarning for each in caught) == 2
    alone = search(None, always(Built("sound")), **options).train(batches(), steps=2 * steps)
    torch.testing.assert_close(estimator.ensemble().state_dict(), alone.ensemble().state_dict())


def test_if_every_candidate_is_nan_the_run_stops_and_keeps_its_checkpoints(tmp_path):
    generator = InTurn([Built("sound")], [exploding("a"), exploding("b")])
    estimator = search(tmp_path, generator, force_grow=True)
    with pytest.raises(NanLossError, match=r"Every candidate .* iteration 1, by step 6"):
        estimator.train(batches(), steps=8)
    assert estimator.latest_checkpoint().name == "torchport-4.ckpt"
    assert members(estimator) == ["t0_sound"]
    with pytest.warns(TorchportWarning):  # without force_grow, the previous ensemble still stands
        assert members(search(tmp_path, generator).train(batches(), steps=4)) == ["t0_sound"]


class Reporting(Built):
    def build_subnetwork_report(self):
        metrics = {"top": lambda subnetwork, labels: subnetwork.logits.argmax(1)}
        return adanet.Report({"kind": self.name}, {"size": torch.tensor(3)}, metrics)


def test_generators_see_the_previous_ensemble_and_the_reports_also_after_a_restart(tmp_path):
    builders = [Reporting(f"says_{n}", lambda n=n: Net(Constant(n))) for n in (1, 2)]
    options = {
        "report_materializer": adanet.ReportMaterializer(labelled(2, 1, 1, 0), steps=3),
        "report_dir": tmp_path / "elsewhere",
    }
    search(tmp_path, InTurn(builders, builders), **options).train(labelled(2), steps=8)
    generator = InTurn(builders, builders, builders)
    search(tmp_path, generator, **options).train(labelled(2), steps=1)

    assert generator.calls[0] == (None, [], [])
    previous, (report,), everything = generator.calls[2]
    assert [each.name for each in previous.weighted_subnetworks] == ["says_2"]
    assert (report.hparams, report.attributes) == ({"kind": "says_2"}, {"size": 3})
    assert (report.metrics["top"], report.metrics["accuracy"]) == pytest.approx((2, 1 / 3))
    assert report.metrics["adanet_loss"] == pytest.approx(report.metrics["loss"])
    assert [(r.iteration_number, r.name, r.included_in_final_ensemble) for r in everything] == [
        (0, "says_1", False),
        (0, "says_2", True),
        (1, "previous_ensemble", False),
        (1, "says_1", False),
        (1, "says_2", False),
    ]
    written = json.loads((tmp_path / "elsewhere/iteration_reports.json").read_text())["reports"]
    assert [adanet.MaterializedReport(**each) for each in written] == everything


def test_a_schedule_counts_from_the_start_of_its_iteration():
    generator = always(Built("a", make_optimizer=optimizer("sgd", lambda step: 1 / (1 + step))))
    iteration = search(None, generator).train([(X, Y)], steps=6).module
    assert iteration.named_optimizers["subnetwork/t1_a"].param_groups[0]["lr"] == 1 / 3


def test_an_unknown_metric_is_refused_at_once():
    with pytest.raises(ConfigError, match="Did you mean 'accuracy'"):
        search(evaluator=adanet.Evaluator(batches(), "acuracy"))
