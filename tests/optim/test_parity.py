import inspect

import pytest
import torch
from torch.nn import Parameter

from tests.optim.recorded import ARRAYS, CASES, INDEX, START, drift, make_optimizer, replay
from torchport import optim


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize("case", CASES)
def test_follows_tensorflow_for_100_steps_at_a_changing_rate(case, layout):
    weight = Parameter(START.clone())
    optimizer = make_optimizer(case, [weight])
    replay(optimizer, weight, range(100), layout)

    expected_weight, *expected_slots = ARRAYS[f"{case}/{layout}"][-1]
    assert drift(weight, case, layout) < 1e-4
    assert torch.equal(weight == 0, expected_weight == 0)
    assert list(optimizer.slot_names) == CASES[case]["slot_names"]
    assert optimizer.tf_name == CASES[case]["tf_name"]
    for name, expected in zip(optimizer.slot_names, expected_slots, strict=True):
        assert (optimizer.state[weight][name] - expected).norm() < 1e-4 * expected.norm(), name


@pytest.mark.parametrize("case", CASES)
def test_carries_on_from_tensorflows_slots(case):
    halfway, *slots = ARRAYS[f"{case}/dense"][0]
    weight = Parameter(halfway.clone())
    optimizer = make_optimizer(case, [weight])
    optimizer.load_slots(weight, dict(zip(optimizer.slot_names, slots, strict=True)), updates=50)
    optimizer.set_global_step(50)
    replay(optimizer, weight, range(50, 100))
    assert drift(weight, case) < 1e-4


@pytest.mark.parametrize(
    "lay_out",
    [
        pytest.param(lambda start: start.T.contiguous().T, id="transposed"),
        pytest.param(lambda start: start.repeat(1, 2)[:, :5], id="a slice"),
        pytest.param(lambda start: start.double(), id="float64"),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_any_parameter_layout_follows_tensorflow(case, lay_out):
    weight = Parameter(lay_out(START.clone()))
    replay(make_optimizer(case, [weight]), weight, range(100))
    assert drift(weight, case) < 1e-4


@pytest.mark.parametrize("case", ["adam", "nesterov", "adagrad"])
def test_fused_kernels_take_gradients_and_slots_in_another_layout(case):
    weight = Parameter(START.clone())
    optimizer = make_optimizer(case, [weight])
    for step in range(100):
        weight.grad = ARRAYS["dense"][step].T.contiguous().T
        optimizer.step()
        for name in optimizer.slot_names:
            optimizer.state[weight][name] = optimizer.state[weight][name].T.contiguous().T
    assert drift(weight, case) < 1e-4


@pytest.mark.parametrize(
    ("name", "gradient", "settings", "distance"),
    [
        ("RMSPropOptimizer", 1.0, {"decay": 0.9, "epsilon": 1.0}, 0.70711),
        ("AdamOptimizer", 1e-5, {"epsilon": 1e-5}, 0.030653),
        ("AdagradOptimizer", 0.1, {}, 0.30151),
    ],
)
def test_first_step_has_tensorflows_length(name, gradient, settings, distance):
    weight = Parameter(torch.zeros(()))
    weight.grad = torch.tensor(gradient)
    optim.create(name, [weight], learning_rate=1.0, **settings).step()
    assert -weight.item() == pytest.approx(distance, rel=3e-5)


@pytest.mark.parametrize(
    ("case", "name", "settings"),
    [
        ("adam_epsilon", "Adam", {"eps": 1e-3}),
        ("rmsprop", "RMSprop", {"alpha": 0.9, "eps": 1e-10}),
        ("adagrad", "Adagrad", {}),
    ],
)
def test_torchs_namesakes_drift_away(case, name, settings):
    weight = Parameter(START.clone())
    rates = (CASES[case]["rate"] * ARRAYS["rate_factors"]).tolist()
    optimizer = optim.create(name, [weight], lr=lambda step: rates[step % 100], **settings)
    replay(optimizer, weight, range(100))
    assert drift(weight, case) > 0.3


@pytest.mark.parametrize(("name", "expected"), INDEX["signatures"].items())
def test_arguments_are_tensorflows(name, expected):
    _, *arguments = inspect.signature(getattr(optim, name)).parameters.values()
    ours = [[each.name, each.default] for each in arguments]
    for (our_name, default), theirs in zip(ours, expected, strict=True):
        assert our_name == theirs[0]
        if our_name != "global_step":  # a variable there, a first value here
            assert default == (theirs[1] if theirs[1:] else inspect.Parameter.empty)
