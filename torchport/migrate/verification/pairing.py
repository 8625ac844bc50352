"""Which of the module's tensors stands for each of TensorFlow's."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from torch import nn

from torchport.migrate.verification.activations import CapturedTensor, to_array
from torchport.migrate.verification.difference import (
    INCOMPARABLE,
    Array,
    Difference,
    arrangements,
    closest,
    difference,
    sampled_gap,
)
from torchport.migrate.verification.recording import Recorded
from torchport.migrate.verification.running import ForwardPass, leaf
from torchport_compat.errors import ConfigError, suggest

_MOST_COMPARED = 8  # of the candidates that a sample ranks highest

# TensorFlow's operations, and the torch functions that do the same job.
_COUNTERPARTS = {
    r".*Conv.*": r"conv.*",
    r"FusedBatchNorm.*": r".*_norm",
    r".*MatMul.*|Einsum": r"linear|b?mm|addmm|matmul|einsum",
    r"MaxPool.*": r"max_pool.*",
    r"AvgPool.*": r"avg_pool.*",
    r"Resize.*": r"interpolate|upsample.*",
    r"TensorArrayGatherV3|TensorListStack": r"lstm|gru|rnn_.*|stack",
    r".*Gather(V2)?": r"embedding",
    r"Relu6?|LeakyRelu|Elu|Selu|Tanh|Sigmoid|Soft.*": r".*elu6?|.*tanh|sigmoid|.*soft(max|plus)",
}


class TensorPair(NamedTuple):
    """A recorded tensor and the module's, the latter in TensorFlow's layout where that exists."""

    recorded: Recorded
    partner: str | None = None
    actual: Array | None = None
    shape: tuple[int, ...] | None = None
    source: CapturedTensor | None = None
    difference: Difference = INCOMPARABLE


def pair_outputs(
    recorded: list[Recorded], run: ForwardPass, keys: Mapping[str, str], may_move_channels: bool
) -> list[TensorPair]:
    """Pair outputs by the given keys, then by name, then in order."""
    chosen = {}
    for tensor in recorded:
        key = keys.get(
            tensor.name, tensor.name if tensor.name in run.outputs else leaf(tensor.name)
        )
        if key in run.outputs:
            chosen[tensor.name] = key
        elif tensor.name in keys:
            raise ConfigError(f"The module has no output {key!r}; it has {list(run.outputs)}.")
    unnamed = [tensor.name for tensor in recorded if tensor.name not in chosen]
    free = [key for key in run.outputs if key not in chosen.values()]
    if len(unnamed) > len(free):
        raise ConfigError(
            f"The recording has the outputs {[tensor.name for tensor in recorded]}, and the module "
            f"returns {len(run.outputs)} tensor(s). Choose among them with outputs= (--outputs)."
        )
    chosen |= zip(unnamed, free, strict=False)
    pairs = []
    for tensor in recorded:
        actual = run.outputs[chosen[tensor.name]]
        views = arrangements(actual, tensor.value.shape) if may_move_channels else []
        view = min(views, key=lambda v: difference(tensor.value, v).error, default=actual)
        made_by = (a for a in run.activations if _holds(a, actual))
        facts = view, actual.shape, next(made_by, None), difference(tensor.value, view)
        pairs.append(TensorPair(tensor, chosen[tensor.name], *facts))
    return pairs


def pair_layers(
    recorded: list[Recorded], run: ForwardPass, paths: Mapping[str, str], tolerance: float
) -> list[TensorPair]:
    """Pair intermediate tensors by the given submodules, or else by their values.

    A tensor whose values appear nowhere is paired with the likeliest culprit: the first unclaimed
    result of the same kind after those that it was computed from.
    """
    pairs = {}
    for tensor in recorded:
        candidates = run.activations
        if tensor.name in paths:
            candidates = _outputs_of(paths[tensor.name], run)
        pairs[tensor.name] = _best(tensor, candidates)
        if tensor.name in paths and pairs[tensor.name].source is None:
            pairs[tensor.name] = _pair(tensor, candidates[0])
    matched = {name for name, pair in pairs.items() if pair.difference.error <= tolerance}
    claimed = {pair.source.position for name in matched if (pair := pairs[name]).source}
    previous: tuple[str, ...] = ()
    for tensor in recorded:
        if tensor.name not in matched and tensor.name not in paths:
            earlier = [pairs[name].source for name in tensor.after or previous if name in pairs]
            start = max((source.position + 1 for source in earlier if source), default=0)
            pairs[tensor.name] = _first_differing(tensor, run.activations[start:], claimed)
        previous = (tensor.name,)
    return list(pairs.values())


def _holds(activation: CapturedTensor, output: Array) -> bool:
    value = activation.value
    return value is not None and value.shape == output.shape and bool((value == output).all())


def _holds_rows(layer: nn.Module, rows: Array) -> bool:
    if not isinstance(layer, nn.Embedding) or rows.shape[-1:] != (layer.embedding_dim,):
        return False
    table = to_array(layer.weight)
    return all(np.isclose(table, row).all(1).any() for row in rows.reshape(-1, table.shape[1]))


def _outputs_of(path: str, run: ForwardPass) -> list[CapturedTensor]:
    outputs = [activation for activation in run.activations if activation.function is None]
    if found := [activation for activation in outputs if activation.path == path]:
        return found
    hint = suggest(path, {activation.path for activation in outputs})
    raise ConfigError(f"No submodule called {path!r} returned a tensor.{hint}")


def _views(tensor: Recorded, activation: CapturedTensor) -> list[Array]:
    if activation.value is None or activation.value.size != tensor.value.size:
        return []
    return arrangements(activation.value, tensor.value.shape, loose=True)


def _pair(tensor: Recorded, source: CapturedTensor) -> TensorPair:
    views = _views(tensor, source)
    if not views:
        return TensorPair(tensor, str(source), source.value, source.shape, source)
    view = closest(tensor.value, views)
    return TensorPair(
        tensor, str(source), view, source.shape, source, difference(tensor.value, view)
    )


def _best(tensor: Recorded, candidates: list[CapturedTensor]) -> TensorPair:
    gaps = [
        (min(sampled_gap(tensor.value, view) for view in views), activation.position, activation)
        for activation in candidates
        if (views := _views(tensor, activation))
    ]
    pairs = [_pair(tensor, activation) for _, _, activation in sorted(gaps)[:_MOST_COMPARED]]
    return min(pairs, key=lambda pair: pair.difference.error, default=TensorPair(tensor))


def _first_differing(
    tensor: Recorded, later: list[CapturedTensor], claimed: Collection[int]
) -> TensorPair:
    later = [activation for activation in later if activation.position not in claimed]
    functions = next(
        (
            functions
            for op in tensor.ops
            for types, functions in _COUNTERPARTS.items()
            if re.fullmatch(types, op["type"])
        ),
        None,
    )
    kin = [a for a in later if functions and re.fullmatch(functions, a.function or "")]
    if first := next((activation for activation in kin if _views(tensor, activation)), None):
        return _pair(tensor, first)
    if any(_holds_rows(activation.layer, tensor.value) for activation in kin):
        return TensorPair(tensor)  # a feature column looks up each distinct id once
    pair = _best(tensor, later)
    return _pair(tensor, kin[0]) if kin and pair.source is None else pair
