"""`RecipeCallback`: runs a recipe under any Lightning Trainer."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from torch.optim import Optimizer

from torchport.data.sharding import InputFn
from torchport.quantization import restore_quantizers
from torchport.recipes import module_adapter, run_warnings
from torchport.recipes.distilling import Distiller
from torchport.recipes.late_pruning import LatePruners
from torchport.recipes.module_adapter import RecipeClock
from torchport.recipes.optimizer_control import OptimizerSettings
from torchport.recipes.pruning import Pruners
from torchport.recipes.quantizing import Quantizers
from torchport.recipes.schedule import Schedule
from torchport.recipes.teacher import DISABLE, Call, Teacher, TeacherSource, check_teacher
from torchport.recipes.timeline import describe_form
from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import ComputeLosses
from torchport.runtime.callbacks.masks import MaskKeeper
from torchport.runtime.distributed.collectives import all_sum
from torchport.runtime.logic import StepLogic, network_of
from torchport.sparsity.names import NameMap, ParameterNames
from torchport.sparsity.state import MaskState
from torchport_compat import checks
from torchport_compat.errors import ConfigError
from torchport_compat.recipes import Recipe, RecipeSource, load_recipe
from torchport_compat.recipes.modifiers import Distillation, Side, Trainable
from torchport_compat.recipes.quantization import Form

if TYPE_CHECKING:
    from torchport.migrate import LoadReport

logger = logging.getLogger("torchport")


@dataclass
class _Fit:
    """What lasts for one `fit` only."""

    state: MaskState
    clock: RecipeClock
    pruners: Pruners
    late_pruners: LatePruners
    quantizers: Quantizers
    distiller: Distiller | None
    settings: OptimizerSettings
    last_step: int | None
    batch: ExitStack = field(default_factory=ExitStack)

    @property
    def step(self) -> int:
        """Where the run stands in the recipe's schedule."""
        return self.clock.at(self.state.step)


class RecipeCallback(MaskKeeper):
    """Applies a recipe's learning rates, freezing, pruning and quantization to a training run.

    Training stops where the recipe ends. Parameters keep their names and are masked in place, so
    predictions, checkpoints and exports are always sparse. Masks are saved with the checkpoint.

    Args:
        recipe: A SparseML or native recipe, as a path, text or Recipe. With None, the run's
            existing masks are kept and nothing else happens.
        teacher: For a recipe that distills: a module, or a checkpoint of the student's own kind.
            "disable" trains without one. It is neither trained nor saved.
        gradient_data: The batches on which OBS and M-FAC take gradients, if not the training data.
        steps_per_epoch: By default, the steps in one epoch of the training data.
        start_from: The report of `load_tf_checkpoint`, to continue with that run's step, masks and
            variable names. torchport's own modules know these already.
        keep_learning_rate: Ignore the recipe's rates, as SparseML's Estimator did.
        sparse_transfer_learn: Keep the weights that are zero at the start at zero for good.
        name_map: The parameter for each TensorFlow variable, where no checkpoint says so.
        variables, side, skip_unsupported, quantization_form: As for `load_recipe`.

    Example:
        >>> from torchport.demo import DigitsNet, copy_run
        >>> run, net, x = copy_run("tf_run"), DigitsNet(), torch.ones(2, 1, 8, 8)
        >>> report = torchport.load_tf_checkpoint(net, run, example_inputs=(x,))
        >>> trainer = Trainer(callbacks=[RecipeCallback(run / "recipe.yaml", start_from=report)])
    """

    def __init__(
        self,
        recipe: RecipeSource | None = None,
        *,
        teacher: TeacherSource | None = None,
        gradient_data: InputFn | None = None,
        steps_per_epoch: int | None = None,
        start_from: "LoadReport | None" = None,
        keep_learning_rate: bool = False,
        sparse_transfer_learn: bool = False,
        name_map: NameMap | None = None,
        variables: Mapping[str, Any] | None = None,
        side: Side | None = None,
        skip_unsupported: bool = False,
        quantization_form: Form | None = None,
    ) -> None:
        self.recipe = Recipe()
        if recipe is not None:
            self.recipe = load_recipe(
                recipe,
                variables=variables,
                side=side,
                skip_unsupported=skip_unsupported,
                quantization_form=quantization_form,
            )
        check_teacher(teacher, self.recipe)
        self.teacher, self.gradient_data = teacher, gradient_data
        self.steps_per_epoch = steps_per_epoch
        if steps_per_epoch is not None:
            self.steps_per_epoch = checks.count("steps_per_epoch", steps_per_epoch)
        if start_from is not None and not hasattr(start_from, "carried"):
            raise ConfigError("start_from takes the report that load_tf_checkpoint returns.")
        self.keep_learning_rate = keep_learning_rate
        self.sparse_transfer_learn = sparse_transfer_learn
        super().__init__(None if start_from is None else start_from.carried(), name_map)
        self._thawed: list[str] = []
        self._fit: _Fit | None = None
        self._loading = ExitStack()

    def summaries(self, step: int) -> dict[str, Tensor | float]:
        """`sparsity/<parameter>`, `sparsity/total`, and `learning_rate` if the recipe sets it."""
        scalars = super().summaries(step)
        if self._fit and (rate := self._fit.settings.learning_rate) is not None:
            scalars["learning_rate"] = rate
        if self._fit and self._fit.distiller:
            scalars |= {f"distillation/{n}": x for n, x in self._fit.distiller.terms.items()}
        return scalars

    def distill(self, loss: Tensor, outputs: Any, /, *inputs: Any, **named_inputs: Any) -> Tensor:
        """Blend the teacher's loss into `loss` by hand, from within `training_step`.

        That is needed under manual optimization, and where a step calls several networks.

        Args:
            loss: The student's own loss.
            outputs: The student's outputs.
            *inputs: The arguments with which to call the teacher; `named_inputs` too.

        Returns:
            The loss to train on. It is `loss` itself in a step that has no teacher.

        Example:
            >>> RecipeCallback().distill(torch.tensor(1.0), torch.ones(2, 3), torch.ones(2, 8))
            tensor(1.)
        """
        if self._fit is None or self._fit.distiller is None:
            return loss
        return self._fit.distiller.hand_over(loss, Call("", inputs, named_inputs, outputs))

    def wrap_losses(self, compute: ComputeLosses) -> ComputeLosses:
        def with_teacher(batch: Any) -> Mapping[str, Tensor]:
            assert self._fit is not None
            assert self._fit.distiller is not None
            return self._fit.distiller.step_module_losses(compute, batch, self._fit.step)

        return with_teacher if self._distills else compute

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            module_adapter.check_quantization(trainer, self.recipe)
            for modifier in self.recipe.of_type(Distillation) if self.teacher is None else ():
                modifier.refuse(
                    "the recipe distills, but there is no teacher",
                    f"Give teacher= a module or a checkpoint, or {DISABLE!r} to train without.",
                )
        # Lightning loads a checkpoint's weights before it shows the checkpoint to callbacks.
        if not isinstance(pl_module, StepLogic):
            self._loading.enter_context(pl_module.register_load_state_dict_pre_hook(_restore))
        # DDP and configure_optimizers go by requires_grad as it is now.
        if stage == "fit" and any(m.trainable for m in self.recipe.of_type(Trainable)):
            with suppress(ConfigError):  # the names may be still to come; the start reports it
                names = self._read_names(pl_module)
                self._thaw(names.resolve(self.recipe), names)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._loading.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._loading.close()
        self._undo.close()

    def on_step_start(self, trainer: Trainer, module: LightningModule, step: int) -> None:
        self._start_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:  # it may come between the batches of one step
            self._fit.quantizers.stop_observing()

    # Monitors read the rate in these two hooks, after the module or a scheduler has set it.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_rates()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._start_batch()
        super().on_train_batch_start(trainer, pl_module)
        if self._fit and self._fit.distiller and not isinstance(pl_module, StepLogic):
            around = partial(self._fit.distiller.training_step_result, step=self._fit.step)
            module_adapter.wrap_training_step(pl_module, around, self._fit.batch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._fit is not None:
            self._fit.batch.close()
        super().on_train_batch_end(trainer, pl_module)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        assert self._fit is not None
        self._fit.settings.prepare_update(optimizer, self._fit.step)
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        self._fit.quantizers.stop_observing()  # a pruner may run batches of its own
        self._fit.late_pruners.update(self._fit.step)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._fit is not None:
            for pruner in self._fit.late_pruners.unfinished(self._fit.step):
                rank_zero_only(run_warnings.warn_of_last_update)(pruner)
            for modifier, plan in self._fit.quantizers.plans:
                idle = self._fit.quantizers.idle_weights(plan)
                rank_zero_only(run_warnings.warn_of_idle_weights)(modifier, idle)
        super().on_train_end()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fit": None, "_loading": ExitStack()}

    @property
    def _distills(self) -> bool:
        return self.teacher != DISABLE and bool(self.recipe.of_type(Distillation))

    def _start(
        self,
        trainer: Trainer,
        module: LightningModule,
        state: MaskState,
        names: ParameterNames,
        is_imported: bool,
    ) -> None:
        given = self.steps_per_epoch or (None if self.recipe.modifiers else 1)
        clock = RecipeClock(given) if given else RecipeClock.measure(trainer, module)
        schedule = Schedule(names.resolve(self.recipe), clock.steps_per_epoch)
        self._undo.callback(vars(self).update, _fit=None, _thawed=[])
        self._thaw(schedule.recipe, names)
        settings = OptimizerSettings(
            schedule,
            module_adapter.rate_factors(trainer, module),
            names.parameters,
            self._thawed,
            sets_rate=not self.keep_learning_rate,
        )
        step, pruners = clock.at(state.step), self._start_pruning(trainer, schedule, names, state)
        pruners.catch_up(step, is_imported=is_imported)
        late = LatePruners(schedule, trainer, module, names, state, self.gradient_data)
        late.catch_up(step)
        quantizers = Quantizers(schedule, network_of(module), module)
        self._undo.callback(quantizers.stop_observing)
        distiller = None
        if self.teacher is not None and self._distills:
            teacher = Teacher(self.teacher, module)
            self._undo.callback(teacher.release)
            distiller = Distiller(schedule, module, teacher)
        self._fit = _Fit(
            state, clock, pruners, late, quantizers, distiller, settings, schedule.last_step
        )
        self._undo.push(self._fit.batch)
        is_over = schedule.last_step is not None and step >= schedule.last_step
        trainer.should_stop |= is_over
        if trainer.is_global_zero and (recipe := self.recipe).modifiers:
            logger.info(
                "%s: read for the %s side (%s)", recipe.source, recipe.side, recipe.side_reason
            )
            run_warnings.warn_of_computed_weights(recipe, names.computed_weights())
            for modifier, plan in quantizers.plans:
                logger.info("%s", describe_form(modifier))
                run_warnings.warn_of_float_weights(modifier, plan.left_float)
            is_left_behind = lightning_internals.is_spawned(trainer) and not isinstance(
                module, StepLogic
            )
            if quantizers.plans and is_left_behind:
                run_warnings.warn_of_spawned_quantization()
            if is_imported:
                run_warnings.warn_of_leaving_tensorflow(schedule, step, settings.learning_rate)
            if settings.learning_rate is not None and module_adapter.has_scheduler(trainer):
                run_warnings.warn_of_scheduler()
            if is_over:
                run_warnings.warn_of_end(schedule, step)

    def _advance(self, trainer: Trainer, before: int, step: int) -> None:
        assert self._fit is not None
        self._fit.quantizers.stop_observing()
        self._fit.quantizers.join_ranks(
            trainer.global_rank, trainer.world_size, partial(all_sum, trainer)
        )
        self._fit.late_pruners.update(self._fit.clock.at(before))  # in case the step was idle
        self._fit.late_pruners.finish_step()
        for passed in range(self._fit.clock.at(before) + 1, self._fit.step + 1):
            self._fit.pruners.update(passed)
        if self._fit.last_step is not None and self._fit.step >= self._fit.last_step:
            self._fit.late_pruners.update(self._fit.step, only_last=True)
            trainer.should_stop = True

    def _start_batch(self) -> None:
        assert self._fit is not None
        self._set_rates()
        self._fit.quantizers.start_batch(self._fit.step)

    def _set_rates(self) -> None:
        assert self._fit is not None
        self._fit.settings.set_rates(self._fit.step)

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
        self._bind(masks, names, masked, pruners.drifting)
        masks.hold_zeros([name for name in transferred if name not in masks.fixed], for_good=True)
        return pruners


def _restore(module: LightningModule, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    restore_quantizers(module, state_dict, prefix)


def _freeze(names: ParameterNames, name: str) -> None:
    getattr(names.layers[name], name.rpartition(".")[2]).requires_grad_(False)
