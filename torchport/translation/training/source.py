"""The source of `training.py`: a Lightning module that does what the training op did."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchport.translation.code import Code, call, code
from torchport.translation.ir import FORWARD
from torchport.translation.pipeline import Translation
from torchport.translation.training import optimizer_source
from torchport.translation.training.after_source import after_step
from torchport.translation.training.formulas import expression, rate_expression
from torchport.translation.training.groups import Optimizer, check_homes, group_updates
from torchport.translation.training.plan import Objective, Training, TrainingError, Update
from torchport.translation.training.terms import STEP, Term, const
from torchport.translation.training.writing import Writer, member
from torchport.translation.writing.source import SourceFile, docstring, name
from torchport_compat.graph import Ref

LOSS = "compute_loss"
CHECKPOINT, RECIPE = "training.ckpt", "recipe.yaml"

_LOCALS = ("batch", "loss", "losses", "minimized")
_SELECT = '''
def select(self, *patterns: str) -> list[Tensor]:
    """The network's parameters whose names match."""
    named = dict(self.network.named_parameters())
    chosen = {{name for pattern in patterns for name in fnmatch.filter(named, pattern)}}
    return [weight for name, weight in named.items() if name in chosen]
'''
_LOAD = """
checkpoint = torch.load(Path(__file__).with_name({0}), weights_only=True)
module = Training()
module.on_load_checkpoint(checkpoint)
module.load_state_dict(checkpoint["state_dict"])
states = checkpoint["optimizer_states"]
for optimizer, state in zip(module.named_optimizers.values(), states, strict=True):
    optimizer.load_state_dict(state)
return module
"""


class Pruning(NamedTuple):
    """Whether the folder has a recipe, and what its epochs mean. Without one, masks are held."""

    has_recipe: bool
    steps_per_epoch: int | None = None


def training_source(
    training: Training,
    translation: Translation,
    network: torch.nn.Module,
    inputs: Sequence[Ref],
    pruning: Pruning | None,
) -> str:
    """The text of `training.py`, for batches of `inputs`.

    Raises:
        ConfigError: If an update cannot be made on the network's parameters.
    """
    file = SourceFile(f"Trains the network of model.py on from step {training.step:,}.")
    homes = {
        variable: list(dict.fromkeys(match.parameter for match in matches))
        for variable, matches in translation.homes.items()
    }
    check_homes(training.updates, homes)
    writer = Writer(file, homes, [name for name, _ in network.named_parameters()])
    optimizers = group_updates(training.updates)
    rates = optimizer_source.rate_functions(writer, optimizers)
    file.add(*(optimizer_source.optimizer_class(writer, o) for o in optimizers if o.first.rule))

    batch = _Batch(translation, inputs)
    made = {o.name: optimizer_source.constructor(writer, o, rates) for o in optimizers}
    body = [
        docstring(f"A batch is ({', '.join(batch.names.values())}{',' * (len(inputs) == 1)}).", 1),
        *(writer.lines('loss_reduction = "sum"') if training.reduction == "sum" else ()),
        writer.block("def __init__(self) -> None", _setup(writer, training, network, pruning)),
        *writer.lines("def get_network(self) -> Net: return self.network"),
        translation.method(LOSS, file),
        *_losses(writer, training, optimizers, batch),
        *writer.lines("def create_optimizers(self) -> dict[str, Optimizer]: return {}", made),
        *_before_update(writer, optimizers),
        *after_step(writer, training, translation, list(network.state_dict())),
    ]
    if pruning is not None:
        body += writer.lines(
            "def configure_callbacks(self) -> list[Callback]:\n"
            "    return [*super().configure_callbacks(), self.recipe]"
        )
    body += writer.lines(_SELECT) if writer.selects else []
    about = docstring("The module with the run's weights, optimizer state and step.", 1)
    file.add(writer.block("class Training(StepModule)", body))
    file.add(writer.block("def load() -> Training", [about, *writer.lines(_LOAD, CHECKPOINT)]))
    file.imports.add("from model import Net")
    return file.text()


class _Batch:
    """The names that the methods give to the parts of a batch."""

    def __init__(self, translation: Translation, inputs: Sequence[Ref]) -> None:
        names = {ref: translation.input_names[ref] for ref in inputs}
        self.names = {ref: own + "_" * (own in _LOCALS) for ref, own in names.items()}
        self.for_loss = translation.arguments[LOSS]
        self.for_network = translation.arguments[FORWARD]

    def unpack(self, writer: Writer, used: Sequence[Ref]) -> list[ast.stmt]:
        names = tuple(name(own if ref in used else "_") for ref, own in self.names.items())
        return writer.lines("{} = batch", names)

    def values(self, refs: Sequence[Ref]) -> list[ast.expr]:
        return [name(self.names[ref]) for ref in refs]


def _setup(
    writer: Writer, training: Training, network: torch.nn.Module, pruning: Pruning | None
) -> Iterator[ast.stmt]:
    yield from writer.lines("super().__init__()\nself.network = Net()")
    if training.averages_beside(writer.homes):
        yield from writer.lines("self.averaged = Net().requires_grad_(False)")
    trained = set(writer.names(training.updates))
    parameters = dict(network.named_parameters())
    if stuck := [u for u in training.updates if not parameters.keys() >= set(writer.names([u]))]:
        raise TrainingError(stuck[0].node, "trains a variable that the network holds as a buffer")
    if frozen := [
        n for n, weight in parameters.items() if weight.requires_grad and n not in trained
    ]:
        freeze = writer.lines("weight.requires_grad_(False)")
        yield writer.block("for weight in {}", freeze, writer.parameters(frozen))
    for update in training.updates:
        if update.rows_only:
            yield from writer.lines("{}.sparse = True", _embedding(writer, network, update))
    if counted := list(filter(optimizer_source.counts_lookups, training.updates)):
        layers = [_embedding(writer, network, update) for update in counted]
        yield from writer.lines("self.lookups = {}", call("optim.LookupGradients", *layers))
    if pruning is not None:
        arguments, options = [], dict[str, Any]()
        if pruning.has_recipe:
            arguments.append(code("Path(__file__).with_name({})", RECIPE))
            options = {"steps_per_epoch": pruning.steps_per_epoch, "keep_learning_rate": True}
        yield from writer.lines("self.recipe = {}", call("RecipeCallback", *arguments, **options))


def _embedding(writer: Writer, network: torch.nn.Module, update: Update) -> ast.expr:
    path = writer.homes[update.variable][0].rpartition(".")[0]
    if not isinstance(network.get_submodule(path), torch.nn.Embedding):
        raise TrainingError(update.node, "goes by the rows of a table that is no embedding layer")
    return member(path)


def _losses(
    writer: Writer, training: Training, optimizers: Sequence[Optimizer], batch: _Batch
) -> Iterator[ast.stmt]:
    computed = call(f"self.{LOSS}", *batch.values(batch.for_loss))
    parts: dict[Term, str] = {}
    for number, ref in enumerate(training.losses):
        parts[Term("input", value=ref)] = (
            f"losses[{number}]" if len(training.losses) > 1 else "loss"
        )
    compute = writer.lines("losses = {}" if len(parts) > 1 else "loss = {}", computed)
    summed = {
        term: source if term.value in training.scalar_losses else f"{source}.sum()"
        for term, source in parts.items()
    }

    def value(objective: Objective) -> ast.expr:
        first, *rest = (const(factor) * Term("input", value=ref) for factor, ref in objective)
        return expression(sum(rest, first), summed)

    body = [*batch.unpack(writer, [*batch.for_loss, *training.fed])]
    body += [*_fed_rates(writer, optimizers, batch), *compute]
    objectives: dict[Objective, Any] = {o: value(o) for o in training.objectives}
    reported = value(((1.0, training.reported),) if training.reported else sum(objectives, ()))
    for number, (objective, source) in enumerate(objectives.items()):
        own = name(f"minimized{number + 1 if number else ''}")
        is_shared = len(optimizers) > len(objectives) and not isinstance(source, ast.Name)
        if training.reported or is_shared:
            objectives[objective] = own
            body += writer.lines("{} = {}", own, source)
        if training.reported:  # the same gradients, with values that add up to the reported one
            change = code("{0} - {0}.detach()", own)
            shown = change if number else code("{}.detach() + {}", reported, change)
            body += writer.lines("{} = {}", own, shown)
    body += writer.lines("return {}", {o.name: objectives[o.first.objective] for o in optimizers})
    yield writer.block("def compute_losses(self, batch: Any) -> dict[str, Tensor]", body)

    mean: Any = reported
    if training.reduction == "sum" and batch.for_loss:
        mean = code("{} / len({})", reported, batch.values(batch.for_loss)[0])
    body = [*batch.unpack(writer, batch.for_loss), *compute]
    body += writer.lines("return {}", {"loss": mean})
    yield writer.block("def evaluate_batch(self, batch: Any) -> dict[str, Tensor]", body)
    if list(batch.for_network) != list(batch.names)[:1]:
        body = batch.unpack(writer, batch.for_network)
        body += writer.lines("return {}", tuple(batch.values(batch.for_network)))
        yield writer.block("def example_inputs(self, batch: Any) -> tuple[Tensor, ...]", body)


def _fed_rates(
    writer: Writer, optimizers: Sequence[Optimizer], batch: _Batch
) -> Iterator[ast.stmt]:
    names = {STEP: "self.global_step"}
    for ref, own in batch.names.items():  # a loader may have stacked a rate for each example
        names[Term("input", value=ref)] = f"torch.as_tensor({own}).flatten()[0].item()"
    for optimizer in optimizers:
        for index, group in enumerate(optimizer.groups):
            if group[0].rate.find("input"):
                target: Code = code(
                    "self.named_optimizers[{}].param_groups[{}]", optimizer.name, index
                )
                yield from writer.lines(
                    '{}["lr"] = {}', target, rate_expression(group[0].rate, names)
                )


def _before_update(writer: Writer, optimizers: Sequence[Optimizer]) -> Iterator[ast.stmt]:
    body = []
    for optimizer in optimizers:
        own = optimizer_source.before_update(writer, optimizer)
        if own and len(optimizers) > 1:
            own = [writer.block("if optimizer is self.named_optimizers[{}]", own, optimizer.name)]
        body += own
    if body:
        header = "def on_before_optimizer_step(self, optimizer: Optimizer) -> None"
        first = writer.lines("super().on_before_optimizer_step(optimizer)")
        yield writer.block(f"@torch.no_grad()\n{header}", first + body)
