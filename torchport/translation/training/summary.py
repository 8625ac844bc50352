"""A training op in words."""

import ast
from collections import Counter
from collections.abc import Iterator

from torchport.translation.training.formulas import expression, rate_expression
from torchport.translation.training.groups import group_updates
from torchport.translation.training.plan import Clip, Training
from torchport.translation.training.terms import GRAD, STEP, WEIGHT, Term, evaluate
from torchport_compat.printing import counted, listed

_NAMES = {GRAD: "gradient", WEIGHT: "weight", STEP: "step"}


def summarize(training: Training) -> Iterator[tuple[str, str]]:
    """Rows of a label and a text."""
    yield "step", f"{training.step:,}"
    for objective in training.objectives:
        yield "loss", f"{objective}" + ", summed over the batch" * (training.reduction == "sum")
        for scale, power, own in objective.penalties:
            size = "weight ** 2" if power == 2 else "abs(weight)"
            yield "  penalty", f"{scale:g} * sum({size}), for {counted(len(own), 'variable')}"
    if training.reported:
        yield "reported loss", str(training.reported)
    for optimizer in group_updates(training.updates):
        for group in optimizer.groups:
            first = group[0]
            kind = "spelled with assignments" if first.kind == "Translated" else first.kind
            settings = "".join(
                f", {key}={_rate(value, training.step) if isinstance(value, Term) else value}"
                for key, value in first.settings.items()
            )
            yield "optimizer", f"{kind}{settings}, on {counted(len(group), 'variable')}"
            yield "  rate", _rate(first.rate, training.step)
    changes = Counter(
        change for update in training.updates for change in map(_stage, update.stages)
    )
    yield from (
        ("gradients", f"{text}, for {counted(n, 'variable')}") for text, n in changes.items()
    )
    for when in ("before", "after"):
        formulas = Counter(filter(None, (getattr(update, when) for update in training.updates)))
        for formula, count in formulas.items():
            yield f"{when} the update", f"{_text(formula)}, for {counted(count, 'variable')}"
    if rows := [update.variable for update in training.updates if update.rows_only]:
        yield "sparse updates", listed(rows)
    if training.frozen:
        yield "frozen", listed(training.frozen)
    if training.averages:
        yield "moving averages", f"of {counted(len(training.averages), 'variable')}"
    if training.others:
        yield "also updates", listed(list(training.others), 2)


def _rate(rate: Term, step: int) -> str:
    if fed := rate.find("input"):
        return f"from the input {' and '.join(str(part.value) for part in fed)}"
    if computed := rate.find("computed"):
        return f"from the step, by way of {computed[0].value[0]}"
    source = ast.unparse(rate_expression(rate, _NAMES)).replace("optim.", "")
    return source if rate.op == "const" else f"{source}, now {evaluate(rate, {STEP: step}):.4g}"


def _stage(stage: Clip | Term) -> str:
    if isinstance(stage, Term):
        return _text(stage) + ", for each lookup" * (stage.op == "clamped")
    kind = "a global norm" if stage.norm.op == "total" else "a norm, each,"
    return f"clipped to {kind} of {stage.limit:g}"


def _text(formula: Term) -> str:
    return ast.unparse(expression(formula, _NAMES))
