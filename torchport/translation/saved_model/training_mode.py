"""What a model does in training, which its signature, traced for inference, leaves out.

Keras 2's configuration gives the settings. The traces with `training=True` show which layers they
apply to, since a frozen layer, or one that is called with `training=False`, does not change.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torchport.translation.lifting.moments import moving_updates
from torchport.translation.normalize.writes import Writes, nodes_within
from torchport.translation.saved_model.calls import open_trace
from torchport.translation.saved_model.scopes import Scopes, unused
from torchport_compat.graph import Graph, Node, Ref
from torchport_compat.graph.object_info import Objects, SavedLayer, TrainingMode
from torchport_compat.printing import listed

_RANDOM = ("Random", "StatelessRandom", "TruncatedNormal", "StatelessTruncatedNormal")
_DROPOUTS = {"Dropout": 0, "SpatialDropout1D": 1, "SpatialDropout2D": 2, "SpatialDropout3D": 3}
_RATES = ("dropout", "recurrent_dropout")
_KERAS_3 = (
    "Keras 3 exports only inference, so model.py has no dropout, and its batch norms have the "
    "default momentum. To train it, translate the .keras file."
)


@dataclass
class _Traced:
    """What the traces for training show. Variables go by their keys in the checkpoint."""

    paths: list[str] = field(default_factory=list)
    random: list[str] = field(default_factory=list)
    read: set[str | None] = field(default_factory=set)
    written: set[str | None] = field(default_factory=set)
    momenta: dict[str | None, float] = field(default_factory=dict)

    def draws_in(self, layer: str) -> bool:
        """Whether a layer draws random numbers. One that no trace covers is taken to."""
        is_covered = any(_is_in(layer, path) for path in self.paths)
        return not is_covered or any(_is_in(name, layer) for name in self.random)


def with_training_mode(flat: Graph, whole: Graph, objects: Objects) -> Graph:
    """`flat`, with its dropouts put back, and with what its other layers do in training."""
    traced = _trace_training(whole, objects)
    active = {path: x for path, x in objects.layers.items() if path and traced.draws_in(path)}
    nodes, handled = _with_dropouts(flat, active)
    handled |= {path for path, x in active.items() if x.config.get("rate") == 0}
    recurrent = dict(_recurrent_dropouts(flat, active, handled))
    handled |= {_owner(name, objects.layers, "units", "go_backwards") for name in recurrent}
    # A layer without ops leaves no trace, so only the whole model's noise can be told.
    is_whole = {x.key for x in flat.variables.values()} >= traced.read - traced.written
    lost = [
        _owner(name, objects.layers) or name.rpartition("/")[0] or name
        for name in traced.random
        if not any(_is_in(name, path) for path in handled)
    ]
    # Some versions of these draw in Python, once, as they are traced.
    lost += [path for path, layer in objects.layers.items() if layer.kind.startswith("Random")]
    kept = [*_random_nodes(flat)]
    lost = [x for x in dict.fromkeys(lost) if is_whole and not any(_is_in(y, x) for y in kept)]
    warning = (
        f"In training, the model also draws random numbers in {listed(lost)}. The translation "
        "does there what inference did, so add that dropout or noise to model.py before you train."
    )
    mode = TrainingMode(
        dict(_momenta(flat, objects, traced)),
        recurrent,
        notes=(_KERAS_3,) * objects.is_keras_3,
        warnings=(warning,) * bool(lost),
    )
    return replace(flat, nodes=nodes, training_mode=mode)


def _is_in(name: str, scope: str) -> bool:
    return not scope or f"{name}/".startswith(f"{scope}/")


def _owner(name: str, layers: Mapping[str, SavedLayer], *settings: str) -> str:
    """The path of the innermost layer around a node that has these settings, or ""."""
    while name and not (name in layers and all(x in layers[name].config for x in settings)):
        name = name.rpartition("/")[0]
    return name


def _random_nodes(graph: Graph) -> Iterator[str]:
    for node in graph.nodes.values():
        if any(inner.op.startswith(_RANDOM) for inner in nodes_within(graph, node)):
            yield node.name


def _trace_training(whole: Graph, objects: Objects) -> _Traced:
    traced, scopes = _Traced(), Scopes(objects)
    for (path, name), traces in objects.functions.items():  # the outermost come first
        trace = next((trace for trace in traces if trace.is_training), None)
        if name != "__call__" or trace is None or any(_is_in(path, x) for x in traced.paths):
            continue
        graph = open_trace(whole, scopes, name, trace, path)
        keys, writes = {name: x.key for name, x in graph.variables.items()}, Writes(graph)
        traced.paths.append(path)
        traced.random += _random_nodes(graph)
        traced.read.update(keys.values())
        traced.momenta |= {keys[x.variable]: x.momentum for x in moving_updates(graph)}
        for node in graph.nodes.values():
            traced.written.update(keys.get(node.inputs[n].node, "") for n in writes.of(node))
            if (
                node.op.startswith("FusedBatchNorm")
                and node.attrs.get("exponential_avg_factor", 1) < 1
            ):
                reads = (graph.nodes[ref.node].inputs for ref in node.inputs[3:4])
                momentum = round(1 - node.attrs["exponential_avg_factor"], 7)
                traced.momenta |= {keys.get(x.node, ""): momentum for refs in reads for x in refs}
    return traced


def _momenta(flat: Graph, objects: Objects, traced: _Traced) -> Iterator[tuple[str, float | None]]:
    for name, variable in flat.variables.items():
        scope, _, leaf = name.rpartition("/")
        if leaf != "moving_mean":
            continue
        config = objects.layers[scope].config if scope in objects.layers else {}
        affine = (flat.variables.get(f"{scope}/{part}") for part in ("gamma", "beta"))
        if variable.key in traced.read:
            is_frozen = variable.key not in traced.written
        else:
            is_frozen = any(x is not None and x.trainable is False for x in affine)
        momentum = _share(config.get("momentum")) or traced.momenta.get(variable.key)
        if is_frozen or momentum:
            yield name, None if is_frozen else momentum


def _share(setting: Any) -> float:
    """A setting that lies between 0 and 1, or else 0."""
    return setting if type(setting) is float and 0 < setting < 1 else 0.0


def _with_dropouts(
    flat: Graph, layers: Mapping[str, SavedLayer]
) -> tuple[dict[str, Node], set[str]]:
    """The nodes with a `Dropout` where inference has its stand-in, and the layers that got one."""
    nodes: dict[str, Node] = {}
    handled = set()

    def add(scope: str, op: str, *inputs: Ref, **attrs: Any) -> Ref:
        name = unused(unused(f"{scope}/{op}", flat.nodes, len(nodes)), nodes)
        nodes[name] = Node(name, op, inputs, (), attrs)
        return Ref(name)

    def constant(scope: str, value: Any, dtype: str) -> Ref:
        return add(scope, "Const", value=np.array(value, dtype), dtype=dtype)

    for node in flat.nodes.values():
        scope = node.name.rpartition("/")[0]
        if scope in layers and (rate := _dropout_rate(node, layers[scope])):
            x = node.inputs[0]
            inputs = [x, constant(scope, rate, "float32")]
            if (sizes := _mask_sizes(layers[scope])) is not None:
                shape = add(scope, "Shape", x, T="float32", out_type="int32")
                own = add(scope, "Unpack", shape, T="int32", num=len(sizes), axis=0).node
                parts = [
                    constant(scope, n, "int32") if n else Ref(own, i) for i, n in enumerate(sizes)
                ]
                inputs.append(add(scope, "Pack", *parts, T="int32", N=len(sizes), axis=0))
            node = Node(node.name, "Dropout", tuple(inputs), (), {"always": False})
            handled.add(scope)
        nodes[node.name] = node
    return nodes, handled


def _dropout_rate(node: Node, layer: SavedLayer) -> float:
    """The rate of the dropout that a node stands for in inference, or 0."""
    if node.attrs.get("T") != "float32":
        return 0.0
    scope = node.name.rpartition("/")[0]
    if node.op == "Identity" and layer.kind in _DROPOUTS:
        is_first = not _is_in(node.inputs[0].node, scope)
        return _share(layer.config.get("rate")) * is_first
    # An LSTM or a GRU that cuDNN could run drops out its whole input, before the loop.
    is_masking = node.op == "Mul" and "ones_like" in node.inputs[1].node.rpartition("/")[2]
    if is_masking and layer.kind in ("LSTM", "GRU") and not layer.config.get("unroll"):
        return _share(layer.config.get("dropout"))
    return 0.0


def _mask_sizes(layer: SavedLayer) -> list[int] | None:
    """The shape of a mask that is shared along some axes, with 0 for the input's size."""
    if space := _DROPOUTS.get(layer.kind):
        is_first = layer.config.get("data_format") == "channels_first"
        return [0, 0, *[1] * space] if is_first else [0, *[1] * space, 0]
    given = layer.config.get("noise_shape")
    return [n if type(n) is int else 0 for n in given] if isinstance(given, list) else None


def _recurrent_dropouts(
    flat: Graph, layers: Mapping[str, SavedLayer], handled: set[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The arguments of `nn.RNN` for each recurrent kernel whose cell drops out."""
    for name in (name for name in flat.variables if name.endswith("/recurrent_kernel")):
        path = _owner(name, layers, "units", "go_backwards")
        config = layers[path].config if path and path not in handled else {}
        if rates := {key: _share(config.get(key)) for key in _RATES if _share(config.get(key))}:
            yield (
                name,
                rates | ({"shared_dropout": True} if config.get("implementation") == 2 else {}),
            )
