"""The source of `training.py`: a Lightning module that does what the training op did."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchport.translation.code import call, code
from torchport.translation.pipeline import Translation
from torchport.translation.training import optimizer_source
from torchport.translation.training.after_source import after_step, averaging
from torchport.translation.training.groups import Optimizer, group_updates, misfits
from torchport.translation.training.loss_source import LossWriter
from torchport.translation.training.plan import Training, TrainingError, Update
from torchport.translation.training.revising import parameters_of
from torchport.translation.training.writing import Writer, member
from torchport.translation.writing.source import SourceFile, docstring

CHECKPOINT, RECIPE = "training.ckpt", "recipe.yaml"

_SELECT = '''
def select(self, *patterns: str) -> list[Tensor]:
    """The network's parameters whose names match."""
    named = dict(self.network.named_parameters())
    chosen = {{name for pattern in patterns for name in fnmatch.filter(named, pattern)}}
    return [weight for name, weight in named.items() if name in chosen]
'''
_CALLBACKS = '''
def configure_callbacks(self) -> list[Callback]:
    """A recipe that the Trainer was given takes the place of this module's."""
    given = [each for each in self.trainer.callbacks if isinstance(each, RecipeCallback)]
    return [*super().configure_callbacks(), *([] if given else [self.recipe])]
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
    pruning: Pruning | None,
) -> str:
    """The text of `training.py`.

    Raises:
        ConfigError: If an update cannot be made on the network's parameters.
    """
    file = SourceFile(f"Continues the training of model.py from step {training.step:,}.")
    homes = parameters_of(translation)
    if unheld := [update for update in training.updates if update.variable not in homes]:
        raise TrainingError(unheld[0].node, "trains a variable that the network does not hold")
    for update in misfits(training.updates, homes):
        raise TrainingError(update.node, f"treats a part of {homes[update.variable][0]} apart")
    writer = Writer(file, homes, network)
    optimizer_source.computed_functions(writer, training, translation)
    optimizers = group_updates(training.updates)
    rates = optimizer_source.rate_functions(writer, optimizers)
    file.add(*(optimizer_source.optimizer_class(writer, o) for o in optimizers if o.first.rule))

    losses = LossWriter(writer, training, translation, optimizers)
    batch = list(losses.inputs.values())
    made = {o.name: optimizer_source.constructor(writer, o, rates) for o in optimizers}
    body = [
        docstring(f"A batch is ({', '.join(batch)}{',' * (len(batch) == 1)}).", 1),
        *(writer.lines('loss_reduction = "sum"') if training.reduction == "sum" else ()),
        writer.block("def __init__(self) -> None", _setup(writer, training, network, pruning)),
        *writer.lines("def get_network(self) -> Net: return self.network"),
        *losses.methods(),
        *writer.lines("def create_optimizers(self) -> dict[str, Optimizer]: return {}", made),
        *_before_update(writer, optimizers, averaging(writer, training, translation, "before")),
        *after_step(writer, training, translation),
    ]
    return module_source(writer, body, _sparse_embeddings(writer, training, network), pruning)


def module_source(
    writer: Writer, body: list[ast.stmt], tables: Sequence[ast.expr], pruning: Pruning | None
) -> str:
    """Finish a file with the class that has `body`, and `load`. `tables` have sparse gradients."""
    file = writer.file
    if tables:
        start = [
            docstring("XLA has no sparse tensors.", 2),
            *writer.lines("super().on_fit_start()"),
        ]
        for table in tables:
            start += writer.lines('{}.sparse = self.device.type != "xla"', table)
        body.append(writer.block("def on_fit_start(self) -> None", start))
    if pruning is not None:
        body += writer.lines(_CALLBACKS)
    body += writer.lines(_SELECT) if writer.selects else []
    about = docstring("The module with the run's weights, optimizer state and step.", 1)
    file.add(writer.block("class Training(StepModule)", body))
    file.add(writer.block("def load() -> Training", [about, *writer.lines(_LOAD, CHECKPOINT)]))
    file.imports.add("from model import Net")
    return file.text()


def _setup(
    writer: Writer, training: Training, network: torch.nn.Module, pruning: Pruning | None
) -> Iterator[ast.stmt]:
    parameters = dict(network.named_parameters())
    if stuck := [u for u in training.updates if not parameters.keys() >= set(writer.names([u]))]:
        raise TrainingError(stuck[0].node, "trains a variable that the network holds as a buffer")
    is_averaged = bool(training.averages_beside(writer.homes))
    yield from network_setup(
        writer, network, writer.names(training.updates), is_averaged=is_averaged
    )
    for table in _sparse_embeddings(writer, training, network):
        yield from writer.lines("{}.sparse = True", table)
    if counted := list(filter(optimizer_source.counts_lookups, training.updates)):
        layers = [_embedding(writer, network, update) for update in counted]
        yield from writer.lines("self.lookups = {}", call("optim.LookupGradients", *layers))
    yield from recipe_setup(writer, pruning)


def network_setup(
    writer: Writer, network: torch.nn.Module, trained: Sequence[str], *, is_averaged: bool
) -> list[ast.stmt]:
    """The start of `__init__`: the network, with all but the `trained` parameters frozen."""
    body = writer.lines("super().__init__()\nself.network = Net()")
    if is_averaged:
        body += writer.lines("self.averaged = Net().requires_grad_(False)")
    kept = set(trained)
    if frozen := [n for n, w in network.named_parameters() if w.requires_grad and n not in kept]:
        body += writer.for_each(frozen, writer.lines("weight.requires_grad_(False)"))
    return body


def recipe_setup(writer: Writer, pruning: Pruning | None) -> list[ast.stmt]:
    """The statement of `__init__` that makes the callback which prunes."""
    if pruning is None:
        return []
    arguments, options = [], dict[str, Any]()
    if pruning.has_recipe:
        arguments.append(code("Path(__file__).with_name({})", RECIPE))
        options = {"steps_per_epoch": pruning.steps_per_epoch, "keep_learning_rate": True}
    return writer.lines("self.recipe = {}", call("RecipeCallback", *arguments, **options))


def _sparse_embeddings(
    writer: Writer, training: Training, network: torch.nn.Module
) -> list[ast.expr]:
    tables = (u for u in training.updates if u.rows_only and _is_embedding(writer, network, u))
    return [_embedding(writer, network, update) for update in tables]


def _embedding(writer: Writer, network: torch.nn.Module, update: Update) -> ast.expr:
    if not _is_embedding(writer, network, update):
        raise TrainingError(
            update.node, "clips the lookups of a table that is not an embedding layer"
        )
    return member(writer.homes[update.variable][0].rpartition(".")[0])


def _is_embedding(writer: Writer, network: torch.nn.Module, update: Update) -> bool:
    path = writer.homes[update.variable][0].rpartition(".")[0]
    return isinstance(network.get_submodule(path), torch.nn.Embedding)


def _before_update(
    writer: Writer,
    optimizers: Sequence[Optimizer],
    averaging: list[ast.stmt],
) -> Iterator[ast.stmt]:
    body = []
    for optimizer in optimizers:
        own = averaging if optimizer is optimizers[0] else []
        own += optimizer_source.before_update(writer, optimizer)
        if own and len(optimizers) > 1:
            own = [writer.block("if optimizer is self.named_optimizers[{}]", own, optimizer.name)]
        body += own
    return before_step_method(writer, body)


def before_step_method(writer: Writer, body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The hook between the backward pass and an update, if there is anything for it to do."""
    if body:
        header = "def on_before_optimizer_step(self, optimizer: Optimizer) -> None"
        first = writer.lines("super().on_before_optimizer_step(optimizer)")
        yield writer.block(f"@torch.no_grad()\n{header}", first + body)
