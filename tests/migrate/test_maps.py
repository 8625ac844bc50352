"""The YAML map: patterns, transforms, ignores, and what is said of a bad one."""

import pytest
import torch
from torch import nn

from tests.helpers.weights import assert_same_weights, snapshot
from tests.migrate import ports
from tests.migrate.recordings import difference, load, load_warned, recording
from torchport import load_tf_checkpoint
from torchport.migrate import MappingError
from torchport_compat import open_checkpoint
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.mapping.rules import read_rules


def twins():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


def stored(variable):
    return torch.from_numpy(open_checkpoint(recording("twins"))[variable])


def from_yaml(net, tmp_path, text, name="twins", **options):
    (tmp_path / "map.yaml").write_text(text)
    return load_tf_checkpoint(net, recording(name), name_map=str(tmp_path / "map.yaml"), **options)


@pytest.mark.parametrize(
    "name_map",
    [
        {"right": "0"},
        {"right": 0, "left": 1},
        {"right/kernel": "0.weight"},
        {"right/kernel": "0"},
        {"right/kernel": "0.weight", "right/bias": "0.bias"},
        {"rules": [{"from": "r*/kernel", "to": "0.weight", "transform": "transpose"}]},
        {"rules": [{"from": "right/kernel", "to": "0.weight", "transform": [{"permute": [1, 0]}]}]},
    ],
)
def test_one_rule_settles_a_layer_and_elimination_the_other(name_map):
    net = twins()
    load_tf_checkpoint(net, recording("twins"), name_map=name_map)
    for layer, scope in zip(net, ("right", "left"), strict=True):
        assert torch.equal(layer.weight, stored(f"{scope}/kernel").T)
        assert torch.equal(layer.bias, stored(f"{scope}/bias"))


def test_a_rule_for_a_gamma_takes_its_whole_norm_along():
    name_map = {"net/batch_normalization/gamma": "5.weight"}
    report = load(ports.conv_batch_norm(), "conv_batch_norm", name_map=name_map, compare=False)
    assert report.names["net/batch_normalization/moving_mean"] == "5.running_mean"
    assert report.names["net/batch_normalization_1/beta"] == "2.bias"
    assert len(report.matches) == len(report.names)


def test_rules_beat_names():
    net = nn.ModuleDict({"left": nn.Linear(3, 3), "right": nn.Linear(3, 3)})
    report = load_tf_checkpoint(net, recording("twins"), name_map={"left": "right"})
    assert (report.names["left/bias"], report.names["right/bias"]) == ("right.bias", "left.bias")


@pytest.mark.parametrize(
    "rule", ["{from: 'net/dense_*', to: 'layers.*'}", r"{from: 're:.*_(\d+)', to: 'layers.\1'}"]
)
def test_patterns(tmp_path, rule):
    net = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(3, 3) for _ in range(12))})
    report = from_yaml(net, tmp_path, f"format_version: 1\nrules: [{rule}]", "deep_dense")
    assert report.names["net/dense_10/kernel"] == "layers.10.weight"
    assert report.names["net/dense/kernel"] == "layers.0.weight"


def test_a_transform_overrides_the_flatten_that_was_seen():
    rule = {"from": "net/dense/kernel", "to": "hidden.weight", "transform": "transpose"}
    net = ports.square_flatten()
    load(net, "square_flatten", name_map={"rules": [rule]}, compare=False)
    assert difference(net, "square_flatten") > 0.01
    rule["transform"] = ["transpose", {"channels_first": [1, 2]}]
    load(net, "square_flatten", name_map={"rules": [rule]})
    assert difference(net, "square_flatten") < 1e-5


def test_variables_can_be_joined_into_one_parameter(tmp_path):
    rules = [
        f"  - {{from: {scope}/kernel, to: weight, transform: transpose, into: [0, {a}, {a + 3}]}}"
        for scope, a in (("right", 0), ("left", 3))
    ]
    net = nn.Linear(3, 6, bias=False)
    from_yaml(net, tmp_path, "\n".join(["ignore: ['*/bias']", "rules:", *rules]))
    assert torch.equal(net.weight, torch.cat([stored("right/kernel"), stored("left/kernel")], 1).T)
    with pytest.raises(MappingError, match="parameter weight"):
        from_yaml(net, tmp_path, "\n".join(["ignore: ['*/bias', left]", "rules:", rules[0]]))


def test_ignore_and_keep(tmp_path):
    net = twins()
    kept = snapshot(net[1])
    report = from_yaml(net, tmp_path, "ignore: [left]\nkeep: ['1']")
    assert_same_weights(net[1], kept)
    assert (sorted(report.ignored), report.kept) == (
        ["left/bias", "left/kernel"],
        ["1.weight", "1.bias"],
    )


def test_the_offered_map_keeps_the_rules_given_and_loads_as_it_is(tmp_path):
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 5))
    with pytest.raises(MappingError) as caught:
        load_tf_checkpoint(net, recording("twins"), name_map={"right": "0"})
    report = from_yaml(net, tmp_path, caught.value.draft)
    assert report.names == {"right/kernel": "0.weight", "right/bias": "0.bias"}


def test_names_in_an_object_checkpoint_need_no_suffix():
    net = ports.subclassed()
    with pytest.warns(TorchportWarning, match="in the order they were made"):
        report = load_warned(
            net, "subclassed-2-checkpoint", name_map={"model/zebra/kernel": "0.weight"}
        )
    assert report.matches[0].evidence == "rule"


def rule(**extra):
    return {"rules": [{"from": "left/kernel", "to": "0.weight", **extra}]}


@pytest.mark.parametrize(
    ("name_map", "message"),
    [
        ({"format_version": 2}, "format version 2.*Upgrade"),
        ({"format_version": "new"}, "whole number"),
        ({"rules": [], "ignor": []}, "no 'ignor'. Did you mean 'ignore'"),
        ({"rules": ["left"]}, "needs `from` and `to`"),
        ({"lefft": "0"}, "'lefft' matches no weight or layer.*Did you mean 'left'"),
        ({"left": "2"}, "no such parameter or layer"),
        ({"left": "0", "right": "0"}, "both left and right to 0"),
        ({"left/kernel": "0.bias"}, "shapes differ"),
        ({"*/bias": "0.bias"}, "sends both"),
        ({"re:(": "0"}, "not a valid regular expression"),
        ({"re:left": r"\2"}, "does not go with"),
        ({"left": 0.5}, "takes names"),
        ({"rules": [{"from": "left", "to": None}]}, "`to` is empty"),
        ({"format_version": "2"}, "format version 2.*Upgrade"),
        ({"ignore": ["middle"]}, "matches no variable"),
        ({"keep": ["3.*"]}, "matches no parameter"),
        ({"masks": {"a": "b"}}, "not a variable"),
        (rule(transfrom="none"), "Did you mean 'transform'"),
        (rule(transform="flip"), "is not a transform"),
        (rule(transform=[{"permute": "10"}]), "list of whole numbers"),
        (rule(transform=[{"permute": [2, 0, 1]}]), r"permute\(2, 0, 1\) fails"),
        (rule(transform=[{"reorder": [0, 0, 0, 1]}]), "each block once"),
        (rule(transform=[{"reshape": [9]}]), r"gives \[9\] where \[3, 3\] is needed"),
        (rule(transform="none", into=[0, 2, 5]), "fails"),
        (rule(into=[0, 0, 3]), "needs a `transform`"),
        ({"rules": [{"from": "left", "to": "0", "transform": "none"}]}, "not layers"),
        ("absent.yaml", "Cannot read absent.yaml"),
        (["left"], "a path or a dict"),
    ],
)
def test_a_bad_map(name_map, message):
    net = twins()
    before = snapshot(net)
    with pytest.raises(ConfigError, match=message):
        load_tf_checkpoint(net, recording("twins"), name_map=name_map)
    assert_same_weights(net, before)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("re:(a|aa)+", "takes too long to match"),
        ("re:(a{1000}){1000}", "multiply to over 100,000"),
    ],
)
def test_a_pattern_cannot_hang(text, message, monkeypatch):
    monkeypatch.setattr("torchport_compat.patterns.MAX_SECONDS", 0.2)
    with pytest.raises(ConfigError, match=message):
        read_rules({"ignore": [text]}).ignore[0].select({"a" * 60 + "/kernel": None})
