"""Every reach into Lightning's private state, in one place. pyproject.toml bounds its version."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.precision.amp import _optimizer_handles_unscaling
from lightning.fabric.utilities.data import _set_sampler_epoch, get_all_subclasses
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _PredictionLoop
from lightning.pytorch.overrides import distributed
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DataLoader

from torchport.data.sharding import preserved_generators
from torchport.runtime.progress import RunProgress


def cli_hyperparameters() -> dict[str, Any] | None:
    """The configuration of the module that LightningCLI is making, if it is making one.

    Only `save_hyperparameters` reads this, and that also copies every argument.
    """
    given: dict[str, Any] | None = _given_hyperparameters.get()
    return given


def hyperparameters_name(module: LightningModule) -> str | None:
    """The argument that `hparams` stand for. Only a Trainer's own checkpoints are told of it."""
    return getattr(module, "_hparams_name", None)


def attached_trainer(module: LightningModule) -> Trainer | None:
    """The module's Trainer. The public property raises where there is none."""
    return module._trainer


def source_of(checkpoint: dict[str, Any], trainer: Trainer) -> str | Path | None:
    """The `ckpt_path` that the Trainer has just read `checkpoint` from, if it has."""
    is_own = trainer._checkpoint_connector._loaded_checkpoint is checkpoint
    return trainer.ckpt_path if is_own else None


def callbacks(trainer: Trainer) -> list[Callback]:
    """The Trainer's list, which it does not declare."""
    found: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return found


def set_callbacks(trainer: Trainer, ordered: list[Callback]) -> None:
    """Replace the list. A module's own callbacks would otherwise come after the user's."""
    trainer.callbacks = ordered  # type: ignore[attr-defined]


@contextmanager
def present_device(module: LightningModule) -> Iterator[None]:
    """Have `device` say where the weights are. In `setup` it says where they are about to go."""
    weight = next(chain(module.parameters(), module.buffers()), None)
    promised = {m: m._device for m in module.modules() if isinstance(m, LightningModule)}
    for part in promised:
        part._device = torch.device("cpu") if weight is None else weight.device
    try:
        yield
    finally:
        for part, device in promised.items():
            part._device = device


def is_spawned(trainer: Trainer) -> bool:
    """Whether the ranks are processes that end with the call, and send their weights back."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def step_counters(trainer: Trainer) -> list[Any]:
    """What `trainer.global_step` reads, under either kind of optimization.

    Left to Lightning, they start at 0 in each `fit`, and count every optimizer's step.
    """
    loop = trainer.fit_loop.epoch_loop
    automatic, manual = loop.automatic_optimization, loop.manual_optimization
    return [automatic.optim_progress.optimizer.step.total, manual.optim_step_progress.total]


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the present batch is followed by more before the optimizer steps."""
    return trainer.fit_loop._should_accumulate()


def mark_last_batch(trainer: Trainer) -> None:
    """End the epoch with the present batch. Lightning knows only a length, or reading ahead."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def unscales_itself(optimizer: Optimizer) -> bool:
    """Whether Lightning leaves this optimizer's gradients scaled until its step."""
    return _optimizer_handles_unscaling(optimizer)


def prepare_for_backward(ddp: DistributedDataParallel, loss: torch.Tensor) -> None:
    """Have DDP average the gradients of a loss that did not come from its `forward`."""
    distributed.prepare_for_backward(ddp, loss)


def replaces_batch_norms(trainer: Trainer) -> bool:
    """Whether the Trainer was given `sync_batchnorm=True`, or a plugin to that effect."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def averaged_modules(trainer: Trainer) -> list[nn.Module]:
    """The copies in which Lightning's callbacks average the weights. They offer no accessor."""
    kinds = (StochasticWeightAveraging, WeightAveraging)
    copies = (c._average_model for c in callbacks(trainer) if isinstance(c, kinds))
    return [copy for copy in copies if copy is not None]


def set_limits(trainer: Trainer, max_steps: int | None, max_epochs: int | None) -> None:
    """Set a run's end, which is known only once it has been restored inside `fit`."""
    trainer.fit_loop.epoch_loop.max_steps = -1 if max_steps is None else max_steps
    trainer.fit_loop.max_epochs = -1 if max_epochs is None else max_epochs


def set_step(trainer: Trainer, step: int) -> None:
    """Start counting at `step`, for which Lightning has no way but a checkpoint."""
    for counter in step_counters(trainer):
        counter.ready = counter.completed = step
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def set_epoch(trainer: Trainer, epoch: int) -> None:
    """Start counting epochs at `epoch`, as `set_step` does for steps."""
    trainer.fit_loop.epoch_progress.load_state_dict(_tracker(epoch, epoch))


def loop_states(progress: RunProgress, world: int, saved: dict[str, Any] | None) -> dict[str, Any]:
    """A checkpoint's "loops", standing just after the last complete step.

    Lightning's own depend on the hook that saved them, and some resume with an empty epoch or
    count an epoch that was cut short as complete.
    """
    loops = saved or _fresh_loop_states()
    batches = progress.batches // world
    epoch = _tracker(progress.epoch + (batches > 0), progress.epoch)
    totals = loops["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"]
    loops["fit_loop"] |= {
        "epoch_progress": epoch,
        "epoch_loop.state_dict": {"_batches_that_stepped": progress.step},
        "epoch_loop.batch_progress": {
            "total": _counts(max(totals, progress.step)),
            "current": _counts(batches),
            "is_last_batch": False,
        },
    }
    count_steps_in(loops, progress.step)
    return loops


def count_steps_in(loops: dict[str, Any], step: int) -> None:
    """Put `step` into a checkpoint's "loops", under both kinds of optimization."""
    states = loops["fit_loop"]
    for counts in (
        states["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"],
        states["epoch_loop.manual_optimization.optim_step_progress"],
    ):
        counts["total"] = {"ready": step, "completed": step}


def peek_batch(trainer: Trainer) -> Any:
    """The first batch that the Trainer will see, or None. The loader loses nothing by it."""
    assert trainer.state.fn is not None
    loop = getattr(trainer, f"{trainer.state.fn.value}_loop")
    loader = loop._data_source.dataloader()
    if isinstance(loader, Iterator) and loader is loop._data_source.instance:
        head = list(islice(loader, 1))
        loop._data_source.instance = chain(head, loader)
        return head[0] if head else None
    combined = loader if isinstance(loader, CombinedLoader) else CombinedLoader(loader)
    with preserved_generators(*combined.flattened):
        return next((batch for batch, *_ in combined), None)


def transfer_example(module: LightningModule, batch: Any) -> Any:
    """A batch to build on, after the transfer hooks. What they count in a DataModule is undone."""
    data = module.trainer.datamodule  # type: ignore[attr-defined]
    state = copy.deepcopy(data.state_dict()) if has_batch_hooks(data) else None
    batch = module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch))
    if state:
        data.load_state_dict(state)
    return batch


def has_batch_hooks(data: LightningDataModule | None) -> bool:
    hooks = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    return any(is_overridden(hook, data) for hook in hooks)


def train_loaders(trainer: Trainer) -> list[Any]:
    """The training loaders, flattened. Empty until Lightning has opened them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def combined_batches(trainer: Trainer, loaders: list[Any]) -> Iterator[Any]:
    """Batches of other `loaders`, put together as those of `train_loaders` are."""
    running = trainer.fit_loop._combined_loader
    assert running is not None
    combined = CombinedLoader(running.iterables, running._mode)
    combined.flattened = loaders
    return (batch for batch, *_ in iter(combined))


def run_training_step(module: LightningModule, batch: Any, index: int) -> Any:
    """Call the class's `training_step`, with the batch's index if it takes one."""
    step = type(module).training_step
    takes_index = is_param_in_hook_signature(step, "batch_idx", min_args=2)
    return step(module, batch, index) if takes_index else step(module, batch)


def seek_train_loader(trainer: Trainer, epoch: int, batches: int, *, reopen: bool) -> None:
    """Read past the batches that a resumed epoch has had, which Lightning would give again."""
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    for loader in train_loaders(trainer):
        _set_sampler_epoch(loader, epoch)
    if reopen:
        iter(fetcher)
    for _ in range(batches):
        next(fetcher, None)
    fetcher.fetched -= batches  # the loop adds them again as it starts


def _fresh_loop_states() -> dict[str, Any]:
    nobody: Any = None
    return {
        "fit_loop": _FitLoop(nobody).state_dict(),
        "validate_loop": _EvaluationLoop(
            nobody, TrainerFn.VALIDATING, RunningStage.VALIDATING
        ).state_dict(),
        "test_loop": _EvaluationLoop(nobody, TrainerFn.TESTING, RunningStage.TESTING).state_dict(),
        "predict_loop": _PredictionLoop(nobody).state_dict(),
    }


def _counts(done: int) -> dict[str, int]:
    return dict.fromkeys(["ready", "started", "processed", "completed"], done)


def _tracker(begun: int, done: int) -> dict[str, dict[str, int]]:
    counts = {**_counts(done), "ready": begun, "started": begun}
    return {"total": counts, "current": dict(counts)}


def settle_logged(trainer: Trainer, name: str) -> None:
    """Make further logging of `name` in `training_step` cheap.

    Each `log` walks all of its result's attributes to move them to the device that they are on
    already. That takes a third of a small model's step.
    """
    results: dict[str, Any] = trainer._results or {}
    if type(result := results.get(f"training_step.{name}")) is _ResultMetric:
        result.__class__ = _SettledResult


class _SettledResult(_ResultMetric):
    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self if args == (self.value.device,) else super().to(*args, **kwargs)


def drop_annealing_function(checkpoint: dict[str, Any]) -> None:
    """In torch 2.9 the state of SWA's scheduler holds a function, which no safe load accepts."""
    callbacks = [x for x in checkpoint.get("callbacks", {}).values() if isinstance(x, dict)]
    averaging = [state.get("scheduler_state") for state in callbacks]
    for state in (*checkpoint.get("lr_schedulers", ()), *averaging):
        if isinstance(state, dict):
            state.pop("anneal_func", None)


def unpatch_loaders() -> None:
    """Lightning patches these classes around a dataloader hook, and leaves them so if that raises.

    After two such errors, `predict` refuses any DataLoader with positional arguments.
    """
    for base in (DataLoader, BatchSampler):
        for kind in {base, *get_all_subclasses(base)}:
            for name in ("__init__", "__setattr__", "__delattr__"):
                if f"__old{name}" in vars(kind):
                    setattr(kind, name, getattr(kind, f"__old{name}"))
                    delattr(kind, f"__old{name}")


def skip_sigterm_exchange(trainer: Trainer) -> None:
    """Lightning tells all ranks of a SIGTERM before every batch, even once its handler is gone."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _do_nothing  # type: ignore[method-assign]


def _do_nothing() -> None:
    pass
