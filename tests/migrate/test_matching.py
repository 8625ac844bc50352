"""Which evidence decides, and what happens when none does."""

import pytest
import torch
from torch import nn

from tests.helpers.weights import assert_same_weights, snapshot
from tests.migrate import ports
from tests.migrate.recordings import difference, load, load_warned, recording
from torchport import load_tf_checkpoint
from torchport import nn as tf
from torchport.migrate import MappingError
from torchport_compat import CheckpointError, open_checkpoint
from torchport_compat.checkpoint.roles import Kind, Role
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.mapping.checkpoint_metadata import CheckpointMetadata
from torchport_compat.mapping.planner import Variables, make_plan
from torchport_compat.mapping.rules import Rules
from torchport_compat.mapping.trace import trace_module


def chain(names):
    """Twelve square layers that run in the order of `names`, but are declared in reverse."""

    def run(net, x):
        for name in names[:-1]:
            x = getattr(net, name)(x).tanh()
        return getattr(net, names[-1])(x)

    return ports.Net(run, **{name: nn.Linear(3, 3) for name in reversed(names)})


def evidence(report):
    return {match.evidence for match in report.matches}


TF_NAMES = ["dense", *(f"dense_{n}" for n in range(1, 12))]


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize(
    "names",
    [
        [f"dense_{n}" for n in range(1, 13)],
        ["stem", *TF_NAMES[:-1]],
        [f"fc{n}" for n in range(12, 0, -1)],
        list("qwertyuiopas"),
    ],
    ids=["counted from one", "shifted by a stem", "counted down", "unrelated"],
)
def test_misleading_names_and_declared_order_do_not_decide(names, graph):
    net = chain(names)
    report = load(net, "deep_dense", graph)
    assert difference(net, "deep_dense") < 1e-5
    assert evidence(report) == {"graph" if graph else "order"}
    assert ("order alone" in str(report)) == bool(report.by_order) == (not graph)


def test_two_thousand_layers_keep_their_order():
    scopes = ["dense", *(f"dense_{n}" for n in range(1, 2000))]
    shapes = {f"{scope}/kernel": (2, 2) for scope in sorted(scopes)}
    variables = Variables(shapes, dict.fromkeys(shapes, Role(Kind.WEIGHT)), CheckpointMetadata())
    net = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in scopes))
    plan = make_plan(variables, net, trace_module(net, torch.ones(1, 2)), Rules())
    assert [match.variable for match in plan.matches] == [f"{scope}/kernel" for scope in scopes]


def test_equal_names_need_no_run():
    net = chain(TF_NAMES)
    report = load(net, "deep_dense", graph=False, example_inputs=None)
    assert difference(net, "deep_dense") < 1e-5
    assert evidence(report) == {"name"}


def test_names_beat_the_graph_but_the_conflict_is_named():
    net = chain([TF_NAMES[1], TF_NAMES[0], *TF_NAMES[2:]])
    with pytest.warns(TorchportWarning, match="dense_1 and dense were matched by name"):
        report = load_warned(net, "deep_dense")
    assert report.names["net/dense/kernel"] == "dense.weight"


def test_declared_order_is_used_without_inputs_and_said_so():
    net = ports.deep_dense()
    with pytest.warns(TorchportWarning, match=r"could not be checked.*order they were declared"):
        load_warned(net, "deep_dense", example_inputs=None)
    assert difference(net, "deep_dense") < 1e-5


def test_words_tell_layers_apart():
    net = nn.ModuleDict({"right_head": nn.Linear(3, 3), "left_head": nn.Linear(3, 3)})
    report = load_tf_checkpoint(net, recording("twins"))
    assert report.names["left/kernel"] == "left_head.weight"
    assert evidence(report) == {"name"}


def test_a_real_ambiguity_is_an_error_that_offers_a_map(tmp_path):
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    before, inputs = snapshot(net), (torch.ones(1, 3),)
    with pytest.raises(MappingError, match=r"ambiguous which of left, right.* 0, 1") as caught:
        load_tf_checkpoint(net, recording("twins"), example_inputs=inputs)
    assert_same_weights(net, before)
    assert "{from: left, to: '0'}" in str(caught.value)

    edited = caught.value.draft.replace("'0'", "X").replace("'1'", "0").replace("X", "1")
    (tmp_path / "map.yaml").write_text(edited)
    report = load_tf_checkpoint(net, recording("twins"), name_map=tmp_path / "map.yaml")
    assert evidence(report) == {"rule"}
    left = torch.from_numpy(open_checkpoint(recording("twins"))["left/kernel"])
    assert torch.equal(net[1].weight, left.T)


def test_unnamed_norm_variables_are_not_guessed():
    with pytest.raises(MappingError, match=r"ambiguous which of net/Variable"):
        load(ports.handmade_norm(), "handmade_norm", graph=False)


def test_a_stray_variable_is_named_and_training_state_is_not():
    net = nn.Linear(2, 3)
    with pytest.raises(MappingError, match=r"variable stray \[5\] has no parameter") as caught:
        load_tf_checkpoint(net, recording("stray"))
    assert "Adam" not in str(caught.value)
    report = load_tf_checkpoint(net, recording("stray"), name_map={"stray": None})
    assert (report.ignored, report.global_step) == (["stray"], 7)
    assert report.other["global_step"] == "counter"
    assert report.other["fc/kernel/Adam_1"] == "optimizer slot"
    assert {*report.names, *report.ignored, *report.other} == set(open_checkpoint(report.path))


def test_a_lone_variable_fills_a_bare_parameter_or_a_buffer_of_its_name():
    stored = torch.from_numpy(open_checkpoint(recording("stray"))["stray"])
    with_parameter, with_buffer = nn.Linear(2, 3), nn.Linear(2, 3)
    with_parameter.extra = nn.Parameter(torch.zeros(1, 5))
    with_buffer.register_buffer("stray", torch.zeros(5))
    with_buffer.register_buffer("table", torch.zeros(5))
    for net in (with_parameter, with_buffer):
        load_tf_checkpoint(net, recording("stray"))
    assert torch.equal(with_parameter.extra[0], stored)
    assert torch.equal(with_buffer.stray, stored)
    assert not with_buffer.table.any()


def test_a_shape_mismatch_names_both_sides_and_changes_nothing():
    net = ports.conv_batch_norm()
    net[-1] = nn.Linear(24, 5)
    before = snapshot(net)
    with pytest.raises(MappingError, match=r"net/dense/kernel .* 10.weight.*\[24, 3\].*\[5, 24\]"):
        load(net, "conv_batch_norm")
    assert_same_weights(net, before)


def test_a_missing_bias_is_named():
    net = ports.square_flatten()
    net.hidden = nn.Linear(12, 12, bias=False)
    with pytest.raises(MappingError, match=r"variable net/dense/bias \[12\] has no parameter"):
        load(net, "square_flatten")


def test_a_gamma_that_would_train_needs_a_variable():
    net = ports.slim_scopes().requires_grad_(True)
    with pytest.raises(MappingError, match=r"1\.1\.weight \[3\] has no variable.*freeze it"):
        load(net, "slim_scopes")
    assert load(ports.slim_scopes(), "slim_scopes").constants["1.1.weight"] == 1


def test_a_transposed_kernel_does_not_go_into_an_ordinary_convolution():
    net = ports.volume()
    net[3] = nn.Conv3d(2, 2, 2, padding=1)
    with pytest.raises(MappingError, match="kernel of a transposed convolution"):
        load(net, "volume")


@pytest.mark.parametrize("graph", [True, False])
def test_lenient_loads_a_backbone_under_a_new_head(graph):
    whole, net = ports.deep_dense(), ports.deep_dense()
    net[-1] = nn.Linear(3, 7)
    head = net[-1].weight.clone()
    load(whole, "deep_dense")
    report = load(net, "deep_dense", graph, strict=False)
    assert_same_weights(net[:-1], snapshot(whole[:-1]))
    assert torch.equal(net[-1].weight, head)
    assert [(m.variable, m.parameter) for m in report.mismatched] == [
        ("net/dense_11/kernel", "22.weight"),
        ("net/dense_11/bias", "22.bias"),
    ]
    assert "Not loaded: net/dense_11/kernel" in str(report)


def test_lenient_lists_what_is_left_on_each_side():
    net = nn.ModuleDict({"fc": nn.Linear(2, 3), "norm": nn.LayerNorm(3)})
    report = load_tf_checkpoint(net, recording("stray"), strict=False)
    assert (report.missing, report.unused) == (["norm.weight", "norm.bias"], ["stray"])


def test_lenient_does_not_guess_between_twins():
    net = nn.ModuleDict({"a": nn.Linear(3, 3), "b": nn.Linear(3, 3), "c": nn.Linear(3, 3)})
    with pytest.warns(TorchportWarning, match="ambiguous which of right goes to which of b, c"):
        report = load_tf_checkpoint(net, recording("twins"), name_map={"left": "a"}, strict=False)
    assert sorted(report.unused) == ["right/bias", "right/kernel"]


def test_lenient_still_refuses_a_checkpoint_of_which_nothing_fits():
    with pytest.raises(MappingError):
        load_tf_checkpoint(nn.Linear(7, 7), recording("twins"), strict=False)


def test_scope_takes_whole_parts_of_a_name():
    report = load_tf_checkpoint(nn.Linear(3, 3), recording("deep_dense"), scope="net/dense_1")
    assert list(report.names) == ["net/dense_1/kernel", "net/dense_1/bias"]
    with pytest.raises(ConfigError, match=r"No weight lies under the scope 'lef'.*'left'"):
        load_tf_checkpoint(nn.Linear(3, 3), recording("twins"), scope="lef")


@pytest.mark.parametrize(("chosen", "value"), [(False, 1), (True, 2)])
def test_moving_averages_can_be_chosen(chosen, value):
    net = nn.Linear(1, 1, bias=False)
    report = load_tf_checkpoint(net, recording("averages"), moving_averages=chosen)
    assert net.weight.item() == value
    assert "Both the weights and moving averages" in str(report)


def test_absent_moving_averages_are_an_error():
    with pytest.raises(ConfigError, match="no moving averages"):
        load(ports.deep_dense(), "deep_dense", moving_averages=True)


@pytest.mark.parametrize("graph", [True, False])
def test_torch_gru_is_refused_with_the_reason(graph):
    net = ports.Net(lambda n, x: n.b(n.a(x)[0]), a=nn.GRU(2, 2), b=nn.Linear(2, 3))
    with pytest.raises(MappingError, match=r"reset gate before the recurrent.*torchport\.nn"):
        load(net, "gru", graph)


def test_a_gru_that_resets_after_is_refused_by_a_cell_that_does_not():
    net = ports.recurrent()
    net.c = ports.Net(lambda n, x: [n.rnn(x)], rnn=tf.RNN(tf.GRUCell(4, 3), True))
    with pytest.raises(MappingError, match="reset_after=True"):
        load(net, "recurrent-2-h5")


def test_a_forget_bias_that_nothing_records_is_assumed_or_given():
    net = ports.stacked_lstm()
    with pytest.warns(TorchportWarning, match="never stores an LSTM's forget bias"):
        load_warned(net, "stacked_lstm", graph=False)
    assert difference(net, "stacked_lstm") < 1e-5
    net = ports.bidirectional_lstm()
    load(net, "bidirectional_lstm", graph=False, forget_bias=0)
    assert difference(net, "bidirectional_lstm") < 1e-5


def test_damage_found_while_reading_leaves_the_module_alone(tmp_path):
    for file in recording("deep_dense").iterdir():
        data = bytearray(file.read_bytes())
        if ".data-" in file.name:
            data[len(data) // 2 :] = bytes(len(data) - len(data) // 2)
        (tmp_path / file.name).write_bytes(data)
    net = chain(TF_NAMES)
    before = snapshot(net)
    with pytest.raises(CheckpointError):
        load_tf_checkpoint(net, tmp_path)
    assert_same_weights(net, before)


def test_a_damaged_graph_is_passed_over(tmp_path):
    for file in recording("deep_dense").iterdir():
        (tmp_path / file.name).write_bytes(
            file.read_bytes()[: 999 if ".meta" in file.name else None]
        )
    net = chain(TF_NAMES)
    with pytest.warns(TorchportWarning, match="Cannot read the graph"):
        load_tf_checkpoint(net, str(tmp_path))
    assert difference(net, "deep_dense") < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "AdamOptimizer"}, "must be a torch optimizer"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of this module's"),
        ({"example_inputs": (torch.ones(1, 9),)}, r"failed on example_inputs .*\[1, 9\]"),
        ({"updates": -1}, "updates must be"),
        ({"forget_bias": "one"}, "forget_bias must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ConfigError, match=message):
        load(ports.deep_dense(), "deep_dense", **options)
