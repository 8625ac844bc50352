"""The source of what follows an update: constraints, moving averages and counters."""

import ast
from collections.abc import Iterator, Sequence

from torchport.translation.pipeline import Translation
from torchport.translation.training.formulas import expression
from torchport.translation.training.optimizer_source import weight_changes
from torchport.translation.training.plan import Average, Training, TrainingError
from torchport.translation.training.selections import patterns
from torchport.translation.training.terms import STEP
from torchport.translation.training.writing import Writer, member

_NAMES = {STEP: "step"}  # the step that has just been made, as the graph saw it


def after_step(
    writer: Writer, training: Training, translation: Translation, tensors: Sequence[str]
) -> Iterator[ast.stmt]:
    """The method `after_step`, if there is anything for it to do."""
    body = list(weight_changes(writer, training.updates, "after", _NAMES))
    held = writer.homes.keys() - translation.updated
    for average in training.averages:
        body += _average_in_network(writer, translation, average) if average.average in held else []
    body += _averages_beside(writer, training.averages_beside(writer.homes), tensors)
    for variable, formula in training.counters.items():
        for path in writer.homes[variable] if variable in held else ():
            value = expression(formula, {STEP: "self.global_step"})
            body += writer.lines("{}.fill_({})", member(path), value)
    if any(isinstance(n, ast.Name) and n.id == "step" for line in body for n in ast.walk(line)):
        body[:0] = writer.lines("step = self.global_step - 1")
    if body:
        yield writer.block("@torch.no_grad()\ndef after_step(self) -> None", body)


def _average_in_network(
    writer: Writer, translation: Translation, average: Average
) -> Iterator[ast.stmt]:
    own, followed = (translation.homes.get(v, []) for v in (average.average, average.variable))
    layouts = [[(match.steps, match.region) for match in side] for side in (own, followed)]
    if layouts[0] != layouts[1] or any(match.region for match in own):
        raise TrainingError(average.node, "follows a variable that the network holds otherwise")
    for target, source in zip(own, followed, strict=True):
        paths, share = (target.parameter, source.parameter), expression(average.share, _NAMES)
        yield from writer.lines("{}.lerp_({}, {})", *map(member, paths), share)


def _averages_beside(
    writer: Writer, averages: Sequence[Average], tensors: Sequence[str]
) -> list[ast.stmt]:
    if not averages:
        return []
    shares: dict[str, object] = {}
    for average in averages:
        if average.variable in shares or average.share != averages[0].share:
            raise TrainingError(average.node, "keeps a moving average at a second decay")
        shares[average.variable] = average.share
    chosen = [parameter for variable in shares for parameter in writer.homes[variable]]
    body = writer.lines("share = {}", expression(averages[0].share, _NAMES))
    body += writer.lines("averages = self.averaged.state_dict()")
    step = writer.lines("averages[name].lerp_(value, share)")
    if (found := patterns(chosen, tensors)) != ["*"]:
        body += writer.lines(
            "followed = {{name for pattern in {} for name in fnmatch.filter(averages, pattern)}}",
            found,
        )
        step = writer.lines(
            "if name in followed: averages[name].lerp_(value, share)\n"
            "else: averages[name].copy_(value)"
        )
    return [*body, writer.block("for name, value in self.network.state_dict().items()", step)]
