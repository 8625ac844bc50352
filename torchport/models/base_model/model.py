"""`BaseModel`: the base class of hierarchical_loc and SuperPoint."""

import copy
import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.optim import Optimizer

from torchport.data.batches import take_examples
from torchport.models.base_model.batching import as_batch
from torchport.models.base_model.callbacks import IterationReports, IterationSaver
from torchport.models.base_model.checkpoints import restore, split_prefix
from torchport.models.base_model.datasets import Datasets
from torchport.models.base_model.input_spec import (
    Shape,
    as_model_inputs,
    blank_batch,
    conform,
    read_spec,
    with_shapes,
)
from torchport.models.settings import RunSettings, towers_config
from torchport.models.stateful import check_batch_sizes
from torchport.optim import RMSPropOptimizer
from torchport.runtime import Engine
from torchport.runtime.callbacks.defaults import as_callbacks
from torchport.runtime.checkpointing.files import checkpoint_path as numbered_path
from torchport.runtime.checkpointing.partial import RestoreReport
from torchport.runtime.front_end import FrontEnd
from torchport.runtime.predictions import estimator_predictions
from torchport_compat.checks import count, optional_count
from torchport_compat.errors import ConfigError, TorchportWarning, suggest
from torchport_compat.files import StrPath
from torchport_compat.torch_utils.state import device_of, dry_run, has_lazy_layers

if TYPE_CHECKING:
    from torchport.export import ExportReport

logger = logging.getLogger("torchport")

Features = dict[str, Any]


class Mode(StrEnum):
    """What `_model` is being called for."""

    TRAIN = "train"
    EVAL = "eval"
    PRED = "pred"


class BaseModel(FrontEnd, ABC):
    """The base class of hierarchical_loc's and SuperPoint's models.

    A subclass creates its layers in `_build`, and defines `_model`, `_loss` and `_metrics`.

    Args:
        data: Datasets under "training", "validation" and "test". Each gives single examples as
            dictionaries: a torch Dataset, a list, an iterable, or a function that returns one. It
            may also be a dictionary of arrays, or a DataLoader that makes its own batches.
        n_gpus: The number of processes. Without a GPU, or with 0, they run on the CPU.
        data_shape: The features that prediction needs, and their shapes. By default `input_spec`'s.
        run_config: A RunConfig, or its settings as a dictionary or a file.
        batch_size: The number of training examples per step and process. Required if there is data.
        eval_batch_size: The same for evaluation. The default is 1.
        learning_rate: RMSProp's learning rate. Required if there is data.
        **config: Passed to the four methods, together with the three settings above.

    Attributes:
        input_spec: `{"image": {"shape": [None, 1, 28, 28], "type": torch.float32}}`
        required_config_keys: Keys that `config` must have.
        default_config: Values for the keys that `config` lacks.

    Example:
        >>> class Line(BaseModel):
        ...     input_spec = {"x": {"shape": [None, 1], "type": torch.float32}}
        ...
        ...     def _build(self, **config):
        ...         self.layer = nn.Linear(1, 1)
        ...
        ...     def _model(self, inputs, mode, **config):
        ...         return {"y": self.layer(inputs["x"])}
        ...
        ...     def _loss(self, outputs, inputs, **config):
        ...         return outputs["y"].square().mean()
        ...
        ...     def _metrics(self, outputs, inputs, **config):
        ...         return {}
        >>> Line().predict({"x": [1.0]}, keys="y").shape
        (1,)
    """

    input_spec: Mapping[str, Mapping[str, Any]] = {}
    required_config_keys: Sequence[str] = ()
    default_config: Mapping[str, Any] = {}
    skips_nan = True
    _run_arguments = ("data", "n_gpus", "run_config")

    def __init__(
        self,
        data: Mapping[str, Any] | None = None,
        n_gpus: int = 1,
        data_shape: Mapping[str, Shape] | None = None,
        *,
        run_config: RunSettings = None,
        batch_size: int | None = None,
        eval_batch_size: int | None = None,
        learning_rate: Any = None,
        **config: Any,
    ) -> None:
        super().__init__()
        self.name = type(self).__name__.lower()
        self.n_gpus = count("n_gpus", n_gpus, least=0)
        # These three are parameters so that LightningCLI knows of them.
        usual = {
            "batch_size": batch_size,
            "eval_batch_size": eval_batch_size,
            "learning_rate": learning_rate,
        }
        config |= {key: value for key, value in usual.items() if value is not None}
        self.config = {"eval_batch_size": 1, **copy.deepcopy(dict(self.default_config)), **config}
        for key in [*self.required_config_keys, *(["batch_size", "learning_rate"] if data else [])]:
            if key not in self.config:
                raise ConfigError(
                    f"{type(self).__name__} requires the configuration entry {key!r}. Pass "
                    f"{key}=..., or add it to default_config.{suggest(key, config)}"
                )
        spec = self.__spec = read_spec(self.input_spec)
        self.data_shape = dict(data_shape or {name: each.shape for name, each in spec.items()})
        self.__prediction_spec = with_shapes(spec, self.data_shape)
        self.__data = Datasets(self, {} if data is None else data, spec, self.config)
        self.datasets = dict(data or {})
        self.__engine = Engine(self, config=towers_config(self.n_gpus, run_config))
        self.__validates_itself = False  # within `fit`, which validates by iteration
        self.__scores_loss = True
        self._build(**self.config)

    # What a subclass writes.

    def _build(self, **config: Any) -> None:
        """Make the layers, as attributes of `self`."""

    @abstractmethod
    def _model(self, inputs: Features, mode: Mode, **config: Any) -> Features:
        """Return a dictionary of outputs for a batch. Layers are in the mode's state already."""

    @abstractmethod
    def _loss(self, outputs: Features, inputs: Features, **config: Any) -> Tensor:
        """Return the training loss. The layers' regularizers are added to it."""

    @abstractmethod
    def _metrics(self, outputs: Features, inputs: Features, **config: Any) -> Features:
        """Return a dictionary of the batch's metrics. A NaN leaves the batch out of that metric."""

    # What a user calls.

    def fit(
        self,
        iterations: int,
        validation_interval: int | None = 100,
        output_dir: StrPath | None = None,
        save_interval: int | None = None,
        checkpoint_path: StrPath | None = None,
        keep_checkpoints: int | None = 1,
        *,
        hooks: Iterable[Callback] | None = None,
    ) -> None:
        """Take `iterations` more steps of TensorFlow's RMSProp. This is the original's `train`.

        Args:
            validation_interval: Validate and write summaries after iterations 0, k, 2k...
            output_dir: The folder for TensorBoard's summaries.
            save_interval: Save after iterations k, 2k... Without it, `checkpoint_path` is written
                at the end.
            checkpoint_path: A prefix or a folder, as for `save`.
            keep_checkpoints: How many files to keep; None or 0 keeps all.
            hooks: Lightning callbacks, such as a `RecipeCallback`.
        """
        iterations = count("iterations", iterations, least=0)
        interval = optional_count("validation_interval", validation_interval, least=0)
        save_interval = optional_count("save_interval", save_interval, least=0)
        keep = optional_count("keep_checkpoints", keep_checkpoints, least=0)
        training, validation = self.__data.training_input(), None
        if interval and "validation" in self.datasets:
            validation = self.__data.evaluation_input("validation")
            check_batch_sizes(self, self.__data.validated_sizes())
        if save_interval and checkpoint_path is None:
            warnings.warn(
                "save_interval saves nothing without a checkpoint_path.",
                TorchportWarning,
                stacklevel=2,
            )
        reports = IterationReports(output_dir, interval, validation, self.__data.steps_per_epoch)
        callbacks = [*as_callbacks(hooks), reports]
        if checkpoint_path is not None:
            callbacks.append(IterationSaver(checkpoint_path, save_interval, keep))
        if not self.training:
            self.train()
        self.__validates_itself = True
        try:
            if iterations:
                self.__engine.train(training, steps=iterations, hooks=callbacks)
        finally:
            self.__validates_itself = False

    def evaluate(
        self, dataset: str, max_iterations: int | None = None, mute: bool = False
    ) -> dict[str, float]:
        """Average `_metrics` over a named dataset, or over its first `max_iterations` batches.

        Each batch counts by its size. `mute` keeps the results out of the log.
        """
        input_fn = self.__data.evaluation_input(dataset)
        scores_loss, self.__scores_loss = self.__scores_loss, False
        try:
            self.__engine.evaluate(input_fn, steps=max_iterations or None)
        finally:
            self.__scores_loss = scores_loss
        if not mute:
            logger.info("Evaluation of %r: %s", dataset, self.last_evaluation)
        return dict(self.last_evaluation)

    def predict(
        self, data: Mapping[str, Any], keys: str | Iterable[str] = "*", batch: bool = False
    ) -> Any:
        """Return outputs as NumPy arrays, for one example or with `batch=True` for a batch.

        `keys` is "*" for a dictionary of all outputs, a list for some, or a name for that array.
        """
        if not isinstance(data, Mapping):
            raise ConfigError(f"predict takes a dictionary with {list(self.data_shape)}.")
        if self.data_shape:
            data = {key: part for key, part in data.items() if key in self.data_shape} or data
        where = f"The input of predict(batch={batch})"
        inputs = conform(
            as_batch(data, add_axis=not batch), self.__prediction_spec, where, any_kind=True
        )
        is_one = isinstance(keys, str) and keys != "*"
        chosen = keys if is_one or not isinstance(keys, str) else None
        (outputs,) = estimator_predictions(self.__engine.predict([inputs]), chosen, False)
        outputs = outputs if batch else take_examples(outputs, 0)
        return outputs[keys] if is_one else outputs

    def save(self, checkpoint_path: StrPath) -> Path:
        """Write a checkpoint, and return its path: "run/model.ckpt" gives run/model-<step>.ckpt."""
        self.ensure_built(self.__sample)
        folder, prefix = split_prefix(checkpoint_path)
        return self.__engine.save(numbered_path(folder, self.global_step, prefix))

    def load(
        self, checkpoint_path: StrPath, flexible_restore: bool = True, **tf_options: Any
    ) -> RestoreReport:
        """Load weights, RMSProp's state and the step, from a native or a TensorFlow checkpoint.

        Args:
            checkpoint_path: A file, a prefix, or a folder whose latest checkpoint to take.
            flexible_restore: Leave out what is missing or of another shape, and report it.
            **tf_options: For `load_tf_checkpoint`, such as `name_map`.
        """
        report = restore(
            self, checkpoint_path, self.__sample(), flexible=flexible_restore, **tf_options
        )
        logger.log(logging.WARNING if report.missing or report.mismatched else logging.INFO, report)
        return report

    def export(self, path: StrPath, example_inputs: Any = None, **options: Any) -> "ExportReport":
        """Write `_model` in `Mode.PRED` as ONNX. The example comes from the data by default."""
        if example_inputs is None and (sample := self.__sample()) is not None:
            self.ensure_built(lambda: sample)
            example_inputs = self.example_inputs(sample)
        return super().export(path, example_inputs, **options)

    def dataloader(self, dataset: str) -> Iterable[Features]:
        """One epoch of a named dataset, for a stock Trainer."""
        return self.__data.loader(dataset)

    def close(self) -> None:
        """Let go of the open training input. The model remains usable."""
        self.run_progress.open_input = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def train(self, mode: bool = True, *args: Any, **kwargs: Any) -> Self:
        """Switch between training and evaluation mode, as in torch. To take steps, call `fit`."""
        if not isinstance(mode, bool) or args or kwargs:
            iterations = kwargs.get("iterations", mode)
            raise ConfigError(
                f"In torch, train() only sets a module's mode. Call fit({iterations!r}, ...) to "
                "train; it takes the same arguments."
            )
        return super().train(mode)

    def forward(self, inputs: Features | None = None, **features: Any) -> Features:
        """`_model` in `Mode.PRED`. Lightning passes an `example_input_array` as keywords."""
        return self._model(features if inputs is None else inputs, Mode.PRED, **self.config)

    # What the runtime asks.

    def build(self, batch: Any) -> None:
        if not self.datasets:  # a stock Trainer's loader has not been checked
            conform(batch, self.__prediction_spec, "The batch", any_kind=True)
        if has_lazy_layers(self):
            sample = self.__data.sample()
            mode, inputs = (Mode.TRAIN, sample) if sample else (Mode.PRED, batch)
            with dry_run(self):
                self.training = mode is Mode.TRAIN  # the model's own flag, and not its layers'
                inputs = move_data_to_device(inputs, device_of(self))
                self._model(self.__typed(inputs), mode, **self.config)

    def create_optimizers(self) -> dict[str, Optimizer]:
        if "learning_rate" not in self.config:
            return {}
        # With names, the state can be matched to the weights of a model that has changed.
        return {"loss": RMSPropOptimizer(self.named_parameters(), self.config["learning_rate"])}

    def configure_optimizers(self) -> Any:
        if not self.named_optimizers:
            raise ConfigError("Training requires the configuration entry 'learning_rate'.")
        return super().configure_optimizers()

    def train_dataloader(self) -> Iterable[Features]:
        return self.dataloader("training")

    def val_dataloader(self) -> Iterable[Features]:
        is_fitting = self.trainer.state.fn == "fit"
        if is_fitting and (self.__validates_itself or "validation" not in self.datasets):
            return []
        return self.dataloader("validation")

    def test_dataloader(self) -> Iterable[Features]:
        return self.dataloader("test")

    def compute_losses(self, batch: Features) -> dict[str, Tensor]:
        batch = self.__typed(batch)
        outputs = self._model(batch, Mode.TRAIN, **self.config)
        if self.fit_state.on_outputs is not None:  # a teacher would see only calls of `forward`
            self.fit_state.on_outputs(outputs, (batch,))
        return {"loss": self.regularized(self._loss(outputs, batch, **self.config))}

    def teach(self, *inputs: Any, **named: Any) -> Any:
        return self._model(inputs[0], Mode.EVAL, **self.config)

    def evaluate_batch(self, batch: Features) -> dict[str, Tensor]:
        batch = self.__typed(batch)
        outputs = self._model(batch, Mode.EVAL, **self.config)
        metrics = self._metrics(outputs, batch, **self.config)
        if not isinstance(metrics, Mapping):
            raise ConfigError(f"_metrics must return a dictionary, not a {type(metrics).__name__}.")
        if self.__scores_loss and "loss" not in metrics:
            metrics = {**metrics, **self.__evaluation_loss(outputs, batch)}
        return {name: torch.as_tensor(value).float().mean() for name, value in metrics.items()}

    def example_inputs(self, batch: Features) -> tuple[Features]:
        return (self.__typed({key: batch[key] for key in self.data_shape or batch}),)

    def batch_of(self, example_inputs: Any) -> Any:
        return example_inputs[0] if isinstance(example_inputs, tuple) else example_inputs

    def __evaluation_loss(self, outputs: Features, batch: Features) -> dict[str, Tensor]:
        try:
            return {"loss": self.regularized(self._loss(outputs, batch, **self.config))}
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            # The original never computed it here, so a port's outputs need not allow it.
            self.__scores_loss = False
            warnings.warn(
                f"There is no val_loss, since _loss fails on what _model gives in Mode.EVAL "
                f"({error!r}). Have _metrics return a 'loss' to choose another.",
                TorchportWarning,
                stacklevel=2,
            )
            return {}

    def __sample(self) -> Features | None:
        return self.__data.sample() or blank_batch(self.__prediction_spec)

    def __typed(self, batch: Features) -> Features:
        # At a precision such as "64-true", Lightning has given the batch the weights' type.
        spec = self.__spec
        if self.dtype != torch.float32:
            spec = {name: each for name, each in spec.items() if each.dtype != torch.float32}
        return as_model_inputs(batch, spec, self.device)
