"""What a lift works with: the program around it, and the making of layers."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torchport.translation.code import Code, leaves, map_leaves
from torchport.translation.identifiers import shared_start, words
from torchport.translation.inference import make
from torchport.translation.ir import Op, Program, Value
from torchport.translation.layers import Layer, Slot, Source
from torchport.translation.lowering.operands import Native
from torchport_compat.graph import Graph, Shape

# What variables are called after their part in a layer, which says nothing of the layer.
_ROLES = frozenset(
    """b beta bias biases filter filters gamma k kernel matrix mean moving table var variable
    variance w weight weights""".split()  # noqa: SIM905
)


class Context:
    """The state of the lifts.

    Attributes:
        graph: The graph as it was read.
        program: The program that the running lift is looking at.
        notes: What the user should know about the layers.
    """

    def __init__(self, graph: Graph, program: Program, fixed: Sequence[str] = ()) -> None:
        self.graph, self.program, self.fixed = graph, program, fixed
        self.notes: dict[str, None] = {}
        self.changes_evaluation = False
        self._owners: dict[Value, Layer] = {}

    def users(self, value: Value) -> list[Op]:
        """The operations that read a value."""
        return self.program.users.get(value, [])

    def is_private(self, value: Value) -> bool:
        """Whether just one operation reads a value's elements, and no function returns it."""
        users = [op for op in self.users(value) if op.kind != "Dim"]
        return len(users) == 1 and not any(value in xs for xs in self.program.results.values())

    def layer(
        self,
        constructor: Code,
        weights: Mapping[str, Source | Sequence[Source]],
        scope: str = "",
        *,
        assigns: bool = False,
    ) -> Layer | None:
        """A layer, or None if another one holds any of its variables.

        Args:
            constructor: The expression that makes it. With the same weights, it is the same layer.
            weights: What fills each of its parameters and buffers.
            scope: Its name, if not after its variables.
            assigns: Whether it takes over the program's assignments to its variables.
        """
        parts = {k: (v,) if isinstance(v, Source) else tuple(v) for k, v in weights.items()}
        values = [source.value for sources in parts.values() for source in sources]
        if not assigns and not self._assigned.isdisjoint(values):
            return None
        if owner := next((self._owners[x] for x in values if x in self._owners), None):
            return owner if (owner.constructor, owner.weights) == (constructor, parts) else None
        if len({(x.value, repr(x.steps)) for xs in parts.values() for x in xs}) < len(values):
            return None  # one variable in two parameters would train as two
        layer = Layer(scope or _scope(values, constructor), constructor, parts)
        self._owners.update(dict.fromkeys(values, layer))
        return layer

    @cached_property
    def _assigned(self) -> set[Value]:
        return {op.inputs[0] for op in self.program.ops if op.kind == "Assign"}


def expression(
    code: Any, like: Sequence[Value | tuple[str, Shape]], name: str = "", labels: Sequence[str] = ()
) -> tuple[Value, ...]:
    """The results of an operation that is just this expression.

    Args:
        code: The expression. With several results, it gives a tuple.
        like: For each result, a value of its type and shape, or those two.
        name: The node that it stands for.
        labels: What the source should call each result, or "" where any name will do.
    """
    inputs: dict[Value, int] = {}

    def slot(leaf: Any) -> Any:
        if not isinstance(leaf, Value | Native):
            return leaf
        value = leaf if isinstance(leaf, Value) else leaf.value
        return Slot(inputs.setdefault(value, len(inputs)), isinstance(leaf, Native))

    layers = [leaf for leaf in leaves(code) if isinstance(leaf, Layer)]
    attrs = {"code": map_leaves(code, slot), "layers": layers, "labels": labels}
    types = [(x.dtype, x.shape) if isinstance(x, Value) else x for x in like]
    return make("Code", inputs, attrs, name, types).outputs


def scope_beside(op: Op, kind: str) -> str:
    """A name for a layer without weights: its kind, in the scope of its node."""
    *scopes, leaf = op.name.split("/")
    inner = scopes.pop() if scopes and kind in scopes[-1].lower() else leaf
    is_told = kind in inner.lower() and not {"max", "avg"}.intersection(words(inner)[:1])
    scopes = [scope for scope in scopes if words(scope)[:1] != ["cond"]]
    return "/".join([*scopes, inner if is_told and len(words(inner)) == 1 else kind])


def _scope(values: Sequence[Value], constructor: Code) -> str:
    """Name a layer after its variables' scope, or their own names, or else its class."""
    paths = [value.op.name.split("/") for value in values]
    scopes = shared_start([path[:-1] for path in paths]) or paths[0][:-1]
    told = [word for word in words(paths[0][-1]) if word not in _ROLES]
    if any(word.strip("0123456789") not in _ROLES | {""} for word in told):
        return "/".join([*scopes, "_".join(told)])
    kind = words(constructor.template.partition("(")[0].rpartition(".")[2]) or ["layer"]
    is_whole = scopes and not told
    return "/".join(scopes if is_whole else [*scopes, re.sub(r"\dd$", "", kind[-1])])
