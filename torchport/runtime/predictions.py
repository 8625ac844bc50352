"""Predictions: batch by batch, as a module to export, and in `tf.estimator`'s form."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from torchport.data.batches import take_examples, to_numpy
from torchport.runtime.callbacks.base import notify
from torchport.runtime.xla.devices import run_pending
from torchport_compat.errors import ConfigError, suggest
from torchport_compat.torch_utils.precision import full_precision
from torchport_compat.torch_utils.state import evaluation_mode
from torchport_compat.torch_utils.trees import leaves


class PredictionPath(nn.Module):
    """A function as a module. Its parameters name an export's inputs, and `parts` its weights."""

    def __init__(self, predict: Callable[..., Any], **parts: nn.Module) -> None:
        super().__init__()
        self.forward = predict
        for name, part in parts.items():
            self.add_module(name, part)


def predict_batches(
    module: LightningModule, trainer: Trainer, batches: Iterable[Any], callbacks: list[Callback]
) -> Iterator[Any]:
    """Yield each batch's predictions on the host. `Trainer.predict` cannot pause."""
    device, precision = trainer.strategy.root_device, trainer.precision_plugin
    precision.convert_module(module)
    notify(callbacks, "on_predict_start", trainer, module)
    try:
        for index, batch in enumerate(batches):
            if module.device != device:
                module.to(device)
            batch = trainer.strategy.batch_to_device(precision.convert_input(batch))
            notify(callbacks, "on_predict_batch_start", trainer, module, batch, index)
            with full_precision(device) if precision.precision == "32-true" else nullcontext():
                with evaluation_mode(module), precision.forward_context():
                    outputs = module.predict_step(batch, index)
                run_pending(device)
            outputs = move_data_to_device(outputs, "cpu")
            notify(callbacks, "on_predict_batch_end", trainer, module, outputs, batch, index)
            yield outputs
    finally:
        if device.type != "cpu":
            module.cpu()
    notify(callbacks, "on_predict_end", trainer, module)


def estimator_predictions(
    batches: Iterable[Any], predict_keys: str | Iterable[str] | None, yield_single_examples: bool
) -> Iterator[Any]:
    """Yield NumPy predictions, only those under `predict_keys`, by example or by batch."""
    keys = [predict_keys] if isinstance(predict_keys, str) else list(predict_keys or [])
    for batch in batches:
        predictions = to_numpy(_select(batch, keys) if keys else batch)
        if not yield_single_examples:
            yield predictions
            continue
        arrays = [leaf for leaf in leaves(predictions) if isinstance(leaf, np.ndarray)]
        lengths = {array.shape[:1] for array in arrays}
        if len(lengths) != 1 or lengths == {()}:
            raise ConfigError(
                f"Predictions of shapes {[list(array.shape) for array in arrays]} cannot be split "
                "into examples. Pass yield_single_examples=False, or choose with predict_keys."
            )
        for row in range(len(arrays[0])):
            yield take_examples(predictions, row)


def _select(predictions: Any, keys: list[str]) -> dict[str, Any]:
    if not isinstance(predictions, Mapping):
        raise ConfigError("predict_keys needs predictions that are a dictionary.")
    for key in keys:
        if key not in predictions:
            hint = suggest(key, map(str, predictions))
            raise ConfigError(f"There is no prediction {key!r}, only {list(predictions)}.{hint}")
    return {key: predictions[key] for key in keys}
