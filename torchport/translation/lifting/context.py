"""What a lift works with: the program around it, and the making of layers."""

import math
import re
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from typing import Any

from torchport.translation.code import Code, leaves, map_leaves
from torchport.translation.identifiers import shared_start, words
from torchport.translation.inference import make
from torchport.translation.ir import Op, Program, Value
from torchport.translation.layers import Layer, Slot, Source
from torchport.translation.lowering.operands import Native
from torchport.translation.normalize.leaves import variable
from torchport.translation.patterns import is_weight
from torchport.translation.writing.naming import is_op_name
from torchport_compat.graph import Graph, Shape
from torchport_compat.mapping.transforms import reshape

# What variables are called after their part in a layer, which says nothing of the layer.
_ROLES = frozenset(
    """alpha b beta bias biases embeddings f filter filters gamma k kernel matrix mean moving table
    var variable variance w weight weights""".split()  # noqa: SIM905
)


class Context:
    """The state of the lifts.

    Attributes:
        graph: The graph as it was read.
        program: The program that the running lift is looking at.
        notes: What the user should know about the layers.
        has_fixed_flag: Whether the user has fixed a flag such as `is_training`.
        saved_modes: The layers that follow the module's mode, with the one mode the graph has.
        cache: What lifts have worked out about the graph.
    """

    def __init__(
        self,
        graph: Graph,
        program: Program,
        has_fixed_flag: bool = False,
        apart: Container[str] = (),
    ) -> None:
        self._apart = apart
        self.graph, self.program, self.has_fixed_flag = graph, program, has_fixed_flag
        self.notes: dict[str, None] = {}
        self.saved_modes: dict[Layer, bool] = {}
        self.cache: dict[str, Any] = {}
        self._variables = {op.name: op.outputs[0] for op in program.ops if op.kind == "Variable"}
        self._owners: dict[Value, Layer] = {}

    def users(self, value: Value) -> list[Op]:
        """The operations that read a value."""
        return self.program.users.get(value, [])

    def is_private(self, value: Value) -> bool:
        """Whether just one operation reads a value's elements, and no function returns it."""
        users = [op for op in self.users(value) if op.kind != "Dim"]
        return len(users) == 1 and not any(value in xs for xs in self.program.results.values())

    def is_held(self, value: Value) -> bool:
        """Whether a layer has this variable."""
        return value in self._owners

    def variable(self, name: str) -> Value:
        """One of the graph's variables, whether or not the program reads it."""
        if name not in self._variables:
            self._variables[name] = variable(self.graph, self.graph.nodes[name])
        return self._variables[name]

    def layer(
        self,
        constructor: Code,
        weights: Mapping[str, Source | Sequence[Source]],
        scope: str = "",
        *,
        updates: tuple[str, ...] = (),
    ) -> Layer | None:
        """A layer, or None if another one holds any of its variables.

        Args:
            constructor: The expression that makes it. With the same weights, it is the same layer.
            weights: What fills each of its parameters and buffers.
            scope: Its name, if not after its variables.
            updates: The variables whose assignments it takes over.
        """
        parts = {k: (v,) if isinstance(v, Source) else tuple(v) for k, v in weights.items()}
        values = [source.value for sources in parts.values() for source in sources]
        if any(x in self._assigned and x.op.name not in updates for x in values):
            return None
        if any(x.op.name in self._apart for x in values):
            return None
        if owner := next((self._owners[x] for x in values if x in self._owners), None):
            return owner if (owner.constructor, owner.weights) == (constructor, parts) else None
        if len({(x.value, repr(x.steps)) for xs in parts.values() for x in xs}) < len(values):
            return None  # one variable in two parameters would train as two
        layer = Layer(scope or _scope(values, constructor), constructor, parts, updates)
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


def source_of(value: Value) -> Source | None:
    """The weight that a value is, maybe in another shape."""
    stored: Any = value
    while stored.kind in ("ExpandDims", "Reshape", "Squeeze"):
        stored = stored.op.inputs[0]
    shape: Any = value.shape
    if not is_weight(stored) or shape is None or None in shape:
        return None
    return Source(stored, reshape(stored.shape, shape))


def vector_source(value: Value, rank: int = 0, axis: int = 0) -> Source | None:
    """A weight as a vector. Given a rank, it must broadcast along just that axis."""
    source, shape = source_of(value), value.shape or ()
    size = math.prod(shape) if source else 0  # type: ignore[arg-type]
    if source is None or (shape and size not in shape):
        return None
    if rank and (len(shape) > rank or (size > 1 and rank - len(shape) + shape.index(size) != axis)):
        return None
    return Source(source.value, reshape(source.value.shape, (size,)))  # type: ignore[arg-type]


def scope_beside(op: Op, kind: str) -> str:
    """A name for a layer without weights: its kind, in the scope of its node."""
    *scopes, _ = op.name.split("/")
    own = (x for x in scopes if kind not in x.lower() and words(x)[:1] != ["cond"])
    return "/".join([*own, kind])


def _scope(values: Sequence[Value], constructor: Code) -> str:
    """Name a layer after its variables' scope, or their own names, or else its class."""
    paths = [value.op.name.split("/") for value in values]
    scopes = shared_start([path[:-1] for path in paths]) or paths[0][:-1]
    title = constructor.template.partition("(")[0].rpartition(".")[2].replace("PReLU", "Prelu")
    kind = re.sub(r"\dd$", "", (words(title) or ["layer"])[-1]).replace("transpose", "deconv")
    own = [word for word in words(paths[0][-1]) if word not in _ROLES]
    own = [] if values[0].kind == "Const" and is_op_name(paths[0][-1]) and scopes else own
    told = [word for word in own if word.strip("0123456789") not in _ROLES | {""}]
    if scopes and {*own} <= {*words(scopes[-1])}:
        return "/".join(scopes)
    if any(len(word) > 2 for word in told):
        kept = (word for word in words(paths[0][-1]) if word in own or word == "k")  # as in q, k, v
        return "/".join([*scopes, "_".join(kept)])
    # "w1" becomes "dense1". In "Variable_2" the number counts the biases too.
    digits = [re.sub(r"\D", "", word) for word in own if word not in told and not word.isdigit()]
    return "/".join([*scopes, "_".join([*told, kind + "".join(digits)])])
