"""What TensorFlow declares about each op: its arguments, its outputs' types and its defaults."""

from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from tensorboard.compat.proto.op_def_pb2 import OpList

from torchport_compat.graph.attributes import decode, decode_dtype
from torchport_compat.graph.limits import MAX_OUTPUTS
from torchport_compat.graph.structure import Node


@cache
def _stock_ops() -> dict[str, Any]:
    # Written by tools/record/op_signatures.py.
    data = files("torchport_compat.graph").joinpath("op_signatures.pb").read_bytes()
    return {op.name: op for op in OpList.FromString(data).op}


def input_names(op: str) -> tuple[str, ...]:
    """TensorFlow's names for the arguments of a stock op, such as ("var", "alpha", "delta")."""
    definition = _stock_ops().get(op)
    return tuple(argument.name for argument in definition.input_arg) if definition else ()


def stock_op_names() -> set[str]:
    """The ops that TensorFlow 1.15 or 2 has."""
    return set(_stock_ops())


def is_stateful(op: str) -> bool:
    """Whether a stock op has effects or draws random numbers, so that it cannot be folded."""
    definition = _stock_ops().get(op)
    return definition is not None and (
        definition.is_stateful or any(argument.is_ref for argument in definition.input_arg)
    )


class Declaration(NamedTuple):
    """What an op asks of its nodes.

    Attributes:
        defaults: The values of the attributes that a node may omit.
        kinds: The type of each attribute, such as "int" or "list(shape)".
        inputs: How many inputs it takes, or None if that varies.
    """

    defaults: Mapping[str, Any]
    kinds: Mapping[str, str]
    inputs: int | None


class Registry:
    """The stock ops, with those that a file declares: its custom ops and its functions."""

    def __init__(self, declared: Iterable[Any] = ()) -> None:
        self._ops = {op.name: op for op in declared} | _stock_ops()
        self._declarations: dict[str, Declaration] = {}

    def declaration(self, op: str) -> Declaration:
        if op not in self._ops:
            return Declaration({}, {}, None)
        if op not in self._declarations:
            attrs, arguments = self._ops[op].attr, self._ops[op].input_arg
            varies = any(argument.number_attr or argument.type_list_attr for argument in arguments)
            self._declarations[op] = Declaration(
                {a.name: decode(a.default_value) for a in attrs if a.HasField("default_value")},
                {"_output_shapes": "list(shape)", **{a.name: a.type for a in attrs}},
                None if varies else len(arguments),
            )
        return self._declarations[op]

    def output_dtypes(self, node: Node) -> tuple[str, ...] | None:
        """The type of each of a node's outputs, or None if its op is unknown."""
        if node.op not in self._ops:
            return None
        return tuple(t for output in self._ops[node.op].output_arg for t in _dtypes(output, node))

    def first_output(self, node: Node, name: str) -> int:
        """The index at which a named output begins. Inside functions, outputs go by name."""
        index = 0
        for output in self._ops[node.op].output_arg if node.op in self._ops else ():
            if output.name == name:
                return index
            index += len(_dtypes(output, node))
        return 0  # of an unknown op, which nothing can translate


def _dtypes(output: Any, node: Node) -> tuple[str, ...]:
    if output.type_list_attr:
        return tuple(node.attrs[output.type_list_attr] or ())
    dtype = node.attrs[output.type_attr] if output.type_attr else decode_dtype(output.type)
    count = node.attrs[output.number_attr] if output.number_attr else 1
    return (dtype,) * (min(count, MAX_OUTPUTS) if isinstance(count, int) else 1)
