"""What a TensorFlow 1 graph says of each variable: when it is used, by what, and how."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tensorboard.util.tensor_util import make_ndarray

from torchport_compat.mapping.flow import CONSTANT, INPUT, Flow, FlowValue

NodeDef = Any  # TensorBoard's message has no types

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
_VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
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
        channels_first: If the activation comes from a map, whether its channels were not last.
        partners: The other variables in that input, such as a pruning mask.
    """

    node: NodeDef
    transposed: bool
    channels_first: bool | None
    partners: tuple[str, ...]


class ForwardGraph:
    """A graph's forward pass, read in the order in which it was made."""

    def __init__(self, nodes: Sequence[NodeDef], keys: Mapping[str, str]) -> None:
        """`keys` are the checkpoint's names for the variables that it holds under other names."""
        self._keys, self._saved_nodes = keys, {key: name for name, key in keys.items()}
        self.nodes = {
            node.name: node
            for node in nodes
            if node.op not in _SAVING and not _NOT_FORWARD.search(f"/{node.name}")
        }
        self.flow = Flow()
        self.uses: dict[str, Use] = {}
        self._values: dict[str, FlowValue] = {}
        self._transposed: set[str] = set()
        self._channel_axes: dict[str, int] = {}  # 1, -1 or another, for what derives from a map
        for name, inputs in self._inputs_first():
            self._values[name] = self._visit(self.nodes[name], inputs)

    @cached_property
    def channels_first(self) -> bool:
        """Whether all its convolutions take NCHW."""
        convolutions = [n for n in self.nodes.values() if n.op.startswith(("Conv2D", "Conv3D"))]
        return bool(convolutions) and all(map(_is_channels_first, convolutions))

    @cached_property
    def pools(self) -> list[NodeDef]:
        return [node for node in self.nodes.values() if re.fullmatch("(Max|Avg)Pool(3D)?", node.op)]

    def inputs(self, node: NodeDef) -> list[NodeDef | None]:
        """The nodes that give `node` its data. None stands for one that is absent."""
        return [self.nodes.get(name) for name in _input_names(node)] or [None]

    def consumers(self, node: NodeDef) -> list[NodeDef]:
        return self._consumers.get(node.name, [])

    def writers(self, variable: str) -> list[NodeDef]:
        """The operations that update a variable: an optimizer's, or a moving average's."""
        return self._writers.get(variable, [])

    def applies(self, variable: str) -> list[NodeDef]:
        """The operations by which optimizers update a variable, in the order they were made."""
        return [node for node in self.writers(variable) if "Apply" in node.op]

    def variables_read(self, node: NodeDef) -> set[str]:
        return {v for name in _input_names(node) for v in self._values.get(name, CONSTANT).weights}

    def readers(self, variable: str) -> Iterator[tuple[NodeDef, int]]:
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

    def constants(self, node: NodeDef | None, depth: int = 8) -> set[float]:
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

    def argument(self, node: NodeDef, index: int) -> list[int]:
        """One of an operation's inputs, if it is a short constant list."""
        source = next(iter(self.inputs(node)[index:]), None)
        return _small_constant(source) if source is not None and source.op == "Const" else []

    def forget_bias(self, bias: str) -> float | None:
        """The constant that the LSTM cell with this bias adds to its forget gate."""
        if bias not in self.uses:
            return None
        node = self.uses[bias].node
        if "forget_bias" in node.attr:
            return float(node.attr["forget_bias"].f)
        for split in (n for n in self.consumers(node) if n.op == "Split"):
            for add in (n for n in self.consumers(split) if n.op in ("Add", "AddV2")):
                values = set().union(*map(self.constants, self.inputs(add)))
                if f"{split.name}:2" in add.input and len(values) == 1:
                    return values.pop()
        return None

    def in_scope(self, scope: str) -> Iterator[NodeDef]:
        return (node for name, node in self.nodes.items() if name.startswith(f"{scope}/"))

    @cached_property
    def _consumers(self) -> dict[str, list[NodeDef]]:
        consumers = defaultdict(list)
        for node in self.nodes.values():
            for name in _input_names(node):
                consumers[name].append(node)
        return consumers

    @cached_property
    def _writers(self) -> dict[str, list[NodeDef]]:
        writers = defaultdict(list)
        for node in self.nodes.values():
            is_update = "Apply" in node.op or node.op.startswith("AssignSub")
            for name in _input_names(node)[:1] if is_update else ():
                for variable in self._values.get(name, CONSTANT).weights:
                    writers[variable].append(node)
        return writers

    def _inputs_first(self) -> Iterator[tuple[str, list[str]]]:
        """Each node with its inputs, in stored order; but a loop stores its way in too late."""
        waiting = {name: _input_names(node) for name, node in self.nodes.items()}
        for first in self.nodes:
            path = [(first, waiting.pop(first))] if first in waiting else []
            while path:
                for name in path[-1][1]:
                    if name in self._values or name not in self.nodes:
                        continue
                    if self.nodes[name].op not in ("NextIteration", "RefNextIteration"):
                        if name not in waiting:
                            raise ValueError(f"{name} depends on itself")
                        path.append((name, waiting.pop(name)))
                        break
                else:
                    yield path.pop()

    def _loop_result(self, names: list[str]) -> list[str]:
        """An Exit reads a Switch, which reads a Merge of the first value and the body's result."""
        for _ in range(2):
            names = _input_names(self.nodes[names[0]]) if names and names[0] in self.nodes else []
        return names

    def _visit(self, node: NodeDef, names: list[str]) -> FlowValue:
        op = node.op
        names = self._loop_result(names) if op == "Exit" else names
        if op in _VARIABLES:
            key = self._keys.get(node.name) or re.sub(r"/part_\d+$", "", node.name)
            return FlowValue(weights=(key,))
        if _INPUTS.fullmatch(op):
            return INPUT
        if not names or _NO_DATA.fullmatch(op):
            return CONSTANT
        axes = self.argument(node, 1) if op == "Transpose" else []
        if (names[0] in self._transposed) != (axes == [1, 0]):
            self._transposed.add(node.name)
        names = names[:1] if op in _FIRST_INPUT_ONLY else names
        channel_axis = next((self._channel_axes[n] for n in names if n in self._channel_axes), None)
        self._follow_channels(node, channel_axis, axes)
        values = [self._values.get(name, CONSTANT) for name in names]
        is_layer = op in FORMS and not all(value.weights for value in values[:2])
        result = self.flow.apply(values, op, is_layer=is_layer)
        if result.node is not None:
            first = None if channel_axis is None else channel_axis != -1
            for index, (name, value) in enumerate(zip(names, values, strict=True)):
                transposed = op == "MatMul" and self._is_out_by_in(node, index, name)
                for variable in value.weights:
                    use = Use(node, transposed, first, value.weights)
                    self.uses.setdefault(variable, use)
        return result

    def _is_out_by_in(self, product: NodeDef, index: int, operand: str) -> bool:
        flag = product.attr.get("transpose_b" if index else "transpose_a")
        return (index == 0) ^ bool(flag and flag.b) ^ (operand in self._transposed)

    def _follow_channels(self, node: NodeDef, axis: int | None, permutation: list[int]) -> None:
        form = FORMS.get(node.op)
        if form in ("conv", "depthwise", "transposed"):
            self._channel_axes[node.name] = 1 if _is_channels_first(node) else -1
        elif axis is not None and permutation and axis % len(permutation) in permutation:
            moved = permutation.index(axis % len(permutation))
            self._channel_axes[node.name] = -1 if moved == len(permutation) - 1 else moved
        elif axis is not None and form is None:
            self._channel_axes[node.name] = axis


def _input_names(node: NodeDef) -> list[str]:
    return [name.partition(":")[0] for name in node.input if not name.startswith("^")]


def _is_channels_first(node: NodeDef) -> bool:
    return "data_format" in node.attr and bool(node.attr["data_format"].s.startswith(b"NC"))


def _small_constant(node: NodeDef) -> list[Any]:
    tensor = node.attr["value"].tensor
    sizes = [dim.size for dim in tensor.tensor_shape.dim]
    if len(sizes) > 1 or sum(sizes) > 8:
        return []
    try:
        array = make_ndarray(tensor)
    except (TypeError, ValueError, KeyError):
        return []
    return list(array.reshape(-1).tolist()) if array.dtype.kind in "if" else []
