"""What a TensorFlow graph says of each variable: when it is used, by what, and how."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from torchport_compat.graph import Graph, Node, Ref
from torchport_compat.graph.variables import VARIABLE_OPS
from torchport_compat.mapping.flow import CONSTANT, INPUT, Flow, FlowValue
from torchport_compat.mapping.inlining import inlined_nodes
from torchport_compat.mapping.layers import UNKNOWN_AXIS, moved_axis

FORMS = {
    "MatMul": "dense",
    "Conv2D": "conv",
    "Conv3D": "conv",
    "DepthwiseConv2dNative": "depthwise",
    "Conv2DBackpropInput": "transposed",
    "Conv3DBackpropInputV2": "transposed",
    "Gather": "embedding",
    "GatherV2": "embedding",
    "ResourceGather": "embedding",
}
_INPUTS = re.compile(r"Placeholder.*|IteratorGetNext.*|QueueDequeue.*|Parse.*Example.*")
_NO_DATA = re.compile(
    r"Assign.*|.*Apply.*|(Resource)?Scatter(?!Nd$).*|Save.*|Restore.*|.*Initialized.*|.*Summary|Assert"
    r"|(Variable)?ShapeN?|Size|Rank|(Zeros|Ones)Like|TensorArrayV\d|TensorArraySizeV\d"
)
_NOT_FORWARD = re.compile(r"/(gradients(_\d+)?|Initializer)/")
_SAVING = {"Assign", "AssignVariableOp", "VarIsInitializedOp", "RestoreV2", "SaveV2"}
_FIRST_INPUT_ONLY = {"Switch", "RefSwitch", "Reshape", "Transpose", "ExpandDims"}
_PASS_THROUGH = {"Identity", "Cast", "Enter", "RefEnter", "Switch", "RefSwitch", "ReadVariableOp"}


class Use(NamedTuple):
    """The operation at which a variable first meets an activation.

    Attributes:
        node: That operation.
        transposed: Whether a matrix is held as [out, in].
        channel_axis: If the activation comes from a map, where that had its channels.
        partners: The other variables in that input, such as a pruning mask.
    """

    node: Node
    transposed: bool
    channel_axis: int | None
    partners: tuple[str, ...]


class ForwardGraph:
    """The forward pass of the `whole` graph. Variables go by their names in the checkpoint."""

    def __init__(self, graph: Graph) -> None:
        self.whole = graph
        self._keys = {name: variable.key or name for name, variable in graph.variables.items()}
        self._saved_nodes = {key: name for name, key in self._keys.items()}
        self.nodes = {
            node.name: node
            for node in inlined_nodes(graph)
            if node.op not in _SAVING and not _NOT_FORWARD.search(f"/{node.name}")
        }
        self.flow = Flow()
        self.uses: dict[str, Use] = {}
        self._values: dict[str, FlowValue] = {}
        self._transposed: set[str] = set()
        self._channel_axes: dict[str, int] = {}  # 1, -1 or another, for what derives from a map
        self._shuffled: set[str] = set()  # maps whose axes moved in a way that is not followed
        for name, node in self.nodes.items():
            self._values[name] = self._visit(node, _input_names(node))

    @cached_property
    def channels_first(self) -> bool:
        """Whether all its convolutions take NCHW."""
        convolutions = [n for n in self.nodes.values() if n.op.startswith(("Conv2D", "Conv3D"))]
        return bool(convolutions) and all(map(_is_channels_first, convolutions))

    @cached_property
    def pools(self) -> list[Node]:
        return [node for node in self.nodes.values() if re.fullmatch("(Max|Avg)Pool(3D)?", node.op)]

    def inputs(self, node: Node) -> list[Node | None]:
        """The nodes that give `node` its data. None stands for one that is absent."""
        return [self.nodes.get(name) for name in _input_names(node)] or [None]

    def consumers(self, node: Node) -> list[Node]:
        return self._consumers.get(node.name, [])

    def writers(self, variable: str) -> list[Node]:
        """The operations that update a variable: an optimizer's, or a moving average's."""
        return self._writers.get(variable, [])

    def applies(self, variable: str) -> list[Node]:
        """The operations by which optimizers update a variable, in the order they were made."""
        return [node for node in self.writers(variable) if "Apply" in node.op]

    def variables_read(self, node: Node) -> set[str]:
        return {v for name in _input_names(node) for v in self._values.get(name, CONSTANT).weights}

    def readers(self, variable: str) -> Iterator[tuple[Node, int]]:
        """Each operation that takes a variable as it is, and as which of its inputs."""
        pending = [self._saved_nodes.get(variable, variable)]
        while pending:
            name = pending.pop()
            for node in self._consumers.get(name, ()):
                index = _input_names(node).index(name)
                if node.op not in _PASS_THROUGH:
                    yield node, index
                elif index == 0:
                    pending.append(node.name)

    def constants(self, node: Node | None, depth: int = 8) -> set[float]:
        """The values that a scalar can take, or none if it is not made of constants."""
        if node is None or not depth:
            return set()
        if node.op == "Const":
            return {float(value) for value in _small_constant(node)[:1]}
        operands = [self.constants(source, depth - 1) for source in self.inputs(node)[:2]]
        if node.op in _PASS_THROUGH and operands:
            return operands[0]
        if node.op == "Merge" and len(operands) == 2 and all(operands):
            return operands[0] | operands[1]
        if node.op == "Sub" and len(operands) == 2:
            return {a - b for a in operands[0] for b in operands[1]}
        return set()

    def argument(self, node: Node, index: int) -> list[int]:
        """One of an operation's inputs, if it is a short constant list."""
        source = next(iter(self.inputs(node)[index:]), None)
        return _small_constant(source) if source is not None and source.op == "Const" else []

    def forget_bias(self, bias: str) -> float | None:
        """The constant that the LSTM cell with this bias adds to its forget gate."""
        if bias not in self.uses:
            return None
        node = self.uses[bias].node
        if "forget_bias" in node.attrs:
            return float(node.attrs["forget_bias"])
        for split in (n for n in self.consumers(node) if n.op == "Split"):
            for add in (n for n in self.consumers(split) if n.op in ("Add", "AddV2")):
                values = set().union(*map(self.constants, self.inputs(add)))
                if Ref(split.name, 2) in add.inputs and len(values) == 1:
                    return values.pop()
        return None

    def in_scope(self, scope: str) -> Iterator[Node]:
        return (node for name, node in self.nodes.items() if name.startswith(f"{scope}/"))

    @cached_property
    def _consumers(self) -> dict[str, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes.values():
            for name in _input_names(node):
                consumers[name].append(node)
        return consumers

    @cached_property
    def _writers(self) -> dict[str, list[Node]]:
        writers = defaultdict(list)
        for node in self.nodes.values():
            is_update = "Apply" in node.op or node.op.startswith("AssignSub")
            for name in _input_names(node)[:1] if is_update else ():
                for variable in self._values.get(name, CONSTANT).weights:
                    writers[variable].append(node)
        return writers

    def _loop_result(self, names: list[str]) -> list[str]:
        """An Exit reads a Switch, which reads a Merge of the first value and the body's result."""
        for _ in range(2):
            names = _input_names(self.nodes[names[0]]) if names and names[0] in self.nodes else []
        return names

    def _visit(self, node: Node, names: list[str]) -> FlowValue:
        op = node.op
        names = self._loop_result(names) if op == "Exit" else names
        if op in VARIABLE_OPS:
            return FlowValue(weights=(self._keys.get(node.name, node.name),))
        if _INPUTS.fullmatch(op):
            return INPUT
        if not names or _NO_DATA.fullmatch(op):
            return CONSTANT
        axes = self.argument(node, 1) if op == "Transpose" else []
        if (names[0] in self._transposed) != (axes == [1, 0]):
            self._transposed.add(node.name)
        names = names[:1] if op in _FIRST_INPUT_ONLY else names
        channel_axis = next((self._channel_axes[n] for n in names if n in self._channel_axes), None)
        self._follow_channels(node, names, channel_axis, axes)
        values = [self._values.get(name, CONSTANT) for name in names]
        is_layer = op in FORMS and not all(value.weights for value in values[:2])
        result = self.flow.apply(values, op, is_layer=is_layer)
        if result.node is not None:
            for index, (name, value) in enumerate(zip(names, values, strict=True)):
                transposed = op == "MatMul" and self._is_out_by_in(node, index, name)
                for variable in value.weights:
                    use = Use(node, transposed, channel_axis, value.weights)
                    self.uses.setdefault(variable, use)
        return result

    def _is_out_by_in(self, product: Node, index: int, operand: str) -> bool:
        flag = product.attrs["transpose_b" if index else "transpose_a"]
        return (index == 0) ^ bool(flag) ^ (operand in self._transposed)

    def _follow_channels(
        self, node: Node, names: list[str], axis: int | None, permutation: list[int]
    ) -> None:
        form = FORMS.get(node.op)
        if form in ("conv", "depthwise", "transposed"):
            self._channel_axes[node.name] = 1 if _is_channels_first(node) else -1
        if form or axis is None:
            return
        is_shuffled = not self._shuffled.isdisjoint(names)
        if node.op == "Einsum" and len(names) == 1:
            before, _, after = node.attrs["equation"].partition("->")
            permutation = [before.find(c) for c in after if sorted(before) == sorted(after)]
            permutation = [] if "." in before else permutation
        if permutation:
            # A sequence that turns time-major has been flattened already.
            axis = moved_axis(axis, permutation) or axis
        elif node.op in ("Transpose", "Einsum") and "/Tensordot/" not in node.name:
            is_shuffled = True
        if is_shuffled:
            self._shuffled.add(node.name)
        self._channel_axes[node.name] = (
            UNKNOWN_AXIS if is_shuffled and node.op == "Reshape" else axis
        )


def _input_names(node: Node) -> list[str]:
    return [ref.node for ref in node.inputs]


def _is_channels_first(node: Node) -> bool:
    return bool(node.attrs.get("data_format", "").startswith("NC"))


def _small_constant(node: Node) -> list[Any]:
    array = node.attrs["value"]
    is_small = array.ndim < 2 and array.size <= 8 and array.dtype.kind in "if"
    return list(array.reshape(-1).tolist()) if is_small else []
