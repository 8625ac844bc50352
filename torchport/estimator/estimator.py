"""`Estimator`: `tf.estimator.Estimator` over a model directory."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from torchport.data.sharding import InputFn
from torchport.estimator.warm_start import warm_start
from torchport.runtime import Engine, RunConfig, StepCallback, StepModule, evaluate_in_place
from torchport.runtime.callbacks.defaults import as_callbacks
from torchport.runtime.callbacks.summaries import find_summaries
from torchport.runtime.predictions import estimator_predictions
from torchport_compat.checks import count, optional_count
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath

if TYPE_CHECKING:
    from torchport.export import ExportReport
    from torchport.migrate import LoadReport


class Estimator:
    """Trains, evaluates and exports a module, keeping its state in `model_dir`.

    Each call starts from the newest native checkpoint there. If the folder holds only a TensorFlow
    run, it starts from that run's weights, slots, step and masks, and leaves its files alone.
    An `input_fn` returns a DataLoader or an iterable of `(features, labels)`, batched per process.

    Args:
        module: An `EstimatorModule`, or another of torchport's modules.
        model_dir: The run's folder. With None, nothing is written.
        config: A RunConfig, or a dictionary or file of its settings.
        warm_start_from: A checkpoint of either kind whose weights start a new run.
        name_map: Rules for TensorFlow variables that cannot be matched without them.
        tf_options: More arguments for `load_tf_checkpoint`.

    Example:
        >>> estimator = Estimator(module, "run").train(input_fn, max_steps=72)
        >>> estimator.evaluate(input_fn)
        {'loss': 0.31, 'accuracy': 0.91, 'global_step': 72}
    """

    def __init__(
        self,
        module: StepModule,
        model_dir: StrPath | None = None,
        config: RunConfig | Mapping[str, Any] | StrPath | None = None,
        *,
        warm_start_from: StrPath | None = None,
        name_map: Any = None,
        tf_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(module, StepModule):
            raise ConfigError(
                f"Estimator takes an EstimatorModule, not a {type(module).__name__}. "
                "Wrap a classifier as ClassificationEstimatorModule(network)."
            )
        options = {**({} if name_map is None else {"name_map": name_map}), **(tf_options or {})}
        start = partial(warm_start, module, warm_start_from, **options) if warm_start_from else None
        self.module = module
        self._engine = Engine(module, model_dir, config, warm_start=start, tf_options=options)

    @property
    def model_dir(self) -> Path | None:
        return self._engine.model_dir

    @property
    def config(self) -> RunConfig:
        return self._engine.config

    @property
    def load_report(self) -> "LoadReport | None":
        """What mapped to what, once a call has taken up a TensorFlow run."""
        return self._engine.files.tf_report

    def latest_checkpoint(self) -> Path | None:
        """The newest native checkpoint, or else the TensorFlow one, or None."""
        return self._engine.latest_checkpoint()

    def train(
        self,
        input_fn: InputFn,
        hooks: Iterable[Callback] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
    ) -> Self:
        """Train for `steps` more steps or up to `max_steps`, repeating the input as needed.

        A recipe's epoch range also ends the run. With none of these, the input's end does.
        """
        self._engine.train(input_fn, steps=steps, max_steps=max_steps, hooks=hooks)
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
        return self._engine.evaluate(
            input_fn, steps=steps, hooks=hooks, checkpoint_path=checkpoint_path, name=name
        )

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: str | Iterable[str] | None = None,
        hooks: Iterable[Callback] | None = None,
        checkpoint_path: StrPath | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        """Yield dictionaries of NumPy arrays, in the input's order, as they are asked for."""
        batches = self._engine.predict(input_fn, hooks=hooks, checkpoint_path=checkpoint_path)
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
            eval_input_fn,
            count("eval_every_n_steps", eval_every_n_steps),
            optional_count("eval_steps", eval_steps),
            [hook for hook in hooks if not isinstance(hook, ProgressBar)],
        )
        self.train(train_input_fn, [evaluator, *hooks], max_steps=max_steps)
        step = self.module.global_step
        if evaluator.last_step == step:
            return {**evaluator.results, "global_step": step}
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


class _PeriodicEvaluation(StepCallback):
    def __init__(
        self, input_fn: InputFn, every_steps: int, steps: int | None, hooks: list[Callback]
    ) -> None:
        self._input_fn, self._every_steps, self._steps = input_fn, every_steps, steps
        self._hooks = hooks
        self.last_step: int | None = None
        self.results: dict[str, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # This tells Lightning's callbacks to act after a validation, and not as a pass ends.
        trainer.check_val_every_n_epoch = None

    def on_step_end(self, trainer: Trainer, module: StepModule, step: int) -> None:
        if step % self._every_steps == 0:
            self.results = evaluate_in_place(module, self._input_fn, self._steps, self._hooks)
            self.last_step = step
            if summaries := find_summaries(trainer):
                summaries.write(trainer, {("eval", n): v for n, v in self.results.items()}, step)
