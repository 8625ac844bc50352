"""Slots are never taken for weights, nor weights for slots."""

import json
from collections import Counter

import numpy as np
import pytest

from tests.compat.checkpoint.samples import RECORDED, expectation, sha256, write_bundle
from torchport_compat import open_checkpoint
from torchport_compat.checkpoint.roles import Kind, classify


@pytest.fixture
def roles_of(tmp_path):
    """The roles of the named variables, which all have one shape, and of the given scalars."""

    def classify_names(*names, **scalars):
        arrays = dict.fromkeys(names, np.zeros(2)) | scalars
        return classify(open_checkpoint(write_bundle(tmp_path / "model", arrays)))

    return classify_names


def test_every_optimizers_slots_are_as_tensorflow_names_them():
    roles = classify(open_checkpoint(RECORDED / "optimizers"))
    expected = expectation("optimizers")["roles"]
    assert {name: list(roles[name][:4]) for name in expected} == expected
    assert {roles[name].kind for name in roles.keys() - expected} == {Kind.COUNTER, Kind.OTHER}


def test_training_state_among_weights():
    checkpoint = open_checkpoint(RECORDED / "training_state")
    assert {name: role[:2] for name, role in classify(checkpoint).items()} == {
        "fc/mask": (Kind.MASK, "fc/weights"),
        "fc/threshold": (Kind.OTHER, None),
        "fc/weights": (Kind.WEIGHT, None),
        "global_step": (Kind.COUNTER, None),
        "stray": (Kind.WEIGHT, None),
        "w": (Kind.WEIGHT, None),
        "w/ExponentialMovingAverage": (Kind.MOVING_AVERAGE, "w"),
        "w/Momentum": (Kind.SLOT, "w"),
    }


@pytest.mark.parametrize(
    ("name", "has_owners"),
    [
        ("objects_legacy", True),
        ("objects_keras2", True),
        ("objects_keras3", True),
        ("keras2_model", True),
        ("keras2_legacy", True),
        ("keras3_archive", False),
        ("keras3_weights", False),
    ],
)
def test_keras_weights_are_those_of_the_model(name, has_owners):
    expected = expectation(name)
    with open_checkpoint(RECORDED / name) as checkpoint:
        roles = classify(checkpoint)
        weights = [sha256(checkpoint[key]) for key in roles if roles[key].kind is Kind.WEIGHT]
        slots = [role for role in roles.values() if role.kind is Kind.SLOT]
        assert sorted(weights) == sorted(expected["weights"])
        assert len(slots) == len(expected["trainable"]) * (1 if name == "keras3_weights" else 2)
        if has_owners:
            owned = {(sha256(checkpoint[role.owner]), role.slot) for role in slots}
            assert owned == {(weight, slot) for weight in expected["trainable"] for slot in "mv"}


@pytest.mark.parametrize(
    ("weight", "name", "slot"),
    [
        ("w", "w/Adam_1", "v"),
        ("w", "w/Adam:0", "m"),
        ("w:0", "w/Adam:0", "m"),
        ("a.b/w", "a.b/w/adam_m", "m"),
        ("net/w", "training/net/w/Adam", "m"),
        ("net/w", "net/net/w/RMSProp_1", "momentum"),
        ("net/w", "Adam/v/net/w", "v"),
        ("net/w", "training/Adagrad/net/w/accumulator", "accumulator"),
        ("net/w", "net/w/generator_optimizer", None),
        ("net/w", "net/w/AdamWeightDecayOptimizer", None),
        ("net/w", "net/w/Adafactor", None),
    ],
)
def test_spellings_of_a_slot(roles_of, weight, name, slot):
    roles = roles_of(weight, name)
    assert (roles[weight].kind, roles[name][:3]) == (Kind.WEIGHT, (Kind.SLOT, weight, slot))


def test_an_optimizer_with_a_name_of_its_own(roles_of):
    roles = roles_of("a", "a/trainer", "b", "b/trainer")
    assert [role.owner for role in roles.values()] == [None, "a", None, "b"]


@pytest.mark.parametrize(
    "names",
    [
        ["Adam/kernel", "Momentum", "net/Adam"],
        ["attention/m", "attention/v", "attention/momentum"],
        ["a", "a/bias", "b", "b/bias"],
        ["a/w", "a/w/u"],
        ["conv/mask", "conv/kernel"],
        ["norm/moments/Squeeze/ExponentialMovingAverage"],
        ["norm/moving_mean", "norm/moving_variance", "Variable_3", "variables/0"],
        ["madam/kernel", "optical/w", "step", "count", "loss/w"],
    ],
)
def test_weights_that_only_look_like_training_state(roles_of, names):
    assert {role.kind for role in roles_of(*names).values()} == {Kind.WEIGHT}


def test_scalars(roles_of):
    scalars = {"W": 1.0, "Variable": 3, "is_training": True, "accuracy/total": 1.0, "lr": 0.1}
    roles = roles_of(**scalars, beta1_power_1=0.9)
    assert [roles[name].kind for name in scalars] == ["weight", "counter", *["other"] * 3]
    assert roles["beta1_power_1"][:4] == (Kind.COUNTER, None, "beta1_power", 1)


def test_what_is_trained_is_a_weight_under_any_name(roles_of):
    roles = roles_of(**{"quantizer/step": 0.5, "quantizer/step/Momentum": 0.0})
    assert roles["quantizer/step"].kind is Kind.WEIGHT


def test_object_keys_without_their_graph(roles_of):
    end = "/.ATTRIBUTES/VARIABLE_VALUE"
    roles = roles_of(f"w{end}", f"w/.OPTIMIZER_SLOT/optimizer/m{end}", "plain")
    assert [role.kind for role in roles.values()] == [Kind.WEIGHT, Kind.WEIGHT, Kind.SLOT]


def test_sparseml_masks_find_their_weights(roles_of):
    mask = "net/fc/MatMul_nm_ks/0123abcd/nm_mask"
    roles = roles_of("net/fc/kernel", "net/fc/kernel/Momentum", "net/other/kernel", mask)
    assert roles[mask][:2] == (Kind.MASK, "net/fc/kernel")


def test_public_checkpoints(shared):
    """Each optimizer keeps a fixed number of slots for each weight that it trains."""
    slots_per_weight = {"adam-slots": 2, "adam-m-v-slots": 2, "rmsprop-slots": 2}
    slots_per_weight |= {"adagrad-slots": 1, "ftrl-slots": 2}
    for file in shared.glob("checkpoints/*/expected.json"):
        features = json.loads(file.read_text())["features"]
        with open_checkpoint(file.parent / "files") as checkpoint:
            roles = classify(checkpoint)
        slots = Counter(role.owner for role in roles.values() if role.kind is Kind.SLOT)
        if "optimizer-vars" in features:
            weights = {name for name, role in roles.items() if role.kind is Kind.WEIGHT}
            assert weights == {name for name in roles if name.startswith("layers")}
        else:
            assert set(slots.values()) == {slots_per_weight.get(f) for f in features} - {None}, file
            assert all(roles[owner].kind is Kind.WEIGHT for owner in slots), file


def test_a_dropouts_random_state_in_a_keras_export_is_no_weight():
    with open_checkpoint(RECORDED / "keras3_export") as checkpoint:
        roles = classify(checkpoint)
        weights = [sha256(checkpoint[key]) for key in roles if roles[key].kind is Kind.WEIGHT]
    assert sorted(weights) == sorted(expectation("keras3_export")["weights"])
