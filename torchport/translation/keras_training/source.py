"""The source of `training.py`: a Lightning module that trains as a compiled model did."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from torchport.translation.code import call, code
from torchport.translation.keras_training import helpers
from torchport.translation.keras_training.entries import Entry, NotCarriedError
from torchport.translation.keras_training.loss_source import ScoreWriter, unwritten
from torchport.translation.keras_training.optimizers import Clip
from torchport.translation.keras_training.plan import KerasTraining
from torchport.translation.keras_training.schedules import schedule_code
from torchport.translation.keras_training.weights import norm_dims
from torchport.translation.pipeline import Translation
from torchport.translation.training.revising import parameters_of
from torchport.translation.training.source import (
    Pruning,
    before_step_method,
    module_source,
    network_setup,
    recipe_setup,
)
from torchport.translation.training.writing import Writer, member
from torchport.translation.writing.source import SourceFile, docstring, name

RATE = "learning_rate"


class TrainingSource(NamedTuple):
    """`training.py`.

    Attributes:
        batch: What it calls the inputs and then the targets.
        missing: Its functions that are left for the user to write.
    """

    text: str
    batch: list[str]
    missing: list[str]


def training_source(
    plan: KerasTraining, translation: Translation, network: nn.Module, pruning: Pruning | None
) -> TrainingSource:
    """Write `training.py`.

    Raises:
        ConfigError: If a variable cannot be trained among the network's parameters.
    """
    title = f"Continues the training of model.py from step {plan.step:,}, as it was compiled."
    writer = Writer(SourceFile(title), parameters_of(translation), network)
    parameters = dict(network.named_parameters())
    penalized = [variable for penalty in plan.penalties for variable in penalty.variables]
    for variable in (*plan.trained, *penalized):
        if not all(own in parameters for own in writer.homes.get(variable, [""])):
            raise NotCarriedError(f"the network has no parameter for {variable!r}")
    trained, optimizer = _names(writer, plan.trained), plan.optimizer
    tables = _tables(writer, plan, network)
    sparse = [table for variable, table in tables.items() if variable not in penalized]
    sparse = sparse if optimizer.updates_rows else []
    readers = sum(clip.by_lookup for clip in optimizer.clips) + optimizer.counts_lookups

    rate, missing = _rate(writer, plan)
    scores = ScoreWriter(writer, plan, translation)
    setup = network_setup(writer, network, trained, is_averaged=optimizer.average is not None)
    setup += [line for table in sparse for line in writer.lines("{}.sparse = True", table)]
    if has_lookups := bool(tables and readers):
        keep = {"keep": True} if readers > 1 else {}
        lookups = call("optim.LookupGradients", *tables.values(), **keep)
        setup += writer.lines("self.lookups = {}", lookups)
    setup += scores.metrics() + recipe_setup(writer, pruning)

    before = [line for clip in optimizer.clips for line in _clip(writer, plan, clip, has_lookups)]
    if has_lookups and optimizer.counts_lookups:
        before += writer.lines("optimizer.count_lookups(self.lookups)")
    elif has_lookups and readers > 1:
        before += writer.lines("self.lookups.clear()")
    after = [*_averages(writer, plan), *_constraints(writer, plan, translation)]
    groups = _groups(writer, trained, [v for v, table in tables.items() if table in sparse])
    made = call(f"optim.keras.{optimizer.kind}", groups, learning_rate=rate, **optimizer.settings)
    about = f"A batch is ({', '.join(scores.batch)}), and may end in the targets' sample weights."
    is_summed = bool(plan.outputs) and all(output.reduction == "sum" for output in plan.outputs)
    body = [
        docstring(about if plan.outputs else f"A batch is ({', '.join(scores.batch)},).", 1),
        *(writer.lines('loss_reduction = "sum"') if is_summed else ()),
        writer.block("def __init__(self) -> None", setup),
        *writer.lines("def get_network(self) -> Net: return self.network"),
        *scores.methods(),
        *writer.lines(
            "def create_optimizers(self) -> dict[str, Optimizer]: return {}", {optimizer.kind: made}
        ),
        *before_step_method(writer, before),
        *([writer.block("@torch.no_grad()\ndef after_step(self) -> None", after)] if after else ()),
    ]
    text = module_source(writer, body, sparse, pruning)
    return TrainingSource(text, scores.batch, [*missing, *scores.missing])


def _names(writer: Writer, variables: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(own for variable in variables for own in writer.homes[variable]))


def _tables(writer: Writer, plan: KerasTraining, network: nn.Module) -> dict[str, ast.expr]:
    """The embeddings whose gradients had a row for each lookup. A penalty made them dense."""
    penalized = {variable for penalty in plan.penalties for variable in penalty.variables}
    dense = penalized if plan.version.number >= (2, 3) else ()
    paths = {v: writer.homes[v][0].rpartition(".")[0] for v in plan.trained if v not in dense}
    return {
        variable: member(path)
        for variable, path in paths.items()
        if isinstance(network.get_submodule(path), nn.Embedding)
    }


def _groups(writer: Writer, trained: Sequence[str], sparse: Sequence[str]) -> Any:
    rows = _names(writer, sparse)
    if not rows:
        return writer.parameters(trained)
    others = [own for own in trained if own not in rows]
    groups = [{"params": writer.parameters(others)}] if others else []
    return [*groups, {"params": writer.parameters(rows), "rows_only": True}]


def _rate(writer: Writer, plan: KerasTraining) -> tuple[Any, list[str]]:
    """What to give the optimizer as its rate, and that function's name if it is left unwritten."""
    rate, decay = plan.optimizer.rate, plan.optimizer.decay
    if not isinstance(rate, Entry) and not decay:
        return rate, []
    value = schedule_code(rate) if isinstance(rate, Entry) else rate
    if isinstance(rate, Entry) and value is None:
        about = f"Keras's schedule {rate.kind[:80]}, with {str(rate.options)[:500]}"
        about += f", divided by 1 + {decay} * step" * bool(decay)
        body = [docstring(f"{about}.", 1), *unwritten(writer, RATE)]
    else:
        count = "(step + 1)" if plan.version.counts_ahead else "step"
        template = f"return {{}} / (1 + {{}} * {count})" if decay else "return {}"
        body = writer.lines(template, value, decay)
    writer.file.add(writer.block(f"def {RATE}(step: int) -> float", body))
    return name(RATE), [RATE] if value is None else []


def _clip(writer: Writer, plan: KerasTraining, clip: Clip, has_lookups: bool) -> list[ast.stmt]:
    everything = _names(writer, plan.trained)
    lookups = [code("self.lookups")] * (has_lookups and clip.by_lookup)

    def by_norm(parameters: Any) -> list[ast.stmt]:
        clipping = call("optim.clip_by_global_norm", parameters, clip.limit, *lookups)
        return writer.lines("{}", clipping)

    if clip.kind == "global norm":
        return by_norm(writer.parameters(everything))
    if clip.kind == "value":
        template = "torch.nn.utils.clip_grad_value_({0}, {1})"
        template = "self.lookups.clip_by_value({0}, -{1}, {1})" if lookups else template
        return writer.lines(template, writer.parameters(everything), clip.limit)
    cut = [variable for variable in plan.trained if len(writer.homes[variable]) > 1]
    whole = _names(writer, [variable for variable in plan.trained if variable not in cut])
    body = writer.for_each(whole, by_norm([name("weight")])) if whole else []
    return body + [line for v in cut for line in by_norm(writer.parameters(writer.homes[v]))]


def _averages(writer: Writer, plan: KerasTraining) -> list[ast.stmt]:
    momentum, every = plan.optimizer.average, plan.optimizer.overwrite_every
    if momentum is None:
        return []
    share: Any = round(1 - momentum, 12)
    if plan.step == 0 and plan.version.number >= (3, 0):
        share = code("{} if self.global_step > 1 else 1.0", share)
    step = writer.lines("average.lerp_(values[name], {})", share)
    if every:
        step += writer.lines("if self.global_step % {} == 0: values[name].copy_(average)", every)
    # The loops are over the averages, since a recipe may add quantizers to the network.
    return [
        *writer.lines("values = self.network.state_dict(keep_vars=True)"),
        writer.block("for name, average in self.averaged.named_parameters()", step),
        *writer.lines(
            "for name, statistic in self.averaged.named_buffers():\n"
            "    statistic.copy_(values.get(name, statistic))"
        ),
    ]


def _constraints(
    writer: Writer, plan: KerasTraining, translation: Translation
) -> Iterator[ast.stmt]:
    alike = defaultdict(list)
    for variable, limit in plan.constraints.items():
        for match in translation.homes[variable]:
            place = limit and norm_dims(match, limit.axes)
            if limit and not place:
                raise NotCarriedError(f"the constraint of {variable!r} spans several parameters")
            alike[place, limit and limit[1:]].append(match.parameter)
    for (place, bounds), own in alike.items():
        change = code("weight.clamp_(min=0)")
        if place and bounds:
            (shape, dims), (low, high, rate) = place, bounds
            weight = code("weight.view({})", shape) if shape else name("weight")
            change = call(helpers.limit_norm, weight, dims=dims, low=low, high=high, rate=rate)
        yield from writer.for_each(dict.fromkeys(own), writer.lines("{}", change))
