"""`StepModule`: the LightningModule under every front end."""

import copy
from collections.abc import Callable, Mapping, Sequence
from inspect import isfunction
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from torchport.nn import regularization_loss
from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import Scalars
from torchport.runtime.callbacks.resume import Bookkeeper, find_bookkeeper
from torchport.runtime.checkpointing.files import FORMAT_VERSION, check_format
from torchport.runtime.checkpointing.spawn_state import take_over_run
from torchport.runtime.config import RunConfig
from torchport.runtime.distributed.collectives import all_sum
from torchport.runtime.evaluation import Evaluation
from torchport.runtime.optimizer_state import (
    Settings,
    following,
    keep_edits,
    numeric_settings,
)
from torchport.runtime.progress import RunProgress
from torchport.runtime.train_step import Stepper
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath

if TYPE_CHECKING:
    from torchport.export import ExportReport
    from torchport.migrate import LoadReport


class StepModule(LightningModule):
    """A module that says what one step computes, and leaves the rest to the runtime.

    A step is one update turn, however many optimizers and batches take part. Subclasses give
    `create_optimizers` and `compute_losses`. Under any Trainer the runtime then supplies clipping,
    accumulation, averaging over ranks, the stop on NaN and exact resuming. A subclass that
    overrides one of Lightning's hooks must call `super()`.

    Attributes:
        engine_settings: The `model_dir` and RunConfig, while an Engine trains the module.
        steps_per_epoch: Steps in one pass over the input, once training starts; None if unknown.
        last_loss: The total loss of the last step, averaged over ranks. None if it was idle.
        last_losses: The same for each optimizer that took part.
        last_evaluation: The results of the last validation or test.
    """

    tolerates_nan: ClassVar[bool] = False  # the front end deals with a NaN loss itself
    skips_nan: ClassVar[bool] = False  # evaluation leaves out a metric's NaN batches

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.run_progress = RunProgress()
        self.run_stepper: Stepper | None = None
        self.engine_settings: tuple[Path | None, RunConfig] | None = None
        self.steps_per_epoch: int | None = None
        self.last_evaluation: dict[str, Any] = {}
        self._named_optimizers: dict[str, Optimizer] | None = None
        self._first_settings: Settings = []
        self._evaluation: Evaluation | None = None
        self._is_built = self._is_started = False

    # What a step computes.

    def build(self, batch: Any) -> None:
        """Make lazy layers and check the data. Called once, before optimizers and restoring."""

    def create_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers by name, in the order in which TensorFlow created them."""
        raise NotImplementedError

    def compute_losses(self, batch: Any) -> Mapping[str, Tensor]:
        """The mean loss of each optimizer whose turn it is; none makes an idle step.

        All gradients are taken before any update. Names that share a tensor share a backward pass.
        """
        raise NotImplementedError

    def learning_rates(self, step: int) -> Mapping[str, float]:
        """Rates to set before the step that follows `step` complete ones, by optimizer."""
        return {}

    def rate_factors(self) -> Mapping[str, float]:
        """The multiple of a recipe's learning rate that each optimizer takes, where it is not 1."""
        return {}

    def schedule_step(self, step: int) -> int:
        """The step that the optimizers' own schedules see."""
        return step

    def warm_start(self, get_batch: Callable[[], Any]) -> None:
        """Load first weights. Called once, after `build`, if there is nothing to resume from."""

    def adapt_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Edit a native checkpoint before an Engine checks that it fits, to restore only a part."""

    def last_step(self) -> int | None:
        """The step at which training ends by itself."""
        return None

    def after_step(self) -> None:
        """Called after the update, once `global_step` counts it."""

    def summaries(self) -> Scalars:
        """Scalars for TensorBoard besides the loss. All ranks are asked, at the interval only."""
        return {}

    def evaluate_batch(self, batch: Any) -> Mapping[str, Tensor]:
        """Means over the batch, such as the loss. Also updates `evaluation_metrics`."""
        raise NotImplementedError(f"{type(self).__name__} does not define evaluate_batch.")

    def evaluation_metrics(self) -> Mapping[str, Metric]:
        """Metrics that the runtime resets before an evaluation and computes after it."""
        return {}

    def predict_batch(self, batch: Any) -> Any:
        return self.prediction_module()(*self.example_inputs(batch))

    def get_network(self) -> nn.Module:
        """The module that recipes and TensorFlow checkpoints name their parameters in."""
        return self

    def prediction_module(self) -> nn.Module:
        """A module whose `forward` is the prediction path, for export."""
        return self.get_network()

    def example_inputs(self, batch: Any) -> tuple[Any, ...]:
        """The arguments of the network's `forward` for this batch."""
        return (batch[0] if isinstance(batch, tuple | list) else batch,)

    def batch_of(self, example_inputs: Any) -> Any:
        """A batch without labels for these arguments: the inverse of `example_inputs`."""
        is_one = isinstance(example_inputs, tuple | list) and len(example_inputs) == 1
        return (example_inputs[0] if is_one else example_inputs, None)

    def import_tf_checkpoint(
        self, path: StrPath, batch: Any = None, **options: Any
    ) -> "LoadReport":
        """Carry on from a TensorFlow run: its weights, slots, step and masks.

        Args:
            path: The checkpoint or its folder.
            batch: A batch, which shows the order of the layers and of a flatten.
            **options: For `load_tf_checkpoint`, such as `name_map`.
        """
        from torchport.migrate import load_tf_checkpoint

        if batch is not None:
            self.ensure_built(lambda: batch)
            options.setdefault("example_inputs", self.example_inputs(batch))
        options.setdefault("optimizer", list(self.named_optimizers.values()) or None)
        report = load_tf_checkpoint(self.get_network(), path, **options)
        self.global_step, self.tf_import = report.global_step or 0, report.carried()
        self._is_started = True
        return report

    # What the runtime gives.

    @property
    def global_step(self) -> int:
        """Steps that are complete, those of the runs before this one included."""
        return self.run_progress.step

    @global_step.setter
    def global_step(self, step: int) -> None:
        self.run_progress.step = step

    @property
    def tf_import(self) -> dict[str, Any] | None:
        """`LoadReport.carried()` of the TensorFlow checkpoint that this run came from."""
        return self.run_progress.tf_import

    @tf_import.setter
    def tf_import(self, carried: dict[str, Any] | None) -> None:
        self.run_progress.tf_import = carried

    @property
    def last_loss(self) -> Tensor | None:
        return self.run_progress.loss

    @property
    def last_losses(self) -> dict[str, Tensor]:
        return self.run_progress.losses

    @property
    def named_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers. They are made on first use and last from one `fit` to the next."""
        if self._named_optimizers is None:
            self._named_optimizers = self.create_optimizers()
            self._first_settings = numeric_settings(self._named_optimizers.values())
        return self._named_optimizers

    def reset_optimizers(self) -> None:
        """Drop the optimizers and their state; the next use makes new ones."""
        self._named_optimizers = None

    def ensure_built(self, get_batch: Callable[[], Any]) -> None:
        """Call `build` unless that is done. The batch is fetched only if it is needed."""
        if not self._is_built and type(self).build is not StepModule.build:
            batch = get_batch()
            if batch is not None:
                self.build(batch)
                self._is_built = True

    def ensure_started(self, get_batch: Callable[[], Any]) -> None:
        """Call `warm_start`, unless the module has been loaded or trained."""
        if not (self._is_started or self.global_step):
            self.warm_start(get_batch)
        self._is_started = True

    def regularized(self, loss: Tensor) -> Tensor:
        """`loss` plus the penalties of the network's regularizers."""
        penalty = regularization_loss(self.get_network())
        return loss if penalty is None else loss + penalty

    def average(self, tensor: Tensor) -> Tensor:
        """The mean over ranks, while training. Every rank must call it."""
        if self.run_stepper is None or self.trainer.world_size == 1:
            return tensor
        return all_sum(self.trainer, tensor.detach().clone()) / self.trainer.world_size

    def request_stop(self) -> None:
        """End training after the present step. Every rank must call it at the same step."""
        self.trainer.should_stop = True

    def continue_from(self, other: "StepModule") -> None:
        """Take over another module's step, place in the input and random state."""
        self.run_progress = other.run_progress
        other.run_progress = copy.copy(other.run_progress)
        self._is_started = True

    def export(self, path: StrPath, example_inputs: Any = None, **options: Any) -> "ExportReport":
        """Write the prediction path as ONNX. The options are those of `export_onnx`."""
        from torchport.export import export_onnx

        return export_onnx(self, path, example_inputs, **options)

    # Lightning's hooks.

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        # Given no limit, Lightning would stop at 1,000 epochs, short of the module's own end.
        if trainer and trainer.max_epochs is None and self.last_step() is not None:
            trainer.fit_loop.max_epochs = -1

    def configure_callbacks(self) -> Sequence[Callback]:
        return [Bookkeeper(self, self.trainer)]

    def configure_optimizers(self) -> list[Optimizer]:
        return list(self.named_optimizers.values())

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        if self.run_stepper is None:
            raise ConfigError(
                f"{type(self).__name__}.configure_callbacks must include the callbacks that "
                "super().configure_callbacks() returns."
            )
        self.run_stepper.run(batch)
        loss = self.last_loss
        if loss is not None and self.run_stepper.logs_to_lightning:
            # The progress bar reads its values at every step, which would stall XLA.
            self.log("loss", loss, prog_bar=self.device.type != "xla", batch_size=1)
        return loss

    def on_validation_model_zero_grad(self) -> None:
        if bookkeeper := find_bookkeeper(self.trainer):
            bookkeeper.pause_random()

    def on_validation_epoch_start(self) -> None:
        self._evaluation = Evaluation(self, self.trainer, self.trainer.val_dataloaders)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx:
            raise ConfigError("Evaluate one loader at a time: the metrics would be mixed.")
        assert self._evaluation is not None
        self._evaluation.add(batch)

    def on_validation_epoch_end(self) -> None:
        self._finish_evaluation("val")

    def on_test_epoch_start(self) -> None:
        self._evaluation = Evaluation(self, self.trainer, self.trainer.test_dataloaders)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self.predict_batch(batch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = lightning_internals.attached_trainer(self)
        if trainer and self.run_stepper and (bookkeeper := find_bookkeeper(trainer)):
            self.run_stepper.check_losses()
            bookkeeper.record(trainer)
        progress = self.run_progress
        ranks = max(len(progress.random), 1)
        checkpoint.update(
            epoch=progress.epoch,
            global_step=progress.step,
            loops=lightning_internals.loop_states(progress, ranks, checkpoint.get("loops")),
            torchport={
                "format_version": FORMAT_VERSION,
                "first_settings": self._first_settings,
                **progress.to_dict(),
            },
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint, "The checkpoint")
        self.run_progress = RunProgress.from_checkpoint(checkpoint)
        self._is_started = True
        then = checkpoint.get("torchport", {}).get("first_settings")
        if then and checkpoint.get("optimizer_states") and self.named_optimizers:
            keep_edits(checkpoint["optimizer_states"], then, self._first_settings)

    def _finish_evaluation(self, prefix: str) -> None:
        assert self._evaluation is not None
        self.last_evaluation, self._evaluation = self._evaluation.finish(), None
        syncs = self.device.type != "xla"  # whose strategy knows no "max", and does not insist
        for name, value in self.last_evaluation.items():
            if isinstance(value, float | int):  # it is equal on all ranks already
                self.log(f"{prefix}_{name}", float(value), sync_dist=syncs, reduce_fx="max")

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        with following(self, (self._named_optimizers or {}).values()):
            super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self._is_started = True  # a warm start must not overwrite these weights
        take_over_run(self, state_dict)
        super()._load_from_state_dict(state_dict, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        # torch would register the layer, and `self.<name>` would still find the method.
        if isinstance(value, nn.Module | nn.Parameter) and isfunction(
            getattr(type(self), name, None)
        ):
            raise ConfigError(
                f"{type(self).__name__} has a method called {name!r}. Give the layer another name."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "run_stepper": None, "_evaluation": None}
