"""The inputs of a trainer's network, which are fewer than those of its losses."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchport.runtime.front_end import FrontEnd
from torchport_compat.torch_utils.binding import forward_signature
from torchport_compat.torch_utils.wrappers import unwrap


class ForwardInputs(NamedTuple):
    """Stands for a batch in an export. It need not hold what `make_losses` reads."""

    inputs: Any
    labels: None = None


class TrainerExporting(FrontEnd):
    """The part of `BaseTrainer` that goes between batches and the arguments of `forward`."""

    def ensure_built(self, get_batch: Callable[[], Any]) -> None:
        if not self._is_built and not isinstance(batch := get_batch(), ForwardInputs):
            super().ensure_built(lambda: batch)

    def batch_of(self, example_inputs: Any) -> Any:
        inputs, _ = super().batch_of(example_inputs)
        return ForwardInputs(inputs)

    def example_inputs(self, batch: Any) -> tuple[Any, ...]:
        """From a dictionary, the entries named like `forward`'s arguments, as edflow fed them."""
        if isinstance(batch, ForwardInputs) and isinstance(batch.inputs, Mapping):
            batch = batch.inputs
        if isinstance(batch, Mapping) and (names := self._feeds(batch)):
            return tuple(batch[name] for name in names)
        if isinstance(batch, ForwardInputs) and isinstance(batch.inputs, tuple):
            return batch.inputs
        return super().example_inputs(batch)

    def _feeds(self, batch: Mapping[str, Any]) -> list[str]:
        """The required parameters of `forward`, if the batch has an entry for each."""
        parameters = forward_signature(unwrap(self.prediction_module())).parameters.values()
        names = [each.name for each in parameters if each.default is each.empty]
        return names if all(name in batch for name in names) else []
