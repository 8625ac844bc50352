"""The source of the optimizers, their rates, and what they do around an update."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Request
from torchport.translation.pipeline import Translation, plain_function
from torchport.translation.training.formulas import expression, rate_expression
from torchport.translation.training.groups import DECAY, Optimizer, Pass
from torchport.translation.training.plan import Clip, Training, Update
from torchport.translation.training.terms import GRAD, RATE, STEP, WEIGHT, Term
from torchport.translation.training.writing import Writer
from torchport.translation.writing.source import docstring, name

_IN_A_LOOP = {GRAD: "weight.grad", WEIGHT: "weight", STEP: "self.global_step"}


def optimizer_class(writer: Writer, optimizer: Optimizer) -> ast.stmt:
    """The class of an optimizer that `torchport.optim` lacks."""
    *slots, (_, weight) = optimizer.first.rule
    names = {Term("slot", value=slot): slot for slot, _ in slots}
    names |= {GRAD: "grad", WEIGHT: "weight", RATE: 'group["lr"]', STEP: 'group["global_step"]'}
    names[DECAY] = 'group["weight_decay_rate"]'
    body = []
    for slot, formula in sorted(slots, key=lambda pair: pair[1].size):
        body += writer.lines("{} = {}", name(f"new_{slot}"), expression(formula, names))
        names[formula] = f"new_{slot}"
    for number, part in enumerate(_repeated_parts(weight, names)):
        local = f"change{number + 1 if number else ''}"
        body += writer.lines("{} = {}", name(local), expression(part, names))
        names[part] = local
    body += writer.lines("new_weight = {}", expression(weight, names))
    results = [name(f"new_{own}") for own in ("weight", *dict(slots))]
    arguments = "".join(f", {slot}: Tensor" for slot, _ in slots)  # from `_slot_names`' own list
    update = writer.block(
        f"def update(self, group: dict[str, Any], weight: Tensor, grad: Tensor{arguments})"
        " -> list[Tensor]",
        body + writer.lines("return {}", results),
    )
    declared = writer.lines("slots = {}", tuple(slot for slot, _ in slots))
    formulas = [formula for _, formula in optimizer.first.rule]
    if not any(own.is_scalar or own.find("squares", "total") for own in formulas):
        declared += writer.lines("elementwise = True")
    about = docstring("The update that the graph makes of each weight.", 1)
    return writer.block(
        f"class {optimizer.name}Optimizer(optim.CustomOptimizer)", [about, *declared, update]
    )


def _repeated_parts(formula: Term, known: dict[Term, str]) -> list[Term]:
    """The largest parts that a formula has twice, and that have no name yet."""
    seen: set[Term] = set()
    repeated, pending = [], [formula]
    while pending:
        part = pending.pop()
        if part in seen and part.size > 3 and not part.is_scalar and part not in repeated:
            repeated.append(part)
        elif part not in seen and part not in known:
            seen.add(part)
            pending += part.args
    return sorted(repeated, key=lambda part: part.size)


def computed_functions(writer: Writer, training: Training, translation: Translation) -> None:
    """Write the parts of rates that are no formulas, op by op."""
    graph, fixed = translation.graph, translation.request.fixed
    for term in dict.fromkeys(part for own in training.formulas for part in own.find("computed")):
        result, counter = term.value
        title = f"from_step{len(writer.computed) + 1 if writer.computed else ''}"
        request = Request([counter], [result], fixed, names={counter: "step"})
        writer.file.add(plain_function(graph, request, title, writer.file))
        dtype = name(graph.variables[counter.node].dtype).id
        writer.computed[term] = f"{title}(torch.tensor(a, dtype=torch.{dtype})).item()"


def rate_functions(writer: Writer, optimizers: Sequence[Optimizer]) -> dict[Term, Any]:
    """Write a function for each schedule. Return what to give an optimizer for each rate."""
    rates = dict.fromkeys(group[0].rate for optimizer in optimizers for group in optimizer.groups)
    given: dict[Term, Any] = {r: float(r.value) if r.op == "const" else 0.0 for r in rates}
    # Only a function may give a negative rate, by which some programs climb.
    schedules = [r for r in rates if (r.op != "const" or r.value < 0) and not r.find("input")]
    for number, rate in enumerate(schedules):
        function = f"learning_rate{number + 1 if len(schedules) > 1 else ''}"
        body = writer.lines("return {}", rate_expression(rate, {STEP: "step", **writer.computed}))
        writer.file.add(writer.block(f"def {function}(step: int) -> float", body))
        given[rate] = name(function)
    return given


def constructor(writer: Writer, optimizer: Optimizer, rates: dict[Term, Any]) -> Code:
    """The call that makes an optimizer."""
    first = optimizer.first
    shared = {"learning_rate": rates[first.rate], **_first_values(first)}
    parameters: Any = writer.parameters(writer.names(optimizer.groups[0]))
    if len(optimizer.groups) > 1 or first.rows_only:
        parameters = []
        for group in optimizer.groups:
            own = {key: False for key in first.settings if key not in group[0].settings}
            own |= {"learning_rate": rates[group[0].rate], **_first_values(group[0])}
            differing = {key: value for key, value in own.items() if value != shared.get(key)}
            differing |= {"rows_only": True} if group[0].rows_only else {}
            parameters.append({"params": writer.parameters(writer.names(group)), **differing})
    kind = f"{optimizer.name}Optimizer" if first.rule else f"optim.{first.kind}Optimizer"
    return call(kind, parameters, **shared)


def _first_values(update: Update) -> dict[str, Any]:
    """`compute_losses` sets those that vary."""
    return {k: 0.0 if isinstance(value, Term) else value for k, value in update.settings.items()}


def before_update(writer: Writer, optimizer: Optimizer) -> list[ast.stmt]:
    """What happens between the backward pass and an optimizer's step."""
    statements = [line for one in optimizer.passes() for line in _pass(writer, one)]
    return statements + list(weight_changes(writer, optimizer.updates, "before", _IN_A_LOOP))


def weight_changes(
    writer: Writer, updates: Sequence[Update], when: str, names: dict[Term, str]
) -> Iterator[ast.stmt]:
    """Loops that apply the formulas `Update.before` or `Update.after`."""
    alike = defaultdict(list)
    for update in updates:
        alike[getattr(update, when)].append(update)
    for formula, own in alike.items():
        if formula is not None:
            body = writer.lines("weight.copy_({})", expression(formula, names | {WEIGHT: "weight"}))
            yield from writer.for_each(writer.names(own), body)


def _pass(writer: Writer, one: Pass) -> Iterator[ast.stmt]:
    stage, updates = one
    if isinstance(stage, Term) and stage.op == "clamped":
        bounds = (bound.value for bound in stage.args[1:])
        parameters = writer.parameters(writer.names(updates))
        yield from writer.lines("self.lookups.clip_by_value({}, {}, {})", parameters, *bounds)
        return
    if isinstance(stage, Term):
        # A sparse gradient can only be scaled, which keeps it sparse.
        body = writer.lines("weight.grad = {}", expression(stage, _IN_A_LOOP))
        yield from writer.for_each(writer.names(updates), body)
        return
    lookups = [code("self.lookups")] * any(map(counts_lookups, updates))

    def clip(parameters: Any) -> list[ast.stmt]:
        return writer.lines(
            "{}", call("optim.clip_by_global_norm", parameters, stage.limit, *lookups)
        )

    if stage.norm.op == "total":
        yield from clip(writer.parameters(writer.names(updates)))
        return

    def is_cut(update: Update) -> bool:
        return len(writer.homes[update.variable]) > 1

    for are_cut, own in groupby(sorted(updates, key=is_cut), is_cut):
        if are_cut:
            yield from (line for u in own for line in clip(writer.parameters(writer.names([u]))))
        else:
            yield from writer.for_each(writer.names(own), clip([name("weight")]))


def counts_lookups(update: Update) -> bool:
    return any(s.by_lookup if isinstance(s, Clip) else s.op == "clamped" for s in update.stages)
