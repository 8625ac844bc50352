"""`Model`: tensorlib's class with `compile`, `fit`, `evaluate` and `predict`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from torchport.data.batches import count_examples, to_numpy, to_tensors
from torchport.data.sharding import InputFn, first_batch
from torchport.models.keras import inputs
from torchport.models.keras.epochs import EpochReporter, History, Validation, training_limits
from torchport.models.keras.forward_call import ForwardCall
from torchport.models.keras.model_fn import ModelFn, ModelFnObjective
from torchport.models.keras.objective import CompiledObjective, RunningMetrics
from torchport.models.keras.optimizer_choice import OptimizerChoice
from torchport.models.keras.outputs import PerOutputObjective
from torchport.models.settings import RunSettings, session_config
from torchport.models.stateful import check_batch_sizes, stateful_layers
from torchport.runtime import Engine, lightning_internals
from torchport.runtime.callbacks.defaults import as_callbacks
from torchport.runtime.callbacks.metric_state import on_device
from torchport.runtime.front_end import FrontEnd
from torchport.runtime.hyperparameters import split_plain
from torchport.runtime.predictions import PredictionPath
from torchport_compat.checks import optional_count
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path
from torchport_compat.torch_utils.state import device_of, dry_run, has_lazy_layers

if TYPE_CHECKING:
    from torchport.export import ExportReport
    from torchport.migrate import LoadReport

Hooks = Iterable[Callback] | Callback | None


class Model(FrontEnd):
    """A network with Keras's `compile`, `fit`, `evaluate` and `predict`.

    A subclass defines `forward`. If that has a `training` parameter, the mode is passed to it. Lazy
    layers are built when the first data arrives.

    Args:
        name: The model's name.

    Example:
        >>> class Net(Model):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.fc = nn.LazyLinear(10)
        ...
        ...     def forward(self, x):
        ...         return self.fc(x).softmax(-1)
        >>> model = Net()
        >>> model.compile(optimizer="adam", loss="ce", metrics=["acc"])
        >>> x, y = torch.rand(10, 4), torch.eye(10)
        >>> list(model.fit(x, y, epochs=3))
        ['loss', 'acc']
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name or type(self).__name__.lower()
        self.__call = ForwardCall(self.forward)
        self.__engine = Engine(self)
        self.__compiled_in_checkpoint: tuple[dict[str, Any], list[str]] = {}, []
        Model.compile(self)

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Sequence[float] | Mapping[str, float] | None = None,
        metrics: Any = None,
        *,
        model_fn: ModelFn | None = None,
        learning_rate: Any = None,
        optimizer_params: Mapping[str, Any] | None = None,
        train_hooks: Hooks = None,
        val_hooks: Hooks = None,
        checkpoint_dir: StrPath | None = None,
        session_cfg: RunSettings = None,
        tf_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Say how to train. Outputs are named by a dictionary's keys, or `output_1`, `output_2`...

        Args:
            optimizer: A name for `torchport.optim.create`, an Optimizer, or a function from the
                parameters to one.
            loss: One for every output, or a list or a dictionary by output. None is no loss.
            loss_weights: A list or a dictionary by output.
            metrics: A list for every output, or by output: a dictionary, or a list that has an
                entry for each.
            model_fn: `model_fn(model, inputs, labels) -> EstimatorSpec`, in place of those three.
                In prediction `labels` is None.
            learning_rate: For an optimizer by name: a number, or a function of the step.
            optimizer_params: Its other arguments.
            train_hooks: Lightning callbacks for training, such as a `RecipeCallback`.
            val_hooks: The same for validation and `evaluate`.
            checkpoint_dir: For checkpoints and summaries. The model resumes from the newest
                checkpoint there, or from a TensorFlow run.
            session_cfg: A RunConfig, or its settings or tensorlib's, as a dictionary or a file.
            tf_options: For `load_tf_checkpoint`, if `checkpoint_dir` holds a TensorFlow run.
        """
        objective: CompiledObjective
        if model_fn is None:
            objective = PerOutputObjective(self.__call, loss, loss_weights, metrics)
        elif all(each is None for each in (loss, loss_weights, metrics)):
            objective = ModelFnObjective(model_fn)
        else:
            raise ConfigError(
                "A model_fn gives the loss and the metrics. Leave them out of compile."
            )
        rate = {} if learning_rate is None else {"learning_rate": learning_rate}
        choice = OptimizerChoice(optimizer, {**(optimizer_params or {}), **rate})
        hooks = as_callbacks(train_hooks), as_callbacks(val_hooks)
        # A model that is compiled again is ahead of its own files, which hold the old optimizer.
        folder = None if checkpoint_dir is None else as_path(checkpoint_dir)
        is_ahead = self.global_step > 0 and folder == self.__engine.model_dir
        self.__engine = Engine(
            self, folder, session_config(session_cfg), restore=not is_ahead, tf_options=tf_options
        )
        self.__objective, self.__optimizer = objective, choice
        self.__train_hooks, self.__val_hooks = hooks
        self.__training, self.__evaluation = RunningMetrics(), RunningMetrics()
        self.reset_optimizers()
        self.__compiled_with = split_plain(
            {"optimizer": optimizer, "optimizer_params": {**(optimizer_params or {}), **rate}}
            | {"loss": loss, "loss_weights": loss_weights, "metrics": metrics, "model_fn": model_fn}
        )

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        *,
        shuffle: bool | None = None,
        validation_data: Any = None,
        validation_split: float = 0.0,
        val_x: Any = None,
        val_y: Any = None,
        validation_steps: int | None = None,
        steps_per_epoch: int | None = None,
        initial_epoch: int = 0,
        max_steps: int | None = None,
        hooks: Hooks = None,
        verbose: int | str = 1,
    ) -> History:
        """Train for `epochs` more epochs, and return each one's loss and metrics.

        Args:
            x: An array or a tensor, or a list or dictionary of them; or a Dataset or a loader
                of `(x, y)`.
            y: The targets of arrays: one, or a list or a dictionary by output.
            batch_size: For each process; 32 by default. A loader has its own.
            epochs: 1 by default.
            shuffle: Whether each epoch has a new order. It has, unless an RNN is stateful.
            validation_data: `(x, y)` or a loader, to evaluate after each epoch. `val_x` and
                `val_y` say the same.
            validation_split: Or the share of the arrays, from their end, to hold out for that.
            validation_steps: The most batches to validate on.
            steps_per_epoch: By default an epoch is one pass. Endless input needs this.
            initial_epoch: Epochs to count as done.
            max_steps: Train up to this global step, so that a rerun finishes a stopped run.
            hooks: Callbacks for this call, besides `train_hooks`.
            verbose: 0 hides the progress bar.
        """
        self.__require_optimizer()
        steps = optional_count("steps_per_epoch", steps_per_epoch)
        limits = training_limits(epochs, initial_epoch, steps, max_steps)
        if (validation_data is not None) + (val_x is not None) + bool(validation_split) > 1:
            raise ConfigError("Give one of validation_data, val_x and validation_split.")
        if validation_split:
            (x, y), validation_data = inputs.hold_out(x, y, validation_split)
        elif val_x is not None:
            validation_data = (val_x, val_y)
        shuffle = not stateful_layers(self) if shuffle is None else shuffle
        input_fn = inputs.make_input(x, y, batch_size, shuffle=shuffle)
        self.__prepare(input_fn, training=True)
        validation, sizes = None, inputs.batch_sizes(input_fn)
        if validation_data is not None:
            val_input = inputs.make_validation_input(validation_data, batch_size)
            val_steps = optional_count("validation_steps", validation_steps)
            sizes |= inputs.batch_sizes(val_input, val_steps)
            self.__dry_run(inputs.required(first_batch(val_input)), training=False)
            validation = Validation(val_input, val_steps, self.__hooks_for_evaluation())
        check_batch_sizes(self, sizes)
        own = [*self.__train_hooks, *self.__objective.train_hooks, *as_callbacks(hooks)]
        val_hooks = *self.__val_hooks, *self.__objective.val_hooks
        own += [hook for hook in val_hooks if isinstance(hook, ModelCheckpoint)]
        recorder = EpochReporter(self.__training, validation, steps, own)
        if limits:
            self.__train(input_fn, [recorder, *own], limits, quiet=not verbose)
        return recorder.history

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        *,
        steps: int | None = None,
        verbose: int | str = 0,
    ) -> dict[str, Any]:
        """Return `loss` and the metrics, under the names that `compile` was given.

        With several outputs there is also each one's loss, and names start with the output's.
        `steps` limits the batches. `verbose` is accepted for Keras's sake, here and in `predict`.
        """
        input_fn = inputs.make_input(x, y, batch_size)
        check_batch_sizes(self, inputs.batch_sizes(input_fn, steps))
        self.__prepare(input_fn, training=False)
        self.__engine.evaluate(input_fn, steps=steps, hooks=self.__hooks_for_evaluation())
        return dict(self.last_evaluation)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        *,
        steps: int | None = None,
        verbose: int | str = 0,
    ) -> Any:
        """Return the outputs as NumPy arrays: one, or a list or a dictionary as `forward` gives."""
        input_fn = inputs.make_input(x, None, batch_size)
        check_batch_sizes(self, inputs.batch_sizes(input_fn, steps))
        with closing(self.__engine.predict(input_fn)) as batches:  # type: ignore[type-var]
            parts = [to_numpy(each) for each in islice(batches, optional_count("steps", steps))]
        return inputs.join_predictions(inputs.required(parts or None))

    def save(self, path: StrPath | None = None) -> Path:
        """Write a checkpoint to `path`, or into `checkpoint_dir`."""
        return self.__engine.save(path)

    def load(self, path: StrPath, x: Any = None) -> None:
        """Carry on from a native or a TensorFlow checkpoint: weights, optimizer state and step.

        `x` is some input, which lazy layers need and which shows the order of TensorFlow's layers.
        """
        self.__engine.restore(None if x is None else inputs.make_input(x, None, None), path)

    def export(self, path: StrPath, example_inputs: Any = None, **options: Any) -> "ExportReport":
        """Write the prediction path as ONNX. The options are those of `export_onnx`."""
        batch = None if example_inputs is None else self.batch_of(to_tensors(example_inputs))
        self.__engine.files.restore(lambda: batch)
        return super().export(path, example_inputs, **options)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Make the model and load it. It is compiled as it was, if that took only plain data."""
        model = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        arguments, unsaved = model.__compiled_in_checkpoint
        if model.__objective.has_loss or model.__optimizer.is_given:  # by its own constructor
            return model
        if not unsaved:
            Model.compile(model, **arguments)
        elif "model_fn" in unsaved:
            warnings.warn(
                f"{checkpoint_path} was trained with a model_fn, which it does not hold. Until "
                "compile is given it again, predictions are those of forward.",
                TorchportWarning,
                stacklevel=2,
            )
        return model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.__call.lacks_flag(args, kwargs):
            kwargs["training"] = self.training
        return super().__call__(*args, **kwargs)

    # What the runtime asks.

    def build(self, batch: Any) -> None:
        objective = self.__objective
        can_score = objective.has_loss and self.__split(batch)[1] is not None
        if has_lazy_layers(self) or (can_score and not objective.is_ready):
            self.__dry_run(batch, training=can_score and self.training, score=can_score)

    def create_optimizers(self) -> dict[str, Optimizer]:
        return {"loss": self.__optimizer.make(self)} if self.__optimizer.is_given else {}

    def configure_optimizers(self) -> Any:
        self.__require_optimizer()
        return super().configure_optimizers()

    def configure_callbacks(self) -> Sequence[Callback]:
        callbacks = super().configure_callbacks()
        present = lightning_internals.callbacks(self.trainer)
        if self.trainer.state.fn != "fit" or any(
            isinstance(each, EpochReporter) and each.running is self.__training for each in present
        ):
            return callbacks
        # Some other Trainer than `fit`'s runs the model.
        return [*callbacks, EpochReporter(self.__training), *self.__train_hooks, *self.__val_hooks]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["torchport"]["compile"] = self.__compiled_with

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.__compiled_in_checkpoint = checkpoint.get("torchport", {}).get("compile", ({}, []))

    def compute_losses(self, batch: Any) -> dict[str, Tensor]:
        is_filler = self.fit_state.is_filler
        return {"loss": self.__score(batch, self.__training, counts=not is_filler)}

    def evaluate_batch(self, batch: Any) -> dict[str, Tensor]:
        self.__score(batch, self.__evaluation)
        return {}

    def evaluation_metrics(self) -> Mapping[str, Metric]:
        return on_device(self.__evaluation.metrics, self.device)

    def predict_batch(self, batch: Any) -> Any:
        return self.__objective.predict(self, self.__split(batch)[0])

    def prediction_module(self) -> nn.Module:
        if not isinstance(objective := self.__objective, ModelFnObjective):
            return self
        return PredictionPath(lambda inputs: objective.predict(self, inputs), model=self)

    def example_inputs(self, batch: Any) -> tuple[Any, ...]:
        x = self.__split(batch)[0]
        return (x,) if isinstance(self.__objective, ModelFnObjective) else self.__call.positional(x)

    def import_tf_checkpoint(
        self, path: StrPath, batch: Any = None, **options: Any
    ) -> "LoadReport":
        if batch is not None and isinstance(self.__objective, ModelFnObjective):
            # The checkpoint is traced through `forward`, so find what the model_fn hands to that.
            calls: list[tuple[Any, ...]] = []
            with self.register_forward_pre_hook(lambda _, args: calls.append(args)):
                self.__dry_run(batch, training=False, score=False)
            options.setdefault("example_inputs", calls[0] if calls else None)
        return super().import_tf_checkpoint(path, batch, **options)

    def __train(
        self, input_fn: InputFn, hooks: list[Callback], limits: dict[str, int], *, quiet: bool
    ) -> None:
        if not self.training:
            self.train()
        engine, config = self.__engine, self.__engine.config
        engine.config = config.replace(enable_progress_bar=False) if quiet else config
        try:
            engine.train(input_fn, hooks=hooks, **limits)
        finally:
            engine.config = config

    def _runs_with_labels(self) -> bool:
        return self.__needs_targets() and super()._runs_with_labels()

    def __needs_targets(self) -> bool:
        """A model_fn may find its labels in the inputs, or have none."""
        return self.__objective.has_loss and not isinstance(self.__objective, ModelFnObjective)

    def __split(self, batch: Any, *, to_score: bool = False) -> tuple[Any, Any]:
        batch = self._as_pair(batch, needs_labels=to_score and self.__needs_targets())
        return inputs.split_batch(inputs.narrowed(batch, self))

    def __score(self, batch: Any, running: RunningMetrics, *, counts: bool = True) -> Tensor:
        x, y = self.__split(batch, to_score=True)
        return self.__objective.score(self, x, y, running, count_examples(batch) if counts else 0)

    def __prepare(self, input_fn: InputFn, *, training: bool) -> None:
        """Settle names, hooks and lazy layers in this process, before any others are started."""
        if not self.__objective.is_ready or has_lazy_layers(self):
            self.__dry_run(inputs.required(first_batch(input_fn)), training=training)

    def __dry_run(self, batch: Any, *, training: bool, score: bool = True) -> None:
        batch = self.__split(move_data_to_device(batch, device_of(self)), to_score=score)
        on_device(self.__evaluation.metrics, device_of(self))
        with dry_run(self):
            self.training = training  # the model's own flag, and not its layers'
            self.example_inputs(batch)
            if score:
                self.__score(batch, self.__evaluation)
            else:
                self.predict_batch(batch)

    def __hooks_for_evaluation(self) -> list[Callback]:
        # A ModelCheckpoint needs a Trainer to set it up, so `fit` puts it with the training hooks.
        hooks = [*self.__val_hooks, *self.__objective.val_hooks]
        return [hook for hook in hooks if not isinstance(hook, ModelCheckpoint)]

    def __require_optimizer(self) -> None:
        if not self.__optimizer.is_given:
            raise ConfigError("Training needs an optimizer. Call compile(optimizer=..., loss=...).")
