"""`FrontEnd`: what the modules that users make share, beyond taking steps."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torchport.runtime import lightning_internals
from torchport.runtime.hyperparameters import named_arguments, split_plain
from torchport.runtime.module import StepModule
from torchport_compat.errors import ConfigError, TorchportWarning

LABEL_KEYS = ("labels", "label", "targets", "target", "y")


class FrontEnd(StepModule):
    """A StepModule that saves its constructor's arguments, and takes dictionaries as batches.

    Attributes:
        label_key: The entry that holds the labels of a batch that is a dictionary. By default it
            is whichever of `LABEL_KEYS` the first such batch of training or evaluation has.
    """

    label_key: str | None = None

    # Arguments that say what the module runs on, not what it computes. They are not saved.
    _run_arguments: ClassVar[tuple[str, ...]] = ()
    _needs_named_features: ClassVar[bool] = False  # a lone feature then stays in its dictionary
    _arguments: dict[str, Any]
    _unsaved_arguments: list[str]
    _absent_from_checkpoint: list[str]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        # `save_hyperparameters` would also take what a subclass passes to `super().__init__`,
        # and would pickle networks and datasets.
        module = super().__new__(cls)
        given = lightning_internals.cli_hyperparameters()
        if given is None:
            named = named_arguments(cls, args, kwargs)
            given = {name: v for name, v in named.items() if name not in cls._run_arguments}
        module._arguments, module._unsaved_arguments = split_plain(given)
        return module

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Make the module from its saved arguments, and load its weights and step.

        Arguments that are not plain data, such as a network or a function, are not saved. Give
        them again as keywords. The other options are those of Lightning's method.
        """
        module = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        absent = getattr(module, "_absent_from_checkpoint", [])
        if lost := [name for name in absent if name not in kwargs]:
            warnings.warn(
                f"{checkpoint_path} does not hold the value of {', '.join(lost)}, which was not "
                f"plain data, so the default is used. Pass {lost[0]}= to load_from_checkpoint.",
                TorchportWarning,
                stacklevel=2,
            )
        return module

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        arguments, unsaved = self._arguments, self._unsaved_arguments
        if self.hparams:  # a subclass has called save_hyperparameters, and a Trainer saves those
            arguments, unsaved = split_plain(self.hparams)
            if name := lightning_internals.hyperparameters_name(self):
                checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_NAME, name)
        if self.CHECKPOINT_HYPER_PARAMS_KEY not in checkpoint:
            checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = dict(arguments)
            checkpoint["torchport"]["unsaved_arguments"] = unsaved
        checkpoint["torchport"]["label_key"] = self.label_key

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        own = checkpoint.get("torchport", {})
        self._absent_from_checkpoint = own.get("unsaved_arguments", [])
        self.label_key = self.label_key or own.get("label_key")

    def _as_pair(self, batch: Any, *, needs_labels: bool = False) -> Any:
        """Turn a dictionary that holds labels into `(features, labels)`, and let others through.

        The features are the other entries, or the only other entry by itself. A dictionary that
        comes for prediction is features alone, unless `label_key` is known by then.
        """
        if not isinstance(batch, Mapping):
            return batch
        if self.label_key is None and (needs_labels or self._runs_with_labels()):
            found = [key for key in LABEL_KEYS if key in batch]
            self.label_key = found[0] if len(found) == 1 else None
        if needs_labels and self.label_key not in batch:
            raise ConfigError(
                "A batch must be a pair (features, labels), or a dictionary with the labels under "
                f"one of {[self.label_key] if self.label_key else list(LABEL_KEYS)}. This one has "
                f"{list(batch)}. Set the module's label_key to the entry that holds them."
            )
        if self.label_key is None:
            return batch
        features = {key: value for key, value in batch.items() if key != self.label_key}
        labels = batch.get(self.label_key)
        is_bare = len(features) == 1 and not self._needs_named_features
        return (*features.values(), labels) if is_bare else (features, labels)

    def _features_and_labels(self, batch: Any) -> tuple[Any, Any]:
        """The two parts of a batch for training or evaluation."""
        batch = self._as_pair(batch, needs_labels=True)
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
            raise ConfigError(
                f"A batch must be a pair (features, labels), not a {type(batch).__name__}{size}. "
                "Put several features or labels in a dictionary."
            )
        return batch[0], batch[1]

    def _runs_with_labels(self) -> bool:
        trainer = lightning_internals.attached_trainer(self)
        return bool(trainer and trainer.state.status == "running" and trainer.state.fn != "predict")
