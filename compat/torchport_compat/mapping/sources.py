"""A checkpoint's weights, described as layers."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torchport_compat.mapping.checkpoint_metadata import CheckpointMetadata
from torchport_compat.mapping.forward_graph import FORMS
from torchport_compat.mapping.grouping import TensorGroup, group_tensors
from torchport_compat.mapping.keras_flow import keras_flow
from torchport_compat.mapping.layers import UNKNOWN_AXIS, Layer, LayerKind, Port
from torchport_compat.mapping.names import NameParts, split_role, token_order, tokens
from torchport_compat.mapping.recurrent import recurrent_layers
from torchport_compat.mapping.transforms import TRANSPOSE, Shape, permute, reshape

_NORM_ROLES = ("scale", "bias", "mean", "variance")
_NORM_LEAVES = ("gamma", "beta", "moving_mean", "moving_variance")
_BATCH_NORM_OPERANDS = dict(zip(("mul", "sub", "mul_2", "add"), _NORM_LEAVES, strict=True))
_MOMENTS: dict[NameParts, str] = {
    ("moments", "Squeeze"): "moving_mean",
    ("moments", "Squeeze_1"): "moving_variance",
}
_STORED_KEY = re.compile(r"(^|/)(layer(_with_weights)?-\d|(_operations|_?layers|variables)/)")
_TRAITS = {
    "transposed": {"transpose", "transposed", "deconv", "deconv2d", "deconvolution"},
    "depthwise": {"depthwise"},
    "embedding": {"embedding", "embeddings", "embed"},
}


def source_layers(shapes: Mapping[str, Shape], metadata: CheckpointMetadata) -> list[Layer]:
    """Describe the variables in `shapes` as layers, in the natural order of their names."""
    paths = {name: metadata.path(name) for name in shapes}
    paths |= {  # Sonnet keeps each statistic in an object of its own
        name: path[:-1]
        for name, path in paths.items()
        if path[-2:] in (("moving_mean", "average"), ("moving_variance", "average"))
    }
    paths |= _name_positional(paths, shapes, metadata) | _name_averaged_moments(paths)
    paths |= _name_by_use(paths, metadata)
    used = metadata.graph.flow.first_use if metadata.graph else metadata.order

    def order(name: str) -> tuple[float, Any]:
        return used.get(name, math.inf), token_order(paths[name][-1])

    layers, groups = recurrent_layers(group_tensors(paths, shapes, order), shapes, metadata)
    for group in groups:
        layers += _layers_of(group, shapes, metadata)
    channels_first = metadata.channels_first or any(layer.channels_first for layer in layers)
    for layer in layers:
        first = layer.ports[0].name
        if not layer.path or layer.path != paths[first][:-1][: len(layer.path)]:
            layer.name = first  # it has no scope to itself
        if first in metadata.aliases:
            layer.aliases = (metadata.aliases[first][:-1],)
            own = "/".join(metadata.aliases[first][: None if layer.name == first else -1])
            if _STORED_KEY.search(layer.name) and not f"/{layer.name}".endswith(f"/{own}"):
                layer.own_name = own
        words = set(tokens("/".join([*paths[first], *metadata.aliases.get(first, ())])))
        if not {"bw", "backward", "reverse"}.isdisjoint(words):
            layer.traits |= {"backward"}
        hints = {trait for trait, clues in _TRAITS.items() if clues & words}
        layer.traits |= {layer.form} if layer.form else hints
        axis = metadata.channel_axis(first)
        layer.channels_first = channels_first if axis is None else axis not in (-1, UNKNOWN_AXIS)
        # Between other axes they stay as stored. Only a translation can show that to be right.
        is_between = axis not in (None, 1, -1) and not metadata.is_tf1
        layer.unknown_flatten = is_between or axis == UNKNOWN_AXIS
        layer.is_from_objects = not metadata.is_tf1
        layer.unordered_in = metadata.unordered_in.get(first)
    _place(layers, metadata)
    return sorted(layers, key=lambda layer: token_order("/".join(layer.path)))


def _place(layers: list[Layer], metadata: CheckpointMetadata) -> None:
    """Say when each layer runs, and what feeds it. Those that do not run come last."""
    flow = metadata.graph.flow if metadata.graph else None
    if metadata.keras_model:
        flow = keras_flow(metadata.keras_model, metadata.keras_layers, layers)
    if flow:
        flow.place(layers)
    for layer in layers:
        if layer.position is None and (first := layer.ports[0].name) in metadata.order:
            layer.position = len(flow.first_use if flow else ()) + metadata.order[first]


def _name_positional(
    paths: Mapping[str, NameParts], shapes: Mapping[str, Shape], metadata: CheckpointMetadata
) -> dict[str, NameParts]:
    """Name the variables that a `.keras` file only numbers: `dense/vars/0`, `dense/vars/1`."""
    layers = defaultdict(list)
    for name, path in paths.items():
        if len(path) > 1 and path[-2] == "vars" and re.fullmatch("[0-9]+", path[-1]):
            layers[path[:-2]].append(name)
    named: dict[str, NameParts] = {}
    for scope, names in layers.items():
        names.sort(key=token_order)
        leaves = _positional_leaves(scope, [shapes[n] for n in names], metadata.config(names[0]))
        named |= {name: (*scope, leaf) for name, leaf in zip(names, leaves, strict=False)}
    return named


def _positional_leaves(
    scope: NameParts, shapes: list[Shape], config: Mapping[str, Any]
) -> list[str]:
    first, second = shapes[0], shapes[1] if len(shapes) > 1 else ()
    words = tokens(scope[-1]) if scope else ()
    if len(first) == 1:
        if len(shapes) == 4:
            return list(_NORM_LEAVES)
        if "batch" in words and len(shapes) == 2:
            return list(_NORM_LEAVES[2:])
        if "center" not in config and len(shapes) != 2:
            return []  # gamma or beta is absent, and nothing says which
        absent = {"gamma": not config.get("scale", True), "beta": not config.get("center", True)}
        return [leaf for leaf in _NORM_LEAVES if not absent.get(leaf)]
    if len(first) == len(second) == 2 and first[1] == second[1]:
        return ["kernel", "recurrent_kernel", "bias"]
    if len(first) == len(second) > 2:
        return ["depthwise_kernel", "pointwise_kernel", "bias"]
    return ["depthwise_kernel" if "depthwise" in words else "kernel", "bias"]


def _name_by_use(
    paths: Mapping[str, NameParts], metadata: CheckpointMetadata
) -> dict[str, NameParts]:
    """Name the variables of a batch norm that was put together by hand, after its operation."""
    norms: dict[str, dict[str, str]] = defaultdict(dict)
    unnamed = {name for name, path in paths.items() if split_role(path[-1])[0] is None}
    for name in paths if unnamed else ():
        for node, index in metadata.graph.readers(name) if metadata.graph else ():
            scope, _, operation = node.name.rpartition("/")
            if node.op.startswith("FusedBatchNorm") and 1 <= index <= 4:
                norms[node.name][name] = _NORM_LEAVES[index - 1]
            elif re.search(r"batchnorm(_\d+)?$", scope) and operation in _BATCH_NORM_OPERANDS:
                norms[scope][name] = _BATCH_NORM_OPERANDS[operation]
    # Training and evaluation may each have an operation. Only the second takes all four.
    return {
        name: (*scope.split("/"), leaf)
        for scope in sorted(norms, key=lambda scope: len(norms[scope]))
        if not unnamed.isdisjoint(norms[scope])
        for name, leaf in norms[scope].items()
    }


def _name_averaged_moments(paths: Mapping[str, NameParts]) -> dict[str, NameParts]:
    """Name the moving averages of `tf.nn.moments`, and put them beside their gamma and beta.

    Their names repeat the scope: `bn/bn_1/moments/Squeeze` belongs to `bn_1/beta`.
    """
    norms = {path[:-1] for path in paths.values() if split_role(path[-1])[0] in ("scale", "bias")}
    named = {}
    for name, path in paths.items():
        if name.endswith("/ExponentialMovingAverage") and path[-2:] in _MOMENTS:
            scopes = (path[start:-2] for start in range(len(path) - 1))
            if (scope := next((s for s in scopes if s in norms), None)) is not None:
                named[name] = (*scope, _MOMENTS[path[-2:]])
    return named


def _layers_of(
    group: TensorGroup, shapes: Mapping[str, Shape], metadata: CheckpointMetadata
) -> Iterator[Layer]:
    tensors, name = dict(group.tensors), "/".join(group.path)
    if group.kind in (LayerKind.NORM, LayerKind.TENSOR):
        roles = sorted(tensors, key=lambda role: (*_NORM_ROLES, "").index(role))
        ports = [Port(tensors[role], role, shapes[tensors[role]]) for role in roles]
        yield Layer(name, group.path, group.kind, ports)
        return
    # A separable convolution is two layers, and its bias belongs to the second.
    kernels = [r for r in ("depthwise", "recurrent", "kernel", "pointwise") if r in tensors]
    for role in kernels:
        path = (*group.path, role) if len(kernels) > 1 else group.path
        bias = tensors.get("bias") if role == kernels[-1] else None
        layer = Layer("/".join(path), path, LayerKind.KERNEL, [])
        _add_kernel(layer, tensors[role], bias, shapes, metadata)
        layer.form = "depthwise" if role == "depthwise" else layer.form
        yield layer


def _add_kernel(
    layer: Layer,
    kernel: str,
    bias: str | None,
    shapes: Mapping[str, Shape],
    metadata: CheckpointMetadata,
) -> None:
    shape, bias_shape = shapes[kernel], shapes[bias] if bias else ()
    use = metadata.graph.uses.get(kernel) if metadata.graph else None
    layer.form = FORMS.get(use.node.op) if use else None
    names = "/".join([*layer.path[-1:], *metadata.aliases.get(kernel, ())[-2:]])
    if re.search(r"conv\dd_transpose", names, re.IGNORECASE) and len(shape) > 2:
        layer.form = layer.form or "transposed"
    leaf = metadata.path(kernel)[-1]
    port = Port(kernel, "kernel", shape)
    if len(shape) == 2:
        fits_rows = bias_shape == shape[:1] and (shape[0] != shape[1] or leaf == "output_weights")
        if use.transposed if use and layer.form else fits_rows and leaf != "kernel":
            port = Port(kernel, "kernel", shape[::-1], (TRANSPOSE,))
    elif len(shape) == 3 and not (use and metadata.is_tf1) and _is_attention(layer.path):
        # Keras keeps the heads as an axis of their own.
        is_output = "output" in tokens(layer.path[-1])
        flat = (math.prod(shape[: 1 + is_output]), math.prod(shape[1 + is_output :]))
        port = Port(kernel, "kernel", flat, reshape(shape, flat))
    elif len(shape) == 4 and not use and _is_theano(leaf, shape, bias_shape):
        port = Port(kernel, "kernel", (*shape[2:], shape[1], shape[0]), permute([2, 3, 1, 0]))
        layer.channels_first, layer.traits = True, frozenset({"theano"})
    layer.ports.append(port)
    if bias:
        flat_bias = (math.prod(bias_shape),)
        layer.ports.append(Port(bias, "bias", flat_bias, reshape(bias_shape, flat_bias)))


def _is_attention(path: NameParts) -> bool:
    pattern = "_?(query|key|value|output)_dense|query|key|value|attention_output"
    return bool(path) and re.fullmatch(pattern, path[-1]) is not None


def _is_theano(leaf: str, shape: Shape, bias: Shape) -> bool:
    """Whether a kernel is [out, in, height, width], as Keras 1 could store it."""
    return leaf.endswith("_W") and bias == shape[:1] and shape[0] != shape[-1]
