"""TensorFlow's optimizers as citizens of `torch.optim`."""

import copy
import io

import pytest
import torch
from torch.nn import Parameter

from tests.optim.recorded import CASES, START, gradient, make_optimizer, replay
from torchport import optim
from torchport_compat.errors import ConfigError


def weight_with_gradient(value=1.0):
    weight = Parameter(torch.zeros(3))
    weight.grad = torch.full((3,), value)
    return weight


@pytest.mark.parametrize("case", CASES)
def test_resumes_exactly_from_a_weights_only_file(case):
    weight = Parameter(START.clone())
    optimizer = make_optimizer(case, [weight])
    replay(optimizer, weight, range(30))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twin = Parameter(weight.detach().clone())
    resumed = make_optimizer(case, [twin])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    assert resumed.defaults == optimizer.defaults
    replay(optimizer, weight, range(30, 40))
    replay(resumed, twin, range(30, 40))
    assert torch.equal(weight, twin)


@pytest.mark.parametrize("case", CASES)
def test_leaves_gradients_and_parameters_without_one_alone(case):
    weight, idle = Parameter(START.clone()), Parameter(START.clone())
    optimizer = make_optimizer(case, [weight, idle])
    replay(optimizer, weight, range(3))
    assert torch.equal(weight.grad, gradient("dense", 2))
    assert torch.equal(idle, START)
    assert idle not in optimizer.state


def test_a_parameter_that_joins_late_gets_adams_first_step():
    early, late = weight_with_gradient(), Parameter(torch.zeros(3))
    optimizer = optim.AdamOptimizer([early, late], 0.1)
    optimizer.step()
    first_step = early.detach().clone()
    late.grad = early.grad
    optimizer.step()
    assert torch.equal(late, first_step)


def test_channels_last_and_bfloat16_share_an_optimizer_with_plain_weights():
    start, grad = torch.randn(2, 4, 3, 2, 2, generator=torch.manual_seed(0))
    kinds = [start.clone(), start.contiguous(memory_format=torch.channels_last), start.bfloat16()]
    plain, last, coarse = weights = [Parameter(kind) for kind in kinds]
    for weight in weights:
        weight.grad = grad.to(weight.dtype)
    optim.AdamOptimizer(weights, 0.5).step()
    assert torch.equal(last, plain)
    torch.testing.assert_close(coarse.float(), plain, atol=0.02, rtol=0)


def test_a_copy_keeps_its_schedule_and_name():
    original = optim.AdamOptimizer([weight_with_gradient()], lambda step: 1 + step, name="critic")
    twin = copy.deepcopy(original)
    twin.step()
    assert (twin.param_groups[0]["lr"], twin.tf_name) == (2, "critic")
    assert original.param_groups[0]["lr"] == 1


@pytest.mark.parametrize("name", ["GradientDescentOptimizer", "SGD"])
def test_a_schedule_drives_only_groups_with_no_rate_of_their_own(name):
    scheduled, fixed = weight_with_gradient(), weight_with_gradient()
    groups = [{"params": [scheduled]}, {"params": [fixed], "lr": 0.5}]
    optimizer = optim.create(name, groups, learning_rate=lambda step: float(step))
    optimizer.set_global_step(10)
    optimizer.step()
    optimizer.step()
    assert (scheduled[0].item(), fixed[0].item()) == (-21, -1)


def test_torchs_schedulers_hooks_and_closures_work():
    weight = Parameter(torch.zeros(()))
    optimizer = optim.GradientDescentOptimizer([weight], 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    seen = []
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.item()))

    def closure():
        optimizer.zero_grad()
        (loss := weight + 7).backward()
        return loss

    assert optimizer.step(closure) == 7
    scheduler.step()
    assert optimizer.step(closure) == 6
    assert seen == [-1, -1.5]


@pytest.mark.parametrize("case", ["adam_betas", "nesterov", "rmsprop_centered", "adadelta_rho"])
def test_slots_do_not_settle_on_denormal_numbers(case):
    weight = Parameter(START.clone())
    optimizer = make_optimizer(case, [weight])
    replay(optimizer, weight, range(1))
    weight.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    for name in optimizer.slot_names:
        assert not optimizer.state[weight][name].any(), name


def test_ftrl_survives_a_rate_of_zero_and_an_empty_accumulator():
    weight = weight_with_gradient(0.0)
    optimizer = optim.FtrlOptimizer([weight], lambda step: step, initial_accumulator_value=0)
    for _ in range(2):
        optimizer.step()
        assert weight.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("AdamOptimizer", optim.AdamOptimizer),
        ("tf.train.AdamOptimizer", optim.AdamOptimizer),
        ("adam", optim.AdamOptimizer),
        ("RMSProp", optim.RMSPropOptimizer),
        ("Adam", torch.optim.Adam),
        ("torch.optim.AdamW", torch.optim.AdamW),
        ("sgd", torch.optim.SGD),
    ],
)
def test_create_finds_the_class(name, expected):
    optimizer = optim.create(name, [weight_with_gradient()], learning_rate=0.25)
    assert type(optimizer) is expected
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("AdamOptimiser", {}, "Did you mean 'AdamOptimizer'"),
        (None, {}, "no optimizer called None"),
        ("AdamOptimizer", {"beta_1": 0.5}, "Did you mean 'beta1'"),
        ("Adam", {"beta1": 0.5}, "torch.optim.Adam has no argument 'beta1'"),
        ("MomentumOptimizer", {"learning_rate": 0.1}, "needs a value for momentum"),
        ("AdamOptimizer", {"lr": 0.1, "learning_rate": 0.1}, "Keep one"),
        ("AdamOptimizer", {"learning_rate": -1}, "at least 0, not -1"),
        ("AdamOptimizer", {"learning_rate": "0.1"}, "must be a number"),
        ("AdamOptimizer", {"epsilon": float("nan")}, "epsilon must be a number"),
        ("AdamOptimizer", {"beta2": 1}, "below 1"),
        ("AdagradOptimizer", {"lr": 1, "initial_accumulator_value": 0}, "above 0"),
        ("FtrlOptimizer", {"lr": 1, "learning_rate_power": 0.5}, "at most 0"),
        ("RMSPropOptimizer", {"lr": 1, "centered": "no"}, "true or false"),
    ],
)
def test_create_refuses_what_it_cannot_use(name, settings, message):
    with pytest.raises(ConfigError, match=message):
        optim.create(name, [weight_with_gradient()], **settings)


def test_a_group_cannot_carry_a_setting_that_would_be_ignored():
    with pytest.raises(ConfigError, match="no setting 'weight_decay'"):
        optim.AdamOptimizer([{"params": [weight_with_gradient()], "weight_decay": 0.1}])


def test_state_that_does_not_fit_is_refused_and_changes_nothing():
    weight = weight_with_gradient()
    optimizer = optim.AdamOptimizer([weight])
    wider = optim.AdamOptimizer([wide := Parameter(torch.zeros(4))])
    wider.load_slots(wide, {"m": torch.ones(4), "v": torch.ones(4)}, 1)

    with pytest.raises(ConfigError, match=r"has the shape \[4\]"):
        optimizer.load_state_dict(wider.state_dict())
    with pytest.raises(ConfigError, match="AdamOptimizer did not save it"):
        optimizer.load_state_dict(optim.AdagradOptimizer([weight], 0.1).state_dict())
    with pytest.raises(ConfigError, match=r"has the slots \['m', 'v'\]"):
        optimizer.load_slots(weight, {"m": torch.ones(3)}, 1)
    with pytest.raises(ConfigError, match="not one of the optimizer's"):
        optimizer.load_slots(wide, {}, 1)
    assert not optimizer.state


@pytest.mark.parametrize("name", ["SGD", "GradientDescentOptimizer"])
@pytest.mark.parametrize("key", ["lr", "learning_rate"])
def test_a_group_takes_its_rate_or_schedule_under_either_name(name, key):
    weights = [weight_with_gradient() for _ in range(3)]
    settings = [{key: 0.5}, {key: lambda step: step + 1}, {}]
    groups = [{"params": [w], **own} for w, own in zip(weights, settings, strict=True)]
    optimizer = optim.create(name, groups, learning_rate=0.25)
    optimizer.step()
    optimizer.step()
    assert [weight[0].item() for weight in weights] == [-1, -3, -0.5]


def test_a_backward_pass_through_updated_weights_is_an_error():
    weight = weight_with_gradient()
    loss = weight.square().sum()
    optim.AdamOptimizer([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensorflows_argument_to_torchs_namesake_points_to_tensorflows():
    with pytest.raises(ConfigError, match="ask for 'AdamOptimizer'"):
        optim.create("Adam", [weight_with_gradient()], epsilon=1e-3)


@pytest.mark.parametrize("slip", ["adan", "Adan"])
def test_a_misspelt_name_leads_to_tensorflows_optimizer(slip):
    with pytest.raises(ConfigError, match="Did you mean 'AdamOptimizer'"):
        optim.create(slip, [torch.nn.Parameter(torch.zeros(1))])


def test_an_elementwise_rule_gives_the_same_on_joined_weights():
    class Averaged(optim.CustomOptimizer):
        slots = ("mean",)

        def update(self, group, weight, grad, mean):
            return [weight - group["lr"] * mean, (mean + grad) / 2]

    class Joined(Averaged):
        elementwise = True

    def trained(kind):
        torch.manual_seed(0)
        values = [torch.randn(shape) for shape in [(), (3, 2), (0,), (70, 70), (2, 3, 2, 2)]]
        values[-1] = values[-1].contiguous(memory_format=torch.channels_last)
        weights = [torch.nn.Parameter(value) for value in values]
        optimizer = kind(weights, 0.5)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn(weight.shape)
            optimizer.step()
        return weights

    torch.testing.assert_close(trained(Joined), trained(Averaged), rtol=0, atol=0)
