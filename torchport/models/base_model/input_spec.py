"""A BaseModel's `input_spec`, and holding data to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchport.data.batches import to_tensors
from torchport_compat.errors import ConfigError, suggest

Shape = Sequence[int | None] | None


@dataclass(frozen=True)
class Feature:
    """One input. Its shape starts with the batch axis, and None leaves a size open."""

    shape: Shape = None
    dtype: torch.dtype | None = None

    def fits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            wanted in (None, -1, size)
            for wanted, size in zip(self.shape[1:], shape[1:], strict=True)
        )


Spec = Mapping[str, Feature]


def read_spec(input_spec: Mapping[str, Any]) -> dict[str, Feature]:
    """Parse `{"image": {"shape": [None, 28, 28], "type": torch.float32}}`."""
    spec = {}
    for name, entry in input_spec.items():
        if not isinstance(entry, Mapping) or entry.keys() - {"shape", "type"}:
            raise ConfigError(
                f"input_spec[{name!r}] must be a dictionary of 'shape' and 'type', not {entry!r}."
            )
        spec[name] = Feature(entry.get("shape"), _dtype(name, entry.get("type")))
    return spec


def with_shapes(spec: Spec, data_shape: Mapping[str, Shape]) -> dict[str, Feature]:
    """The features that `data_shape` names, with its shapes."""
    for name in data_shape:
        if spec and name not in spec:
            raise ConfigError(
                f"data_shape names {name!r}, which input_spec does not.{suggest(name, spec)}"
            )
    return {
        name: replace(spec.get(name, Feature()), shape=shape) for name, shape in data_shape.items()
    }


def conform(batch: Any, spec: Spec, where: str, *, any_kind: bool = False) -> dict[str, Any]:
    """Check a batch, and give its features their declared types.

    Args:
        where: What the batch is from, for messages.
        any_kind: Also convert between integers and floats, as feeding a placeholder did.
    """
    require_dictionary(batch, where)
    doubles = {
        name: torch.tensor(batch[name])  # or they would pass through single precision
        for name, feature in spec.items()
        if feature.dtype == torch.float64 and isinstance(batch.get(name), np.ndarray)
    }
    batch = to_tensors({**batch, **doubles})
    for name, feature in spec.items():
        if name not in batch:
            raise ConfigError(
                f"{where} has no {name!r}, which the model needs; it has {list(batch)}."
                f"{suggest(name, batch)}"
            )
        values = batch[name]
        if not feature.fits(shape := np.shape(values)):
            raise ConfigError(
                f"{where} has {name!r} in batches of shape {[None, *shape[1:]]}, but the model "
                f"declares {list(feature.shape or [])}. The declared shape starts with the batch "
                "axis; an example has none."
            )
        if feature.dtype is None or values.dtype == feature.dtype:
            continue
        if not isinstance(values, Tensor) or not (
            any_kind or values.is_floating_point() == feature.dtype.is_floating_point
        ):
            raise ConfigError(
                f"{where} has {name!r} as {values.dtype}, but input_spec declares "
                f"{feature.dtype}. Convert the data, or correct input_spec."
            )
        batch[name] = values.to(feature.dtype)
    return dict(batch)


def with_declared_types(batch: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    """The quick part of `conform`, for batches that a loader has made itself."""
    return {
        name: values.to(dtype)
        if isinstance(values, Tensor) and name in spec and (dtype := spec[name].dtype)
        else values
        for name, values in batch.items()
    }


def require_dictionary(example: object, where: str) -> None:
    if not isinstance(example, Mapping):
        raise ConfigError(
            f"{where} must give dictionaries of features, such as {{'image': ..., 'label': ...}}, "
            f"not a {type(example).__name__}."
        )


def blank_batch(spec: Spec) -> dict[str, Tensor] | None:
    """A batch of zeros, if every size is declared."""
    batch = {}
    for name, feature in spec.items():
        sizes = [size for size in (feature.shape or [])[1:] if size is not None and size >= 0]
        if feature.shape is None or len(sizes) != len(feature.shape) - 1:
            return None
        batch[name] = torch.zeros(1, *sizes, dtype=feature.dtype)
    return batch or None


def _dtype(name: str, given: Any) -> torch.dtype | None:
    if given is None or isinstance(given, torch.dtype):
        return given
    if given is float:
        return torch.get_default_dtype()
    try:
        kind = np.dtype(np.str_ if given == "string" else given)
    except TypeError:
        raise ConfigError(
            f"input_spec[{name!r}] has the type {given!r}. Use one such as torch.float32."
        ) from None
    return None if kind.kind in "SUO" else torch.from_numpy(np.zeros(0, kind)).dtype
