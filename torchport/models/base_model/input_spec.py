"""A BaseModel's `input_spec`, and holding data to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchport.data.batches import to_tensors
from torchport.models.base_model.ragged import is_ragged, row_tensors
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
        rows = to_tensors(list(values)) if is_ragged(values) else None
        for part in [values] if rows is None else [row[None] for row in rows]:
            _check_feature(part, feature, f"{where} has {name!r}", any_kind)
        if rows is None and feature.dtype is not None:
            batch[name] = values.to(feature.dtype)
    return dict(batch)


def _check_feature(values: Any, feature: Feature, what: str, any_kind: bool) -> None:
    if not feature.fits(shape := np.shape(values)):
        raise ConfigError(
            f"{what} in batches of shape {[None, *shape[1:]]}, but the model declares "
            f"{list(feature.shape or [])}. The declared shape starts with the batch axis; an "
            "example has none."
        )
    if feature.dtype is not None and not (
        isinstance(values, Tensor)
        and (any_kind or values.is_floating_point() == feature.dtype.is_floating_point)
    ):
        raise ConfigError(
            f"{what} as {getattr(values, 'dtype', type(values).__name__)}, but input_spec declares "
            f"{feature.dtype}. Convert the data, or correct input_spec."
        )


def as_model_inputs(batch: Mapping[str, Any], spec: Spec, device: torch.device) -> dict[str, Any]:
    """Give features their declared types, and make each ragged one a list of tensors."""

    def convert(values: Any, dtype: torch.dtype | None) -> Any:
        if isinstance(values, Tensor):
            return values if dtype is None else values.to(dtype)
        if isinstance(values, dict):
            return {key: convert(part, None) for key, part in values.items()}
        return row_tensors(values, device, dtype) if is_ragged(values) else values

    return {key: convert(v, spec[key].dtype if key in spec else None) for key, v in batch.items()}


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
