"""Finding the schedules of `tf.train` in a formula, so that a rate reads as its author wrote it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from torchport.translation.training.terms import (
    STEP,
    Term,
    const,
    evaluate,
    make,
    match,
    rewrite,
    wildcards,
)

Found = dict[str, Any]  # a pattern's constants as numbers, and its step as a term


def with_schedules(rate: Term) -> Term:
    """Replace parts by `schedule` terms: a function of `torchport.optim`, over its step.

    Such a term's value is the function's name, its arguments before and after the step, and the
    switches that are on.
    """
    return rewrite(rate, lambda part: _piecewise(part) or _decay(part))


def _decay(term: Term) -> Term | None:
    for name, pattern, arguments, switches in _PATTERNS:
        if parts := match(pattern, term):
            found = {key: part.value for key, part in parts.items()}
            if (values := arguments(found)) is not None:
                first, *rest = (const(value).value for value in values)
                return Term("schedule", (parts["step"],), (name, (first,), tuple(rest), switches))
    return None


def _piecewise(term: Term) -> Term | None:
    """A choice between constants, by comparing the step with constants."""
    kinds = {part.op for part in term.walk()}
    if term.op != "where" or not kinds <= {"where", "le", "gt", "and", "not", "step", "const"}:
        return None
    tests = term.find("le", "gt")
    if any(test.args[0] != STEP or test.args[1].op != "const" for test in tests):
        return None
    if any(STEP in choice.args for choice in term.find("where", "and", "not")):
        return None
    ends = sorted({test.args[1].value for test in tests})
    values = tuple(evaluate(term, {STEP: step}) for step in [*ends, ends[-1] + 1])
    return Term("schedule", (STEP,), ("piecewise_constant", (), (tuple(ends), values), ()))


def _patterns() -> Iterator[tuple[str, Term, Callable[[Found], Any], tuple[str, ...]]]:
    step, rate, n, a, b, c, d, e = wildcards("step RATE N A B C D E")

    def wave(x: Term) -> Term:
        return make("cos", x * math.pi) + 1

    def when(is_true: bool, *values: float) -> tuple[float, ...] | None:
        return values if is_true else None

    def is_one(total: float) -> bool:
        return math.isclose(total, 1, abs_tol=1e-6)

    def plain(x: Found) -> Any:
        return x["RATE"], x["N"], x["A"]

    def polynomial(x: Found) -> Any:
        return x["RATE"] + x["B"], x["N"], x["B"], x["A"]

    for periods, switches in ((make("floor", step / n), ("staircase",)), (step / n, ())):
        yield "exponential_decay", rate * a**periods, plain, switches
        yield "inverse_time_decay", rate / (a * periods + 1), plain, switches
        falling = rate * make("exp", a * periods)
        yield "natural_exp_decay", falling, lambda x: (x["RATE"], x["N"], -x["A"]), switches
    held = make("min", step, n)
    cycles = make("where", make("eq", step, 0), 1, make("ceil", step / n))
    yield "polynomial_decay", rate * (1 - held / n) ** a + b, polynomial, ()
    yield "polynomial_decay", rate * (1 - step / (n * cycles)) ** a + b, polynomial, ("cycle",)
    yield (
        "cosine_decay",
        rate * (a * (wave(held / n) * 0.5) + b),
        lambda x: when(is_one(x["A"] + x["B"]), x["RATE"], x["N"], x["B"]),
        (),
    )
    yield (
        "linear_cosine_decay",
        rate * ((a + (n - held) / n) * (wave(c * (held / n)) * 0.5) + b),
        lambda x: (x["RATE"], x["N"], x["C"] / 2, x["A"], x["B"]),
        (),
    )
    (growth,) = wildcards("T")
    restarts = make("floor", make("log", 1 - step / n * d) / e)
    done = (step / n - (1 - growth**restarts) / d) / growth**restarts
    yield (
        "cosine_decay_restarts",
        rate * (a * (c**restarts * 0.5 * wave(done)) + b),
        lambda x: when(
            is_one(x["A"] + x["B"])
            and is_one(x["T"] + x["D"])
            and is_one(x["T"] / math.exp(x["E"])),
            *(x[key] for key in ("RATE", "N", "T", "C", "B")),
        ),
        (),
    )


_PATTERNS = list(_patterns())
