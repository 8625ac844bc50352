"""`StepModule`: the LightningModule under every front end."""

import os
from collections.abc import Sequence
from typing import Any, Self

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from torchport.optim import LookupGradients, clip_by_global_norm
from torchport.quantization import restore_quantizers
from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import find_callback
from torchport.runtime.callbacks.resume import Resume
from torchport.runtime.checkpointing.files import (
    FORMAT_VERSION,
    check_format,
    open_sound,
    refuse_damaged,
)
from torchport.runtime.checkpointing.spawn_state import take_over_run
from torchport.runtime.driver import StepDriver
from torchport.runtime.evaluation import LoaderEvaluations, numbers_in
from torchport.runtime.logic import StepLogic
from torchport.runtime.optimizer_state import follow_parameters, keep_edits
from torchport.runtime.progress import RunProgress
from torchport.runtime.steps.gradients import trainable
from torchport_compat.errors import ConfigError


class StepModule(StepLogic):
    """A module that says what one step computes, and leaves the rest to the runtime.

    A step is one update turn, however many optimizers and batches take part. Subclasses give
    `create_optimizers` and `compute_losses`. With one optimizer, the module uses Lightning's
    automatic optimization. With several, or with `automatic_optimization = False`, the runtime
    steps them, and supplies the Trainer's clipping and accumulation. Either way it stops on a NaN
    loss and resumes exactly. A subclass that overrides one of the hooks here must call `super()`.

    Attributes:
        loss_reduction: "mean" if a loss is the mean over its batch, and "sum" if it is the sum.
            It says how the batches of several ranks, or accumulated ones, are joined.
        engine_settings: The `model_dir` and RunConfig, while an Engine trains the module.
        steps_per_epoch: Steps in one epoch, once training starts; None if unknown.
        last_loss: The total loss of the last step, over all its batches. None if it was idle.
        last_losses: The same for each optimizer that took part.
        last_evaluation: The results of the last validation or test.

    Example:
        >>> class Line(StepModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = nn.Linear(1, 1)
        ...
        ...     def create_optimizers(self):
        ...         return {"line": torch.optim.SGD(self.parameters(), lr=0.1)}
        ...
        ...     def compute_losses(self, batch):
        ...         x, y = batch
        ...         return {"line": (self.layer(x) - y).square().mean()}
        >>> data = [(torch.ones(4, 1), torch.ones(4, 1))]
        >>> torchport.Estimator(Line()).train(data, steps=3).module.global_step
        3
    """

    def __init__(self) -> None:
        super().__init__()
        self._driver: StepDriver | None = None
        self._evaluations: LoaderEvaluations | None = None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's, but it checks the file for damage, and takes a model directory too."""
        if not isinstance(checkpoint_path, str | os.PathLike):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        with open_sound(checkpoint_path) as file:
            return super().load_from_checkpoint(file, *args, **kwargs)

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        self._driver = self._driver if self._driver and self._driver.serves(trainer) else None
        # Given no limit, Lightning would stop at 1,000 epochs, short of the module's own end.
        if trainer and trainer.max_epochs is None and self.last_step() is not None:
            trainer.fit_loop.max_epochs = -1

    @property
    def automatic_optimization(self) -> bool:
        """Whether Lightning steps the optimizer."""
        if self._driver is not None and self._driver.awaits_setup:
            return True  # or Lightning would refuse the clipping and accumulation that we supply
        has_several = len(self._named_optimizers or ()) > 1
        return super().automatic_optimization and not (has_several or self.fit_state.is_direct)

    @automatic_optimization.setter
    def automatic_optimization(self, value: bool) -> None:
        LightningModule.automatic_optimization.fset(self, value)  # type: ignore[attr-defined]

    def configure_callbacks(self) -> Sequence[Callback]:
        self._driver = StepDriver(self, self.trainer)
        return [Resume(self)]

    def configure_optimizers(self) -> Any:
        if self._driver is not None and self._named_optimizers:  # made before `configure_model`
            follow_parameters(self, self._driver.first_parameters, self._named_optimizers.values())
        return list(self.named_optimizers.values())

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip as TensorFlow does: with no epsilon in the norm, and each lookup's row apart."""
        if not gradient_clip_val:
            return
        lookups = self.fit_state.lookups or LookupGradients()
        if gradient_clip_algorithm == "value":
            lookups.clip_by_value(trainable(optimizer), -gradient_clip_val, gradient_clip_val)
        else:
            clip_by_global_norm(trainable(optimizer), gradient_clip_val, self.fit_state.lookups)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        if self._driver is None:
            raise ConfigError(
                f"{type(self).__name__}.configure_callbacks must include the callbacks that "
                "super().configure_callbacks() returns."
            )
        return self._driver.train_on(batch)

    def on_validation_model_zero_grad(self) -> None:
        super().on_validation_model_zero_grad()
        if resume := find_callback(self.trainer, Resume):
            resume.pause_rng()

    def on_validation_epoch_start(self) -> None:
        self._evaluations = LoaderEvaluations(self, self.trainer, self.trainer.val_dataloaders)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        assert self._evaluations is not None
        self._evaluations.add(batch, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self._finish_evaluation("val")

    def on_test_epoch_start(self) -> None:
        self._evaluations = LoaderEvaluations(self, self.trainer, self.trainer.test_dataloaders)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self.predict_batch(batch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.fit_state.is_running and (resume := find_callback(self.trainer, Resume)):
            self.fit_state.check_losses()
            resume.record(self.trainer)
        self.divergence.check(self, (self._named_optimizers or {}).values(), self.global_step)
        progress = self.run_progress
        ranks = max(len(progress.random), 1)
        checkpoint.update(
            progress.precision_states,
            epoch=progress.epoch,
            global_step=progress.step,
            loops=lightning_internals.loop_states(progress, ranks, checkpoint.get("loops")),
            torchport={
                "format_version": FORMAT_VERSION,
                "first_settings": self._first_settings,
                **progress.to_dict(),
            },
        )
        lightning_internals.drop_annealing_function(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = lightning_internals.attached_trainer(self)
        if trainer and (source := lightning_internals.source_of(checkpoint, trainer)):
            refuse_damaged(source)
        check_format(checkpoint, "The checkpoint")
        self.run_progress = RunProgress.from_checkpoint(checkpoint)
        self._is_started = True
        if loops := checkpoint.get("loops"):  # version 1 may count the steps as manual ones only
            lightning_internals.count_steps_in(loops, self.global_step)
        then = checkpoint.get("torchport", {}).get("first_settings")
        if then and checkpoint.get("optimizer_states") and self.named_optimizers:
            keep_edits(checkpoint["optimizer_states"], then, self._first_settings)

    def _finish_evaluation(self, prefix: str) -> None:
        assert self._evaluations is not None
        self.last_evaluation, self._evaluations = self._evaluations.finish(), None
        syncs = self.device.type != "xla"  # whose strategy knows no "max", and does not insist
        for name, value in numbers_in(self.last_evaluation).items():  # equal on all ranks already
            name = f"{prefix}_{name}"
            self.log(name, float(value), sync_dist=syncs, reduce_fx="max", add_dataloader_idx=False)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self._is_started = True  # a warm start must not overwrite these weights
        take_over_run(self, state_dict)
        restore_quantizers(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Lightning's Tuner insists on this attribute, though it also sets the optimizer's rate.
        if name == "learning_rate" and self.__dict__.get("_driver") and self._named_optimizers:
            try:
                return super().__getattr__(name)
            except AttributeError:
                return next(iter(self._named_optimizers.values())).param_groups[0]["lr"]
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_driver": None, "_evaluations": None}
