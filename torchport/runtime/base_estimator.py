"""The calls of `tf.estimator.Estimator`, which `torchport.Estimator` and AdaNet's share."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from torchport.data.sharding import InputFn
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.callbacks.defaults import as_callbacks
from torchport.runtime.callbacks.summaries import write_summaries
from torchport.runtime.checkpointing.files import checkpoint_path, is_native, read_checkpoint
from torchport.runtime.config import RunConfig
from torchport.runtime.engine import Engine
from torchport.runtime.evaluation import evaluate_in_place
from torchport.runtime.module import StepModule
from torchport.runtime.predictions import estimator_predictions
from torchport.runtime.progress import RunProgress
from torchport.runtime.training import step_limits
from torchport_compat.checkpoint import open_checkpoint
from torchport_compat.checks import count, optional_count
from torchport_compat.files import StrPath

if TYPE_CHECKING:
    from torchport.export import ExportReport


Purpose = Literal["train", "evaluate", "select", "predict"]


class TrainLimits(TypedDict):
    """The arguments of `Engine.train` that say where it ends."""

    steps: int | None
    max_steps: int | None
    epochs: int | None


class BaseEstimator:
    """Runs an Engine. A subclass makes one, and may say which serves each call."""

    _engine: Engine

    @property
    def model_dir(self) -> Path | None:
        return self._engine.model_dir

    @property
    def config(self) -> RunConfig:
        return self._engine.config

    def latest_checkpoint(self) -> Path | None:
        """The newest native checkpoint, or else the TensorFlow one, or None."""
        return self._engine.latest_checkpoint()

    def train(
        self,
        input_fn: InputFn | LightningDataModule,
        hooks: Iterable[Callback] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        *,
        max_epochs: int | None = None,
    ) -> Self:
        """Train for `steps` more steps or up to `max_steps`, repeating the input as needed.

        `max_epochs` limits the epochs of the run, those of earlier calls included. A recipe's
        epoch range also ends the run. With none of these, the input's end does.
        """
        steps, max_steps = step_limits(steps, max_steps)
        epochs = optional_count("max_epochs", max_epochs, 0)
        if epochs is not None and (epochs := epochs - self._starting_progress().epoch) <= 0:
            if self.latest_checkpoint():
                self._engine.restore(to_train=False)
            return self
        limits = TrainLimits(steps=steps, max_steps=max_steps, epochs=epochs)
        self._train(self._bound(input_fn, "train"), as_callbacks(hooks), limits)
        return self

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Iterable[Callback] | None = None,
        checkpoint_path: StrPath | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """Return `loss`, the metrics and `global_step`, over the whole input or `steps` batches."""
        input_fn = self._bound(input_fn, "evaluate")
        engine, path = self._engine_for("evaluate", input_fn, checkpoint_path)
        results = engine.evaluate(
            input_fn, steps=steps, hooks=hooks, checkpoint_path=path, name=name
        )
        return self._reported(results, engine.module)

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: str | Iterable[str] | None = None,
        hooks: Iterable[Callback] | None = None,
        checkpoint_path: StrPath | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        """Yield dictionaries of NumPy arrays, in the input's order, as they are asked for."""
        input_fn = self._bound(input_fn, "predict")
        engine, path = self._engine_for("predict", input_fn, checkpoint_path)
        batches = engine.predict(input_fn, hooks=hooks, checkpoint_path=path)
        return estimator_predictions(batches, predict_keys, yield_single_examples)

    def train_and_evaluate(
        self,
        train_input_fn: InputFn,
        eval_input_fn: InputFn,
        *,
        max_steps: int | None = None,
        eval_every_n_steps: int | None = None,
        eval_steps: int | None = None,
        hooks: Iterable[Callback] | None = None,
    ) -> dict[str, Any]:
        """Train, evaluating on the way into the `eval` summaries, and return the last results.

        Args:
            train_input_fn: As for `train`, like `max_steps`.
            eval_input_fn: As for `evaluate`, which gets `eval_steps` as its `steps`.
            eval_every_n_steps: By default, `save_checkpoints_steps`, or else 1,000.
            hooks: Lightning callbacks, which see each evaluation as a validation. So
                `EarlyStopping` and `ModelCheckpoint` can monitor `val_loss` or `val_<metric>`.
        """
        if eval_every_n_steps is None:
            eval_every_n_steps = self.config.save_checkpoints_steps or 1000
        hooks = as_callbacks(hooks)
        evaluator = _PeriodicEvaluation(
            self._bound(eval_input_fn, "evaluate"),
            count("eval_every_n_steps", eval_every_n_steps),
            optional_count("eval_steps", eval_steps),
            [hook for hook in hooks if not isinstance(hook, ProgressBar)],
        )
        self.train(train_input_fn, [evaluator, *hooks], max_steps=max_steps)
        module = self._engine.module
        if evaluator.last_step == module.global_step and self._evaluates_as_trained():
            return self._reported({**evaluator.results, "global_step": module.global_step}, module)
        return self.evaluate(eval_input_fn, eval_steps, hooks)

    def export(
        self,
        path: StrPath,
        example_inputs: Any,
        *,
        checkpoint_path: StrPath | None = None,
        **options: Any,
    ) -> "ExportReport":
        """Write the predictions of the newest weights as ONNX.

        Args:
            path: The file to write.
            example_inputs: A tuple of the network's arguments, or an `input_fn`.
            checkpoint_path: Export this checkpoint instead.
            **options: For `export_onnx`.
        """
        return self._engine.export(path, example_inputs, checkpoint_path=checkpoint_path, **options)

    def _train(self, input_fn: Any, hooks: list[Callback], limits: TrainLimits) -> None:
        self._engine.train(input_fn, hooks=hooks, **limits)

    def _starting_progress(self) -> RunProgress:
        """Where training will begin. The engine restores only once all its ranks have started."""
        latest, own = self.latest_checkpoint(), self._engine.module.run_progress
        if latest is None or latest == checkpoint_path(latest.parent, own.step):
            return own
        if is_native(latest):
            return RunProgress.from_checkpoint(read_checkpoint(latest.parent))
        with open_checkpoint(latest) as checkpoint:
            return RunProgress(step=checkpoint.step or 0, epoch=own.epoch)

    def _bound(self, input_fn: Any, purpose: Purpose) -> Any:
        """The input as the runtime calls it."""
        return input_fn

    def _engine_for(
        self, purpose: Purpose, input_fn: InputFn, checkpoint_path: StrPath | None
    ) -> tuple[Engine, StrPath | None]:
        """The engine that evaluates or predicts, and the checkpoint that it has yet to load."""
        return self._engine, checkpoint_path

    def _reported(self, results: dict[str, Any], module: StepModule) -> dict[str, Any]:
        """What `evaluate` returns, given all that the module has computed."""
        return results

    def _evaluates_as_trained(self) -> bool:
        """Whether `evaluate` would repeat an evaluation that followed the last step."""
        return True


class _PeriodicEvaluation(StepCallback):
    def __init__(
        self, input_fn: InputFn, every_steps: int, steps: int | None, hooks: list[Callback]
    ) -> None:
        self._input_fn, self._every_steps, self._steps = input_fn, every_steps, steps
        self._hooks = hooks
        self.last_step: int | None = None
        self.results: dict[str, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # This tells Lightning's callbacks to act after a validation, and not as an epoch ends.
        trainer.check_val_every_n_epoch = None

    def on_step_end(self, trainer: Trainer, module: StepModule, step: int) -> None:
        if step % self._every_steps == 0:
            self.results = evaluate_in_place(module, self._input_fn, self._steps, self._hooks)
            self.last_step = step
            write_summaries(trainer, self.results, step, "eval")
