"""Which layer feeds which, worked out alike for a TensorFlow graph and for a run of the module."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

from torchport_compat.mapping.layers import Layer, LayerKind


class FlowValue(NamedTuple):
    """An activation (`node` is set), a function of `weights` alone, or a constant (neither)."""

    node: int | None = None
    weights: tuple[str, ...] = ()


CONSTANT = FlowValue()
INPUT = FlowValue(node=0)

# TensorFlow and torch call these alike.
_ACTIVATIONS = frozenset({"elu", "exp", "relu", "sigmoid", "softplus", "tanh"})


class Flow:
    """The operations at which weights meet activations, or activations meet each other."""

    def __init__(self) -> None:
        self._nodes: list[tuple[tuple[int, ...], tuple[str, ...]]] = [((), ())]
        self._activations: dict[int | None, str] = {}
        self.first_use: dict[str, int] = {}

    def apply(
        self, inputs: Sequence[FlowValue], operation: str, *, is_layer: bool = False
    ) -> FlowValue:
        """Note one operation and return its output.

        Args:
            inputs: Its operands.
            operation: Its name, on either side.
            is_layer: Whether it is a product or a look-up, which uses its weights even where the
                other operand is a constant.
        """
        if len(inputs) == 1:
            if (function := operation.lower().rstrip("_")) in _ACTIVATIONS:
                self._activations.setdefault(inputs[0].node, function)
            return inputs[0]
        nodes = tuple({value.node: None for value in inputs if value.node is not None})
        weights = tuple({name: None for value in inputs for name in value.weights})
        if not nodes and not (is_layer and weights and CONSTANT in inputs):
            return FlowValue(weights=weights)
        if len(nodes) == 1 and not weights:
            return FlowValue(nodes[0])
        for name in weights:
            self.first_use.setdefault(name, len(self.first_use))
        self._nodes.append((nodes, weights))
        return FlowValue(len(self._nodes) - 1)

    def side_by_side(self, layers: Sequence[Layer]) -> list[tuple[Layer, Layer]]:
        """The neighbours in `layers`, which come in run order, that lie on different branches."""
        ran = {layer: name for layer in layers if (name := layer.ports[0].name) in self.first_use}
        return [
            (a, b)
            for a, b in pairwise(ran)
            if not self._upstream[ran[b]] >> self.first_use[ran[a]] & 1
        ]

    @cached_property
    def _upstream(self) -> dict[str, int]:
        """For each weight, a bit for every weight that leads to its first use."""
        reached: list[int] = []
        found: dict[str, int] = {}
        for nodes, weights in self._nodes:
            own = [1 << self.first_use[name] for name in weights]
            reached.append(reduce(or_, [*own, *(reached[node] for node in nodes)], 0))
            found |= {name: reached[-1] for name in weights if name not in found}
        return found

    def place(self, layers: Iterable[Layer]) -> None:
        """Set the position, the parents and the activation of each layer that took part."""
        owners = defaultdict(list)
        for layer in layers:
            uses = [self.first_use[p.name] for p in layer.ports if p.name in self.first_use]
            layer.position = min(uses, default=None)
            for port in layer.ports if layer.kind is not LayerKind.TENSOR else ():
                owners[port.name].append(layer)

        # Where paths meet, only the longest counts. That holds in whichever order they were run,
        # and keeps a residual stream from making every layer a parent of every later one.
        depths: dict[Layer, int] = {}
        nearest: list[tuple[Layer, ...]] = []
        for index, (nodes, weights) in enumerate(self._nodes):
            upstream = _deepest([layer for node in nodes for layer in nearest[node]], depths)
            used = [layer for name in weights for layer in owners.get(name, ())]
            for layer in used:
                if layer.kind is LayerKind.KERNEL:
                    layer.activation = self._activations.get(index)
                if layer not in depths:
                    layer.parents = upstream
                    depths[layer] = depths[upstream[0]] + 1 if upstream else 0
            nearest.append(tuple(dict.fromkeys(used)) or upstream)


def _deepest(layers: list[Layer], depths: dict[Layer, int]) -> tuple[Layer, ...]:
    depth = max((depths[layer] for layer in layers), default=0)
    return tuple({layer: None for layer in layers if depths[layer] == depth})
