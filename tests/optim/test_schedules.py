import statistics

import pytest

from tests.optim.recorded import ARRAYS, INDEX
from torchport import optim
from torchport_compat.errors import ConfigError


@pytest.mark.parametrize(
    ("index", "name", "arguments"),
    [pytest.param(i, *case, id=f"{case[0]}-{i}") for i, case in enumerate(INDEX["schedules"])],
)
def test_gives_tensorflows_rates(index, name, arguments):
    leading = [] if name == "piecewise_constant" else [0.1]
    rates = [getattr(optim, name)(*leading, step, **arguments) for step in range(50)]
    assert rates == pytest.approx(ARRAYS[f"schedule/{index}"].tolist(), rel=1e-5, abs=2e-8)


def test_noise_has_tensorflows_spread_and_depends_only_on_seed_and_step():
    rates = [optim.noisy_linear_cosine_decay(0.1, 9, 30, seed=seed) for seed in range(4000)]
    expected = INDEX["noise_at_step_9"]
    assert statistics.mean(rates) == pytest.approx(expected["mean"], rel=0.05)
    assert statistics.stdev(rates) == pytest.approx(expected["std"], rel=0.05)
    assert optim.noisy_linear_cosine_decay(0.1, 9, 30, seed=1) == rates[1]


def test_a_restart_falls_on_its_own_step():
    for restart in range(1, 15):
        step = 10 * (3**restart - 1) // 2
        assert optim.cosine_decay_restarts(1.0, step, 10, t_mul=3) == pytest.approx(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.exponential_decay(0.1, 5, 0, 0.5), "decay_steps must be a number above 0"),
        (lambda: optim.piecewise_constant(5, [1, 2], [0.1, 0.2]), "2 boundaries need 3 values"),
        (lambda: optim.piecewise_constant(5, [2, 1], [1, 2, 3]), "rising order"),
        (lambda: optim.cosine_decay_restarts(0.1, 20, 10, t_mul=0.5), "shrink to nothing"),
    ],
)
def test_refuses_settings_that_define_no_rate(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
