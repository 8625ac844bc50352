"""The decay schedules of `tf.train`, as pure functions of the step, with its arguments.

Give one to an optimizer as `lambda step: exponential_decay(0.1, step, 1000, 0.96)`. In the
formulas, `p` is `global_step / decay_steps`.
"""

import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from torchport.optim.settings import check_setting
from torchport_compat.errors import ConfigError


def exponential_decay(
    learning_rate: float,
    global_step: int,
    decay_steps: float,
    decay_rate: float,
    staircase: bool = False,
) -> float:
    """`learning_rate * decay_rate**p`, with `p` rounded down for a staircase.

    Args:
        learning_rate: The rate at step 0.
        global_step: The current step.
        decay_steps: The length of the decay. `p` is `global_step / decay_steps`.
        decay_rate: How fast the rate falls.
        staircase: Whether the rate changes only at multiples of `decay_steps`.

    Returns:
        The rate at that step.

    Example:
        >>> exponential_decay(0.1, 250, 100, 0.5, staircase=True)
        0.025
    """
    return learning_rate * math.pow(decay_rate, _periods(global_step, decay_steps, staircase))


def natural_exp_decay(
    learning_rate: float,
    global_step: int,
    decay_steps: float,
    decay_rate: float,
    staircase: bool = False,
) -> float:
    """`learning_rate * exp(-decay_rate * p)`, with `p` rounded down for a staircase.

    Args:
        learning_rate: The rate at step 0.
        global_step: The current step.
        decay_steps: The length of the decay. `p` is `global_step / decay_steps`.
        decay_rate: How fast the rate falls.
        staircase: Whether the rate changes only at multiples of `decay_steps`.

    Returns:
        The rate at that step.

    Example:
        >>> round(natural_exp_decay(1.0, 100, 100, 1.0), 3)
        0.368
    """
    return learning_rate * math.exp(-decay_rate * _periods(global_step, decay_steps, staircase))


def inverse_time_decay(
    learning_rate: float,
    global_step: int,
    decay_steps: float,
    decay_rate: float,
    staircase: bool = False,
) -> float:
    """`learning_rate / (1 + decay_rate * p)`, with `p` rounded down for a staircase.

    Args:
        learning_rate: The rate at step 0.
        global_step: The current step.
        decay_steps: The length of the decay. `p` is `global_step / decay_steps`.
        decay_rate: How fast the rate falls.
        staircase: Whether the rate changes only at multiples of `decay_steps`.

    Returns:
        The rate at that step.

    Example:
        >>> inverse_time_decay(0.1, 100, 100, 1.0)
        0.05
    """
    return learning_rate / (1 + decay_rate * _periods(global_step, decay_steps, staircase))


def piecewise_constant(x: int, boundaries: Sequence[float], values: Sequence[float]) -> float:
    """`values[0]` up to and including step `boundaries[0]`, then `values[1]`, and so on.

    Args:
        x: The current step.
        boundaries: The last step of each interval, in rising order.
        values: The rate in each interval. There is one more than there are boundaries.

    Returns:
        The rate at that step.

    Example:
        >>> [piecewise_constant(step, [10], [1.0, 0.1]) for step in (10, 11)]
        [1.0, 0.1]
    """
    if len(values) != len(boundaries) + 1:
        raise ConfigError(
            f"{len(boundaries)} boundaries need {len(boundaries) + 1} values, not {len(values)}."
        )
    if any(later < earlier for earlier, later in pairwise(boundaries)):
        raise ConfigError(f"boundaries must be in rising order, not {list(boundaries)}.")
    return values[bisect_left(boundaries, x)]


piecewise_constant_decay = piecewise_constant


def polynomial_decay(
    learning_rate: float,
    global_step: int,
    decay_steps: float,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> float:
    """`(learning_rate - end) * (1 - p)**power + end`, and `end` from `decay_steps` on.

    Args:
        learning_rate: The rate at step 0.
        global_step: The current step.
        decay_steps: The length of the decay. `p` is `global_step / decay_steps`.
        end_learning_rate: `end` in the formula.
        power: The exponent. 1 gives a straight line.
        cycle: Whether `decay_steps` grows to its next multiple each time the step passes it.

    Returns:
        The rate at that step.

    Example:
        >>> polynomial_decay(0.1, 50, 100, end_learning_rate=0.0)
        0.05
    """
    done = _periods(global_step, decay_steps)
    done = done / max(math.ceil(done), 1) if cycle else min(done, 1)
    return (learning_rate - end_learning_rate) * math.pow(1 - done, power) + end_learning_rate


def cosine_decay(
    learning_rate: float, global_step: int, decay_steps: float, alpha: float = 0.0
) -> float:
    """Half a cosine wave, from `learning_rate` down to `alpha` times it, where it stays.

    Args:
        learning_rate: The rate at step 0.
        global_step: The current step.
        decay_steps: The number of steps in which the rate falls.
        alpha: The final rate, as a fraction of `learning_rate`.

    Returns:
        The rate at that step.

    Example:
        >>> cosine_decay(0.1, 50, 100)
        0.05
    """
    done = min(_periods(global_step, decay_steps), 1)
    return learning_rate * ((1 - alpha) * _cosine(done) + alpha)


def cosine_decay_restarts(
    learning_rate: float,
    global_step: int,
    first_decay_steps: float,
    t_mul: float = 2.0,
    m_mul: float = 1.0,
    alpha: float = 0.0,
) -> float:
    """Cosine decay that starts again each time it reaches its end.

    Args:
        learning_rate: The rate at step 0.
        global_step: The current step.
        first_decay_steps: The length of the first period.
        t_mul: Each period is this many times as long as the one before.
        m_mul: Each period starts this many times as high as the one before.
        alpha: The lowest rate, as a fraction of `learning_rate`.

    Returns:
        The rate at that step.

    Example:
        >>> cosine_decay_restarts(0.1, 100, 100, m_mul=0.5)
        0.05
    """
    check_setting("first_decay_steps", first_decay_steps, positive=True)
    if t_mul == 1:
        restarts, done = divmod(global_step / first_decay_steps, 1)
    else:
        check_setting("t_mul", t_mul, positive=True)
        growth = 1 + global_step / first_decay_steps * (t_mul - 1)
        if growth <= 0:
            raise ConfigError(
                f"With t_mul={t_mul} the periods shrink to nothing before step {global_step}. "
                "Raise t_mul or first_decay_steps."
            )
        # On the very step of a restart, rounding must not leave the logarithm just short of it.
        restarts = math.floor(math.log(growth, t_mul) + 1e-12)
        done = (growth / t_mul**restarts - 1) / (t_mul - 1)
    return learning_rate * ((1 - alpha) * math.pow(m_mul, restarts) * _cosine(done) + alpha)


def linear_cosine_decay(
    learning_rate: float,
    global_step: int,
    decay_steps: float,
    num_periods: float = 0.5,
    alpha: float = 0.0,
    beta: float = 0.001,
) -> float:
    """`learning_rate * ((alpha + 1 - p) * (1 + cos(2 pi * num_periods * p)) / 2 + beta)`.

    The rate stays as it is from `decay_steps` on.

    Args:
        learning_rate: The rate at step 0.
        global_step: The current step.
        decay_steps: The length of the decay. `p` is `global_step / decay_steps`.
        num_periods: The number of cosine periods within `decay_steps`.
        alpha, beta: The constants in the formula.

    Returns:
        The rate at that step.

    Example:
        >>> round(linear_cosine_decay(1.0, 50, 100), 3)
        0.251
    """
    done = min(_periods(global_step, decay_steps), 1)
    return learning_rate * ((alpha + 1 - done) * _cosine(2 * num_periods * done) + beta)


def noisy_linear_cosine_decay(
    learning_rate: float,
    global_step: int,
    decay_steps: float,
    initial_variance: float = 1.0,
    variance_decay: float = 0.55,
    num_periods: float = 0.5,
    alpha: float = 0.0,
    beta: float = 0.001,
    *,
    seed: int = 0,
) -> float:
    """`linear_cosine_decay`, with normal noise added to `alpha`.

    It takes the arguments of `linear_cosine_decay`, and these.

    Args:
        initial_variance, variance_decay: The noise has the variance
            `initial_variance / (1 + step)**variance_decay`.
        seed: The noise depends only on this and the step, so every process and every resumed run
            draws the same.

    Returns:
        The rate at that step.

    Example:
        >>> noisy_linear_cosine_decay(0.1, 5, 100) == noisy_linear_cosine_decay(0.1, 5, 100)
        True
    """
    variance = initial_variance / (1 + min(global_step, decay_steps)) ** variance_decay
    noise = random.Random(f"{seed}/{global_step}").gauss(0, math.sqrt(variance))
    return linear_cosine_decay(
        learning_rate, global_step, decay_steps, num_periods, alpha + noise, beta
    )


def _periods(step: int, decay_steps: float, staircase: bool = False) -> float:
    periods = step / check_setting("decay_steps", decay_steps, positive=True)
    return math.floor(periods) if staircase else periods


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2
