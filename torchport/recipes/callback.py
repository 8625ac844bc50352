"""`RecipeCallback`: runs a recipe under any Lightning Trainer."""

import logging
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from torchport.recipes import module_adapter, run_warnings
from torchport.recipes.optimizer_control import OptimizerSettings
from torchport.recipes.pruning import Pruners
from torchport.recipes.schedule import Schedule, check_steps_per_epoch
from torchport.runtime import StepCallback, StepModule, lightning_internals
from torchport.sparsity.names import NameMap, ParameterNames
from torchport.sparsity.state import MaskState
from torchport_compat.errors import ConfigError
from torchport_compat.recipes import Recipe, RecipeSource, load_recipe
from torchport_compat.recipes.modifiers import Side, Trainable

if TYPE_CHECKING:
    from torchport.migrate import LoadReport

logger = logging.getLogger("torchport")


@dataclass
class _Fit:
    """What lasts for one `fit` only: a move between devices may replace every parameter."""

    state: MaskState
    pruners: Pruners
    settings: OptimizerSettings
    last_step: int | None
    step_offset: int  # from a plain module's Trainer to our step
    is_prepared: bool = False  # for the update that is about to be made


class RecipeCallback(StepCallback):
    """Follows a recipe's learning rates, freezing and pruning, and stops where it ends.

    Parameters keep their names and are masked in place, so predictions, checkpoints and exports
    are always sparse. Masks are saved with the checkpoint.

    Args:
        recipe: A SparseML or native recipe, as a path, text or Recipe. None only holds masks.
        steps_per_epoch: By default, the steps in one pass over the training data.
        start_from: The report of `load_tf_checkpoint`, to carry on with that run's step, masks and
            variable names. torchport's own modules know these already.
        keep_learning_rate: Ignore the recipe's rates, as SparseML's Estimator did.
        sparse_transfer_learn: Keep the weights that are zero at the start at zero for good.
        name_map: The parameter for each TensorFlow variable, where no checkpoint says so.
        variables: As for `load_recipe`, like `side` and `skip_unsupported`.

    Example:
        >>> report = torchport.load_tf_checkpoint(module.net, "tf_run", example_inputs=(x,))
        >>> Trainer(callbacks=[RecipeCallback("recipe.yaml", start_from=report)]).fit(module, data)
    """

    def __init__(
        self,
        recipe: RecipeSource | None = None,
        *,
        steps_per_epoch: int | None = None,
        start_from: "LoadReport | None" = None,
        keep_learning_rate: bool = False,
        sparse_transfer_learn: bool = False,
        name_map: NameMap | None = None,
        variables: Mapping[str, Any] | None = None,
        side: Side | None = None,
        skip_unsupported: bool = False,
    ) -> None:
        self.recipe = Recipe()
        if recipe is not None:
            self.recipe = load_recipe(
                recipe, variables=variables, side=side, skip_unsupported=skip_unsupported
            )
        self.steps_per_epoch = steps_per_epoch
        if steps_per_epoch is not None:
            self.steps_per_epoch = check_steps_per_epoch(steps_per_epoch)
        if start_from is not None and not hasattr(start_from, "carried"):
            raise ConfigError("start_from takes the report that load_tf_checkpoint returns.")
        self.keep_learning_rate = keep_learning_rate
        self.sparse_transfer_learn = sparse_transfer_learn
        self._name_map = dict(name_map or {})
        self._start_from = None if start_from is None else start_from.carried()
        self._state: MaskState | None = None
        self._module: weakref.ref[LightningModule] | None = None  # the one that the state is of
        self._thawed: list[str] = []
        self._fit: _Fit | None = None
        self._undo = ExitStack()

    @property
    def state_key(self) -> str:
        return "RecipeCallback"  # also for subclasses, so that any of them finds the masks

    @property
    def masks(self) -> dict[str, Tensor]:
        """A copy of each parameter's mask, on the CPU: True where a weight is kept."""
        return self._state.masks.kept() if self._state else {}

    def summaries(self, step: int) -> dict[str, Tensor | float]:
        """`sparsity/<parameter>`, `sparsity/total`, and `learning_rate` if the recipe sets it."""
        sparsities = self._state.masks.sparsities() if self._state else {}
        scalars: dict[str, Tensor | float] = {f"sparsity/{n}": s for n, s in sparsities.items()}
        if self._fit and (rate := self._fit.settings.learning_rate) is not None:
            scalars["learning_rate"] = rate
        return scalars

    def state_dict(self) -> dict[str, Any]:
        return self._state.to_dict() if self._state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state, self._module = MaskState.from_dict(state_dict), None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._state = None  # the checkpoint's own, if it has one, is loaded after this
        if not isinstance(pl_module, StepModule):
            self._start_from = checkpoint.get("torchport", {}).get("tf_import") or self._start_from

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # DDP and configure_optimizers go by requires_grad as it is now.
        if stage == "fit" and any(m.trainable for m in self.recipe.of_type(Trainable)):
            with suppress(ConfigError):  # the names may be still to come; the start reports it
                names = self._read_names(pl_module)
                self._thaw(names.resolve(self.recipe), names)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step, names = self._find_step(trainer, pl_module), self._read_names(pl_module)
        state, carried, is_imported = self._state, self._carried(pl_module), False
        if state is None and carried is not None:
            state = MaskState.from_tensorflow(carried, names, step)
            is_imported = 0 < step == carried["global_step"]
        state = state or MaskState()
        state.step = step
        steps_per_epoch = self.steps_per_epoch or (
            module_adapter.find_steps_per_epoch(trainer, pl_module) if self.recipe.modifiers else 1
        )
        schedule = Schedule(names.resolve(self.recipe), steps_per_epoch)
        self._thaw(schedule.recipe, names)
        settings = OptimizerSettings(
            schedule,
            module_adapter.rate_factors(trainer, pl_module),
            names.parameters,
            self._thawed,
            sets_rate=not self.keep_learning_rate,
        )
        pruners = self._start_pruning(trainer, schedule, names, state)
        pruners.catch_up(step, is_imported=is_imported)
        offset = step - module_adapter.trainer_steps(trainer, pl_module)
        self._fit = _Fit(state, pruners, settings, schedule.last_step, offset)
        self._state, self._module = state, weakref.ref(pl_module)
        self._hook_optimizers(trainer, pl_module, self._fit)
        is_over = schedule.last_step is not None and step >= schedule.last_step
        trainer.should_stop |= is_over
        if trainer.is_global_zero and state.masks.pruned:
            run_warnings.warn_of_averaging(lightning_internals.callbacks(trainer))
        if trainer.is_global_zero and (recipe := self.recipe).modifiers:
            logger.info(
                "%s: read for the %s side (%s)", recipe.source, recipe.side, recipe.side_reason
            )
            run_warnings.warn_of_computed_weights(recipe, names.computed_weights())
            if is_imported:
                run_warnings.warn_of_leaving_tensorflow(schedule, step, settings.learning_rate)
            if settings.learning_rate is not None and trainer.lr_scheduler_configs:
                run_warnings.warn_of_scheduler()
            if is_over:
                run_warnings.warn_of_end(schedule, step)

    def on_step_start(self, trainer: Trainer, module: LightningModule, step: int) -> None:
        assert self._fit is not None
        self._fit.settings.set_rates(step)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        assert self._fit is not None
        self._fit.settings.prepare_update(optimizer, self._fit.state.step)
        self._fit.state.masks.before_update()
        self._fit.is_prepared = True

    def on_step_end(self, trainer: Trainer, module: LightningModule, step: int) -> None:
        assert self._fit is not None
        self._fit.state.step = step
        self._fit.state.masks.finish_update()
        self._fit.pruners.update(step)
        if self._fit.last_step is not None and step >= self._fit.last_step:
            trainer.should_stop = True
        if (
            trainer.loggers
            and module_adapter.logs_to_lightning(module)
            and module_adapter.is_log_step(trainer, step)
        ):
            scalars = {name: float(value) for name, value in self.summaries(step).items()}
            for destination in trainer.loggers if scalars else ():
                destination.log_metrics(scalars, step)

    # A StepModule calls the step hooks itself. For any other module the batch hooks do.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._fit and not isinstance(pl_module, StepModule):
            self.on_step_start(trainer, pl_module, self._fit.state.step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._fit and not isinstance(pl_module, StepModule):
            step = module_adapter.trainer_steps(trainer, pl_module) + self._fit.step_offset
            if step != self._fit.state.step:
                self.on_step_end(trainer, pl_module, step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # For callbacks that monitor a value. XLA would compile this into the next step, anew.
        if (
            self._fit
            and module_adapter.logs_to_lightning(pl_module)
            and pl_module.device.type != "xla"
        ):
            scalars = self.summaries(self._fit.state.step)
            scalars.pop("learning_rate", None)  # which the module may log itself
            pl_module.log_dict(scalars, logger=False, sync_dist=True, reduce_fx="max")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._undo.close()
        self._fit, self._thawed = None, []

    on_exception = on_train_end

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": None, "_fit": None, "_undo": ExitStack()}

    def _find_step(self, trainer: Trainer, module: LightningModule) -> int:
        """The step at which training starts. Forgets a state that is of another run."""
        if self._module is not None and self._module() is not module:
            self._state = None
        tf_step: int = (self._carried(module) or {}).get("global_step") or 0
        if not isinstance(module, StepModule):
            return (
                self._state.step
                if self._state
                else module_adapter.trainer_steps(trainer, module) or tf_step
            )
        if module.tf_import is None and module.global_step == 0:
            module.global_step = tf_step
        if self._state is None or self._state.step != module.global_step:
            stored = module.run_progress.callback_states.get(self.state_key)
            self._state = MaskState.from_dict(stored) if stored else None
        return module.global_step

    def _carried(self, module: LightningModule) -> Mapping[str, Any] | None:
        return (module.tf_import if isinstance(module, StepModule) else None) or self._start_from

    def _read_names(self, module: LightningModule) -> ParameterNames:
        known = self._state.tf_names if self._state else (self._carried(module) or {}).get("names")
        return ParameterNames(
            module_adapter.network_of(module), [known or {}, self._name_map], module
        )

    def _thaw(self, recipe: Recipe, names: ParameterNames) -> None:
        for switch in recipe.of_type(Trainable):
            for name in (pattern.text for pattern in switch.params if switch.trainable):
                parameter = names.parameters[name]
                if not parameter.requires_grad and parameter.is_floating_point():
                    parameter.requires_grad_(True)
                    self._thawed.append(name)
                    self._undo.callback(_freeze, names, name)

    def _start_pruning(
        self, trainer: Trainer, schedule: Schedule, names: ParameterNames, state: MaskState
    ) -> Pruners:
        masks = state.masks
        transferred = names.prunable() if self.sparse_transfer_learn else []
        masked = [p.text for pruner in schedule.recipe.pruners for p in pruner.params] + transferred
        module_adapter.check_parameters(trainer, {name: names.parameters[name] for name in masked})
        pruners = Pruners(schedule, masks, names, state.transforms)
        if stale := masks.drop_stale(names.parameters):
            run_warnings.warn_of_stale_masks(stale)
        masks.bind(names.parameters, masked, pruners.drifting)
        self._undo.callback(masks.release)
        masks.hold_zeros([name for name in transferred if name not in masks.fixed], for_good=True)
        return pruners

    def _hook_optimizers(self, trainer: Trainer, module: LightningModule, fit: _Fit) -> None:
        def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # Lightning's own steps call the hook already, or will from the closure that they pass.
            if not (fit.is_prepared or kwargs.get("closure") or any(args[1:])):
                self.on_before_optimizer_step(trainer, module, optimizer)

        def after(*_: Any) -> None:
            fit.is_prepared = False
            fit.state.masks.apply()

        is_unseen = module_adapter.steps_by_itself(module)
        for optimizer in trainer.optimizers:
            if is_unseen:
                self._undo.enter_context(optimizer.register_step_pre_hook(before))
            if is_unseen or fit.state.masks.pruned:
                self._undo.enter_context(optimizer.register_step_post_hook(after))


def _freeze(names: ParameterNames, name: str) -> None:
    getattr(names.layers[name], name.rpartition(".")[2]).requires_grad_(False)
