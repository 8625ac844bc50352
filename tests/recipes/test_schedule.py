import json
import math

import pytest

from tests.recipes.helpers import modifier, pruner, recipe
from torchport.recipes import Schedule, load_recipe
from torchport.recipes.schedule import count_zeros


@pytest.fixture(scope="module")
def recorded(fixtures):
    return json.loads((fixtures / "recipes/schedules.json").read_text())


def updates(schedule, steps):
    (only,) = schedule.recipe.pruners
    found = (schedule.last_update(only, step) for step in range(steps))
    return [list(update) for update in dict.fromkeys(found) if update]


def rates(text, steps_per_epoch, steps):
    schedule = Schedule(load_recipe(text), steps_per_epoch)
    return [schedule.learning_rate(step) for step in range(steps)]


def test_updates_and_sparsities_are_sparsemls_to_the_last_bit(recorded):
    for case in recorded["updates"]:
        schedule = Schedule(load_recipe(case["recipe"]), case["steps_per_epoch"])
        *ours, (last_step, last) = updates(schedule, 7 * case["steps_per_epoch"])
        assert ours == case["values"][:-1]
        assert [last_step, last] == pytest.approx(case["values"][-1], rel=1e-7)


def test_learning_rates_are_sparsemls(recorded):
    for case in recorded["rates"]:
        ours = rates(case["recipe"], case["steps_per_epoch"], len(case["values"]))
        assert ours == pytest.approx(case["values"], rel=1e-6), case["recipe"]


@pytest.mark.parametrize("frequency", [0.1, 0.3, 0.5, 1, -1])
def test_an_epoch_ends_with_the_same_sparsity_whatever_its_length(frequency):
    loaded = load_recipe(recipe(pruner(start_epoch=1, end_epoch=5, update_frequency=frequency)))
    ends = [
        [Schedule(loaded, length).sparsity(loaded.pruners[0], e * length) for e in range(7)]
        for length in (3, 5, 10, 391)
    ]
    assert ends[0][:2] + ends[0][5:] == [0, 0.1, 0.75, 0.75]
    for other in ends[1:]:
        assert other == pytest.approx(ends[0])


@pytest.mark.parametrize("end_epoch", [1, 1.25])
def test_a_schedule_of_one_update_reaches_the_final_sparsity(end_epoch):
    text = recipe(pruner("[fc/kernel]", start_epoch=1, end_epoch=end_epoch))
    assert updates(Schedule(load_recipe(text), 4), 9) == [[5, 0.75]]


@pytest.mark.parametrize(
    ("side", "counts"), [("tensorflow", [0, 1, 3, 6, 10]), ("pytorch", [0, 0, 2, 5, 10])]
)
def test_each_side_zeroes_its_own_number_of_weights(side, counts):
    (only,) = load_recipe(recipe(pruner()), side=side).pruners
    assert [count_zeros(only, 10, sparsity) for sparsity in (0, 0.01, 0.25, 0.5, 1)] == counts


@pytest.mark.parametrize(
    ("function", "first", "last", "expected"),
    [
        ("linear", 0, 0.4, [0, 0.1, 0.2, 0.3, 0.4, 0.4]),
        ("cosine", 0.4, 0, [0.4, 0.2 + 0.2 / math.sqrt(2), 0.2, 0.2 - 0.2 / math.sqrt(2), 0, 0]),
    ],
)
def test_rate_functions_hold_their_last_value(function, first, last, expected):
    keys = {
        "lr_func": function,
        "init_lr": first,
        "final_lr": last,
        "start_epoch": 1,
        "end_epoch": 3,
    }
    ours = rates(recipe(modifier("LearningRateFunction", **keys)), 2, 8)
    assert ours[:2] == [None, None]
    assert ours[2:] == pytest.approx(expected)


def test_a_cyclic_rate_shortens_its_last_cycle():
    keys = {
        "lr_func": "cyclic_linear",
        "init_lr": 0.4,
        "final_lr": 0.1,
        "end_epoch": 3,
        "cycle_epochs": 2,
    }
    ours = rates(recipe(modifier("LearningRateFunction", **keys)), 2, 7)
    assert ours == pytest.approx([0.4, 0.3, 0.2, 0.1, 0.4, 0.1, 0.1])


def test_cosine_restarts_are_torchs():
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, eta_min=0.01)
    expected = []
    for step in range(20):
        optimizer.step()
        scheduler.step(step / 4)
        expected.append(optimizer.param_groups[0]["lr"])
    keys = {
        "lr_class": "CosineAnnealingWarmRestarts",
        "lr_kwargs": {"lr_min": 0.01, "cycle_epochs": 2},
    }
    text = recipe(modifier("LearningRate", init_lr=0.1, start_epoch=1, **keys))
    assert rates(text, 4, 24)[4:] == pytest.approx(expected)
