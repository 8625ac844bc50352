"""`MaskKeeper`: keeps a pruned run pruned, on any LightningModule."""

import warnings
import weakref
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback, find_callback, sort_callbacks
from torchport.runtime.logic import StepLogic, network_of
from torchport.sparsity.masks import Masks
from torchport.sparsity.names import NameMap, ParameterNames
from torchport.sparsity.state import STATE_KEY, MaskState
from torchport_compat.errors import TorchportWarning


class MaskKeeper(StepCallback):
    """Holds the masks of a checkpoint or of a TensorFlow run. A subclass may change them.

    A StepModule calls the step hooks itself. For any other module the batch hooks do.

    Args:
        carried: `LoadReport.carried()`, for a module that does not know it itself.
        name_map: The parameter for each TensorFlow variable, where no checkpoint says so.
    """

    _order = -1  # the weights change as a step ends, and the other callbacks must see the result

    def __init__(
        self, carried: Mapping[str, Any] | None = None, name_map: NameMap | None = None
    ) -> None:
        self._start_from, self._name_map = carried, dict(name_map or {})
        self._state: MaskState | None = None
        self._module: weakref.ref[LightningModule] | None = None  # the one that the state is of
        self._step_offset = 0  # from a plain module's Trainer to our step
        self._averaged_changes: int | None = None
        self._is_prepared = False
        self._undo = ExitStack()

    @property
    def state_key(self) -> str:
        return STATE_KEY  # also for subclasses, so that any of them finds the masks

    @property
    def masks(self) -> dict[str, Tensor]:
        """A copy of each parameter's mask, on the CPU: True where a weight is kept."""
        return self._state.masks.kept() if self._state else {}

    def summaries(self, step: int) -> dict[str, Tensor | float]:
        """`sparsity/<parameter>` and `sparsity/total`."""
        sparsities = self._state.masks.sparsities() if self._state else {}
        return {f"sparsity/{name}": sparsity for name, sparsity in sparsities.items()}

    def state_dict(self) -> dict[str, Any]:
        return self._state.to_dict() if self._state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state, self._module = MaskState.from_dict(state_dict), None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._state = None  # the checkpoint's own, if it has one, is loaded after this
        if not isinstance(pl_module, StepLogic):
            self._start_from = checkpoint.get("torchport", {}).get("tf_import") or self._start_from

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        sort_callbacks(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step, names = self._find_step(trainer, pl_module), self._read_names(pl_module)
        state, carried, is_imported = self._state, self._carried(pl_module), False
        if state is None and carried is not None:
            state = MaskState.from_tensorflow(carried, names, step)
            is_imported = 0 < step == carried["global_step"]
        state = state or MaskState()
        state.step = step
        self._start(trainer, pl_module, state, names, is_imported)
        self._state, self._module = state, weakref.ref(pl_module)
        self._step_offset = step - _trainer_steps(trainer, pl_module)
        self._averaged_changes = None
        self._hook_optimizers(trainer, pl_module, state.masks)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._state is not None and not isinstance(pl_module, StepLogic):
            self.on_step_start(trainer, pl_module, self._state.step)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        assert self._state is not None
        self._state.masks.before_update()
        self._is_prepared = True

    def on_step_end(self, trainer: Trainer, module: LightningModule, step: int) -> None:
        assert self._state is not None
        before, self._state.step = self._state.step, step
        self._state.masks.finish_update()
        self._advance(trainer, before, step)
        self._mask_averages(trainer, module, self._state.masks)
        if trainer.loggers and _logs_to_lightning(module) and _is_log_step(trainer, step):
            scalars = {name: float(value) for name, value in self.summaries(step).items()}
            for destination in trainer.loggers if scalars else ():
                destination.log_metrics(scalars, step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._state is not None and not isinstance(pl_module, StepLogic):
            step = _trainer_steps(trainer, pl_module) + self._step_offset
            if step != self._state.step:
                self.on_step_end(trainer, pl_module, step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # For callbacks that monitor a value. XLA would compile this into the next step, anew.
        if self._state and _logs_to_lightning(pl_module) and pl_module.device.type != "xla":
            scalars = MaskKeeper.summaries(self, self._state.step)
            pl_module.log_dict(scalars, logger=False, sync_dist=True, reduce_fx="max")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._undo.close()

    on_exception = on_train_end

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": None, "_undo": ExitStack()}

    def _start(
        self,
        trainer: Trainer,
        module: LightningModule,
        state: MaskState,
        names: ParameterNames,
        is_imported: bool,
    ) -> None:
        """Bind the masks for one `fit`: a move between devices may replace every parameter."""
        self._bind(state.masks, names)

    def _advance(self, trainer: Trainer, before: int, step: int) -> None:
        """Change the masks, now that `step` steps are complete where `before` were."""

    def _bind(
        self,
        masks: Masks,
        names: ParameterNames,
        masked: Collection[str] = (),
        drifting: Collection[str] = (),
    ) -> None:
        if stale := masks.drop_stale(names.parameters):
            warnings.warn(
                f"The pruned weights of {', '.join(stale)} are no longer zero, so their masks are "
                "dropped. Were they trained or replaced without a RecipeCallback?",
                TorchportWarning,
                stacklevel=2,
            )
        masks.bind(names.parameters, masked, drifting)
        self._undo.callback(masks.release)

    def _find_step(self, trainer: Trainer, module: LightningModule) -> int:
        """The step at which training starts. Forgets a state that is of another run."""
        if self._module is not None and self._module() is not module:
            self._state = None
        tf_step: int = (self._carried(module) or {}).get("global_step") or 0
        if not isinstance(module, StepLogic):
            return self._state.step if self._state else _trainer_steps(trainer, module) or tf_step
        if module.tf_import is None and module.global_step == 0:
            module.global_step = tf_step
            lightning_internals.set_step(trainer, tf_step)
        if self._state is None or self._state.step != module.global_step:
            stored = module.run_progress.callback_states.get(self.state_key)
            self._state = MaskState.from_dict(stored) if stored else None
        return module.global_step

    def _carried(self, module: LightningModule) -> Mapping[str, Any] | None:
        return (module.tf_import if isinstance(module, StepLogic) else None) or self._start_from

    def _read_names(self, module: LightningModule) -> ParameterNames:
        known = self._state.tf_names if self._state else (self._carried(module) or {}).get("names")
        return ParameterNames(network_of(module), [known or {}, self._name_map], module)

    def _mask_averages(self, trainer: Trainer, module: LightningModule, masks: Masks) -> None:
        """Prune what weight averaging has gathered too, since that ends up as the weights."""
        if masks.changes != self._averaged_changes:
            self._averaged_changes = masks.changes
            for average in lightning_internals.averaged_modules(trainer):
                masks.apply_to(dict(zip(module.parameters(), average.parameters(), strict=True)))

    def _hook_optimizers(self, trainer: Trainer, module: LightningModule, masks: Masks) -> None:
        def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # Lightning's own steps call the hook already, or will from the closure that they pass.
            if not (self._is_prepared or kwargs.get("closure") or any(args[1:])):
                self.on_before_optimizer_step(trainer, module, optimizer)

        def after(*_: Any) -> None:
            self._is_prepared = False
            masks.apply()

        # Such a module may step an optimizer without Lightning's knowing.
        is_unseen = not (module.automatic_optimization or isinstance(module, StepLogic))
        for optimizer in trainer.optimizers:
            if is_unseen:
                self._undo.enter_context(optimizer.register_step_pre_hook(before))
            if is_unseen or masks.pruned:
                self._undo.enter_context(optimizer.register_step_post_hook(after))


def keep_masks(trainer: Trainer, module: StepLogic) -> None:
    """Add a MaskKeeper if a pruned run goes on without its recipe."""
    progress = module.run_progress
    state = progress.callback_states.get(STATE_KEY)
    is_pruned = state or (progress.tf_import or {}).get("masks")
    if is_pruned and find_callback(trainer, MaskKeeper) is None:
        keeper = MaskKeeper()
        if state:
            keeper.load_state_dict(state)
        sort_callbacks(trainer, [*lightning_internals.callbacks(trainer), keeper])


def _trainer_steps(trainer: Trainer, module: LightningModule) -> int:
    """Update turns so far. Lightning's own count goes up once for each optimizer."""
    if module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.total_batch_idx + 1


def _logs_to_lightning(module: LightningModule) -> bool:
    return not isinstance(module, StepLogic) or module.fit_state.logs_to_lightning


def _is_log_step(trainer: Trainer, step: int) -> bool:
    interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return trainer.should_stop or (interval > 0 and step % interval == 0)
