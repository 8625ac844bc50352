"""The source of what follows an update: constraints, moving averages, states and counters."""

import ast
from collections.abc import Iterator, Mapping, Sequence

from torchport.translation.code import code
from torchport.translation.pipeline import Translation
from torchport.translation.training.formulas import expression
from torchport.translation.training.optimizer_source import weight_changes
from torchport.translation.training.plan import Average, Change, Training, TrainingError
from torchport.translation.training.selections import patterns
from torchport.translation.training.terms import STEP, Term
from torchport.translation.training.writing import Writer, member

_TIMES = ("first", "before", "after")
_NAMES = {STEP: "step"}  # the step that has just been made, as the graph saw it


def after_step(writer: Writer, training: Training, translation: Translation) -> Iterator[ast.stmt]:
    """The method `after_step`, if there is anything for it to do."""
    body = list(weight_changes(writer, training.updates, "after", _NAMES))
    held = writer.homes.keys() - translation.updated
    body += averaging(writer, training, translation, "after")
    for variable, change in training.changes.items():
        body += _change(writer, training, translation, variable, change)
    for variable, formula in training.counters.items():
        for path in writer.homes[variable] if variable in held else ():
            value = expression(formula, {STEP: "self.global_step"})
            body += writer.lines("{}.fill_({})", member(path), value)
    if any(isinstance(n, ast.Name) and n.id == "step" for line in body for n in ast.walk(line)):
        body[:0] = writer.lines("step = self.global_step - 1")
    if body:
        yield writer.block("@torch.no_grad()\ndef after_step(self) -> None", body)


def averaging(
    writer: Writer, training: Training, translation: Translation, when: str
) -> list[ast.stmt]:
    """The statements that move the averages, if that happens at this time."""
    names = _NAMES if when == "after" else {STEP: "self.global_step"}
    held = writer.homes.keys() - translation.updated
    body: list[ast.stmt] = []
    for average in training.averages:
        if average.average in held and average.when == when:
            body += _average_in_network(writer, translation, average, names)
    beside = training.averages_beside(writer.homes)
    if beside and when == min((average.when for average in beside), key=_TIMES.index):
        body += _averages_beside(writer, beside, names)
    return body


def _change(
    writer: Writer, training: Training, translation: Translation, variable: str, change: Change
) -> list[ast.stmt]:
    home, *more = translation.homes[variable]
    if more or home.steps or home.region:
        raise TrainingError(training.others[variable], f"changes {variable!r}, which a layer holds")
    value, rows = (
        ref and code("self.new_state[{}]", training.state.index(ref)) for ref in change[1:]
    )
    target = member(home.parameter)
    if not rows:
        return writer.lines(f"{{}}.{change.how}_({{}})", target, value)
    value = code("-{}", value) if change.how == "sub" else value
    adds = change.how != "copy"
    return writer.lines("{}.index_put_(({}.long(),), {}, accumulate={})", target, rows, value, adds)


def _average_in_network(
    writer: Writer, translation: Translation, average: Average, names: Mapping[Term, str]
) -> Iterator[ast.stmt]:
    own, followed = (translation.homes.get(v, []) for v in (average.average, average.variable))
    layouts = [[(match.steps, match.region) for match in side] for side in (own, followed)]
    if layouts[0] != layouts[1] or any(match.region for match in own):
        raise TrainingError(
            average.node, "averages a variable that the network stores in another form"
        )
    for target, source in zip(own, followed, strict=True):
        paths, share = (target.parameter, source.parameter), expression(average.share, names)
        yield from writer.lines("{}.lerp_({}, {})", *map(member, paths), share)


def _averages_beside(
    writer: Writer, averages: Sequence[Average], names: Mapping[Term, str]
) -> list[ast.stmt]:
    if not averages:
        return []
    shares: dict[str, object] = {}
    for average in averages:
        if average.variable in shares or average.share != averages[0].share:
            raise TrainingError(average.node, "keeps a moving average at a second decay")
        shares[average.variable] = average.share
    chosen = {parameter for variable in shares for parameter in writer.homes[variable]}
    body = writer.lines("share = {}", expression(averages[0].share, names))
    # The loop is over the averages, since a recipe may add quantizers to the network.
    body += writer.lines("values = self.network.state_dict()")
    step = writer.lines("average.lerp_(values[name], share)")
    if all(own in chosen or own.endswith("num_batches_tracked") for own in writer.tensors):
        if len(chosen) < len(writer.tensors):
            step = [writer.block("if average.is_floating_point()", step)]
    else:
        found = patterns(chosen, writer.tensors)
        body += writer.lines(
            "followed = {{name for pattern in {} for name in fnmatch.filter(values, pattern)}}",
            found,
        )
        step = writer.lines(
            "if name in followed: average.lerp_(values[name], share)\n"
            "else: average.copy_(values[name])"
        )
    return [*body, writer.block("for name, average in self.averaged.state_dict().items()", step)]
