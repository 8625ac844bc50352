"""What is done to a gradient on its way to the optimizer."""

import math
from collections.abc import Collection, Mapping

from torchport.translation.training.plan import Clip
from torchport.translation.training.terms import GRAD, Term, const, evaluate, rewrite

_HUGE = 1e15


def mixture(term: Term) -> tuple[Term, dict[Term, float]] | None:
    """The part of a formula that is the gradient, with the factor of each raw gradient in it.

    There are several where towers or losses were differentiated apart, and then added.
    """
    raw = term.find("gradient")
    if not raw:
        return None
    whole = next(part for part in term.walk() if len(part.find("gradient")) == len(raw))
    for part in term.walk() if len(raw) > 1 else ():  # their mean, so that the loss is one too
        if part.op in ("mul", "div") and {arg.op for arg in part.args if arg != whole} == {"const"}:
            whole = part
            break
    plain = without_sums(whole)
    factors = {one: evaluate(plain, {g: float(g == one) for g in raw}) for one in raw}
    probe = {g: -3.0 - index for index, g in enumerate(raw)}
    is_linear = math.isclose(evaluate(plain, probe), sum(factors[g] * probe[g] for g in raw))
    return (whole, factors) if is_linear else None


def split_clips(
    term: Term, gradient: Term, lookups: Collection[Term], known: Mapping[Term, float]
) -> tuple[list[Clip | Term], Term]:
    """The stages from `gradient` to the last clip by norm in `term`, and that clip's result.

    `known` has the values of variables that hold settings.
    """
    stages: list[Clip | Term] = []
    is_sparse = any(raw in lookups for raw in gradient.find("gradient"))
    for part in dict.fromkeys(term.walk()):
        if part.op == "clamped":
            stages += formula_stage(part.args[0], gradient)
            stages.append(Term("clamped", (GRAD, *part.args[1:])))
            gradient = part
        if part.is_scalar or part.op not in ("mul", "div", "where"):
            continue
        for norm, clipped in _norms_in(part):
            if clipped.size >= gradient.size and (limit := _limit(part, clipped, norm, known)):
                stages += formula_stage(clipped, gradient)
                stages.append(Clip(limit, norm, is_sparse and not clipped.find("summed")))
                gradient = part
                break
    return stages, gradient


def formula_stage(term: Term, gradient: Term) -> list[Term]:
    """`term` as a formula of `GRAD`, or nothing if it is the gradient itself."""
    formula = in_terms_of(term, gradient)
    return [] if formula == GRAD else [formula]


def in_terms_of(term: Term, gradient: Term) -> Term:
    return without_sums(rewrite(term, {gradient: GRAD}.get))


def without_sums(term: Term) -> Term:
    """The formula for a dense gradient, whose rows are added already."""
    sums = ("summed", "joined")
    return rewrite(term, lambda part: without_sums(part.args[0]) if part.op in sums else None)


def _norms_in(term: Term) -> list[tuple[Term, Term]]:
    """Each sum of squares that covers a part of `term`, with that part."""
    found = [(norm, norm.args[0]) for norm in term.find("squares")]
    for norm in term.find("total"):
        rank = range(9)  # `squares` notes its axes, and a lookup beats a scan of all variables
        for part in dict.fromkeys(term.walk()):
            if any(Term("squares", (part,), axes) in norm.value for axes in (None, *rank)):
                found.append((norm, part))
    return found


def _limit(term: Term, clipped: Term, norm: Term, known: Mapping[Term, float]) -> float | None:
    """The limit, if `term` is `clipped * limit / max(norm, limit)` in any of its many spellings."""

    def factor(size: float) -> float:
        return float(evaluate(term, {**known, clipped: -2.0, norm: size**2})) / -2

    limit = factor(_HUGE) * _HUGE
    if not 0 < limit < math.sqrt(_HUGE):
        return None
    sizes = [limit * ratio for ratio in (0.01, 0.9, 1.1, 50)]
    agrees = all(math.isclose(factor(s), limit / max(s, limit), rel_tol=1e-6) for s in sizes)
    return const(float(f"{limit:.6g}")).value if agrees else None
