"""Gradients of a module's own loss at its present weights, taken without disturbing its run."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from torchport.data.batches import count_examples, take_examples
from torchport.data.sharding import InputFn, call_input_fn, open_epoch, preserved_generators
from torchport.recipes.module_adapter import replacing_attributes
from torchport.runtime import lightning_internals
from torchport.runtime.distributed.collectives import all_sum, any_rank
from torchport.runtime.logic import StepLogic
from torchport.runtime.resumable_loader import ResumableLoader
from torchport_compat.recipes.modifiers import SecondOrderPruning
from torchport_compat.torch_utils.rng import PrivateRng, derive_seed, seed_all
from torchport_compat.torch_utils.state import evaluation_mode, preserve_state
from torchport_compat.torch_utils.trees import concatenate


class GradientSampler:
    """Goes through the first batches of the data in evaluation mode. Every rank must take part.

    Args:
        data: Batches to use in place of the training data.

    Attributes:
        has_own_data: Whether there are such batches.
    """

    def __init__(self, trainer: Trainer, module: LightningModule, data: InputFn | None) -> None:
        self._trainer, self._module = trainer, module
        self.has_own_data = data is not None
        loader = trainer.train_dataloader
        if data is None and isinstance(loader, ResumableLoader) and loader.input is not None:
            data = loader.input.input_fn
        self._data = data

    def check(self, pruner: SecondOrderPruning) -> None:
        """Raise if gradients cannot be sampled for `pruner`."""
        if not (isinstance(self._module, StepLogic) or self._module.automatic_optimization):
            pruner.refuse(
                "this pruner takes gradients of the loss, and training_step makes its own update",
                "Use automatic optimization, or one of torchport's modules.",
            )
        sources = lightning_internals.train_loaders(self._trainer)
        if self._data is not None:
            with PrivateRng(0):
                first, second = call_input_fn(self._data), call_input_fn(self._data)
            sources = [first] if first is second else []
        if any(isinstance(source, Iterator) for source in sources):
            pruner.refuse(
                "this pruner reads the data again, but that is an iterator, which is read only "
                "once",
                "Give gradient_data= a DataLoader or a list of batches.",
            )

    def gradients(
        self, pruner: SecondOrderPruning, parameters: Sequence[Tensor], count: int, step: int
    ) -> Iterator[list[Tensor]]:
        """Up to `count` gradients of `parameters`, each the mean over the ranks' batches."""
        trainer = self._trainer
        with self._undisturbed(step), self._batches(step) as batches:
            resized = batches if pruner.batch_size is None else _resized(batches, pruner.batch_size)
            for index in range(count):
                taken = list(islice(resized, 1))
                if any_rank(trainer, not taken)[0]:
                    return
                found = self._differentiate(taken[0], index, parameters)
                yield [all_sum(trainer, gradient) / trainer.world_size for gradient in found]

    def _differentiate(self, batch: Any, index: int, parameters: Sequence[Tensor]) -> list[Tensor]:
        module = self._module
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = lightning_internals.transfer_example(module, batch)
        with torch.enable_grad():
            if isinstance(module, StepLogic):
                losses = list(dict.fromkeys(module.compute_losses(batch).values()))
            else:
                result = lightning_internals.run_training_step(module, batch, index)
                losses = [result["loss"] if isinstance(result, Mapping) else result]
            losses = [loss for loss in losses if loss is not None and loss.requires_grad]
            trained = [parameter for parameter in parameters if losses and parameter.requires_grad]
            found = torch.autograd.grad(losses, trained, allow_unused=True) if trained else ()
        given = {p: g for p, g in zip(trained, found, strict=True) if g is not None}
        return [
            given[p].to_dense().contiguous() if p in given else p.new_zeros(p.shape)
            for p in parameters
        ]

    @contextmanager
    def _undisturbed(self, step: int) -> Iterator[None]:
        module = self._module
        with ExitStack() as undo:
            undo.enter_context(preserve_state(module, weights=False))
            seed_all(derive_seed(step, self._trainer.global_rank), module.device)
            undo.enter_context(evaluation_mode(module))
            undo.enter_context(replacing_attributes(module, log=_ignore, log_dict=_ignore))
            for layer in module.modules():
                if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
                    layer.training, layer.dropout = True, 0.0
            if isinstance(module, StepLogic):
                module.fit_state.is_filler = True  # which keeps these batches out of its metrics
                undo.callback(setattr, module.fit_state, "is_filler", False)
            yield

    @contextmanager
    def _batches(self, step: int) -> Iterator[Iterator[Any]]:
        trainer = self._trainer
        if self._data is None:
            loaders = lightning_internals.train_loaders(trainer)
            with preserved_generators(*loaders):
                yield lightning_internals.combined_batches(trainer, list(map(_apart, loaders)))
            return
        with PrivateRng(0):
            source = _apart(call_input_fn(self._data))
        with preserved_generators(source):
            epoch = open_epoch(source, _epoch_of(self._module), PrivateRng(derive_seed(step)))
            shards = epoch.shards(0, trainer.global_rank, trainer.world_size)
            yield (shard.batch for shard in shards)


def _epoch_of(module: LightningModule) -> int:
    return module.run_progress.epoch if isinstance(module, StepLogic) else module.current_epoch


def _apart(source: Any) -> Any:
    """A loader with persistent workers has one iterator, and the run is in the middle of that."""
    if not (isinstance(source, DataLoader) and source.persistent_workers):
        return source
    copied = copy.copy(source)
    vars(copied)["persistent_workers"] = False
    return copied


def _resized(batches: Iterable[Any], size: int) -> Iterator[Any]:
    """Cut or join batches. What is left over from a cut is dropped, as its padding may differ."""
    remedy = "Make the pruner's batch_size no larger than the data's, or give gradient_data=."
    waiting: list[Any] = []
    for batch in batches:
        waiting.append(batch)
        if (examples := sum(map(count_examples, waiting))) >= size:
            joined = concatenate(waiting, remedy=remedy) if len(waiting) > 1 else batch
            waiting = []
            for start in range(0, examples - size + 1, size):
                yield take_examples(joined, slice(start, start + size))
    if waiting:
        yield concatenate(waiting, remedy=remedy) if len(waiting) > 1 else waiting[0]


def _ignore(*_: Any, **__: Any) -> None:
    pass
