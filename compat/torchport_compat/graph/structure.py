"""What a graph is made of."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Shape = tuple[int | None, ...] | None  # None is a free dimension, or an unknown rank


class Ref(NamedTuple):
    """A tensor: one of a node's outputs.

    Attributes:
        node: The node's name.
        output: The index of the output.

    Example:
        >>> Ref.parse("split:1") == Ref("split", 1)
        True
    """

    node: str
    output: int = 0

    @classmethod
    def parse(cls, name: str) -> "Ref":
        """Read "x:1", or "x" as "x:0"."""
        node, colon, output = name.rpartition(":")
        is_index = colon and output.isascii() and output.isdigit() and len(output) < 10
        return cls(node, int(output)) if is_index else cls(name)

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


class FunctionRef(NamedTuple):
    """An attribute that names one of the graph's functions.

    Attributes:
        name: The function's name.
        attrs: The attributes that it is called with.

    Example:
        >>> Node("call", "PartitionedCall", attrs={"f": FunctionRef("body", {})}).attrs["f"].name
        'body'
    """

    name: str
    attrs: Mapping[str, Any]


class Node(NamedTuple):
    """One operation.

    Attributes:
        name: Its name, unique in its graph or function.
        op: Its kind, such as "MatMul", or the name of a function that it calls.
        inputs: The tensors that it reads.
        controls: The nodes that run before it, and give it no data.
        attrs: Its attributes, with the defaults that the file omits. A string is a `str`, a type a
            name such as "float32", a shape a `Shape`, a tensor a read-only array, a function a
            `FunctionRef`, and a list a tuple.

    Example:
        >>> Node("y", "Relu", inputs=(Ref("x"),)).inputs[0].node
        'x'
    """

    name: str
    op: str
    inputs: tuple[Ref, ...] = ()
    controls: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = {}


class TensorSpec(NamedTuple):
    """A tensor, with the type and shape that the file declares for it.

    Attributes:
        ref: The tensor.
        dtype: Its type, or None if the file does not say.
        shape: Its shape, with None for whatever is not known.

    Example:
        >>> TensorSpec(Ref("x"), "float32", (None, 8)).shape
        (None, 8)
    """

    ref: Ref
    dtype: str | None
    shape: Shape


class Signature(NamedTuple):
    """A SavedModel's named inputs and outputs. Sparse tensors are left out.

    Attributes:
        inputs, outputs: The tensors, sorted by key.

    Example:
        >>> images = TensorSpec(Ref("x"), "float32", (None, 8, 8))
        >>> list(Signature({"images": images}, {}).inputs)
        ['images']
    """

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


class Function(NamedTuple):
    """A function of the graph's library.

    Attributes:
        name: What calls refer to it by.
        inputs: Its arguments. Each is also in `nodes`, as a Placeholder.
        outputs: The tensors that it returns.
        controls: The nodes that run for their effects.
        nodes: Its body, each node after those that it needs.
        gradient: The function that stands in for its gradient, or None.

    Example:
        >>> body = {"x": Node("x", "Placeholder"), "y": Node("y", "Relu", (Ref("x"),))}
        >>> Function("rectify", ("x",), (Ref("y"),), (), body).nodes["y"].op
        'Relu'
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[Ref, ...]
    controls: tuple[str, ...]
    nodes: dict[str, Node]
    gradient: str | None = None


class Partition(NamedTuple):
    """Where one part of a partitioned variable lies in the whole, which the checkpoint holds.

    Attributes:
        full_shape: The shape of the whole variable.
        region: The part's range along each axis.

    Example:
        >>> Partition((4,), (slice(2, 4),)).region[0].start
        2
    """

    full_shape: tuple[int, ...]
    region: tuple[slice, ...]


class Variable(NamedTuple):
    """A variable, and where its value is.

    Attributes:
        name: Its node.
        key: Its name in the checkpoint, or None if it was not saved.
        dtype: The type of its elements.
        shape: Its shape, or that of its part.
        trainable: Whether it is among the trainable variables, or None if the file does not say.
        partition: Its place under `key`, if it is a part.

    Example:
        >>> Variable("w", key="w", dtype="float32", shape=(2, 3)).partition is None
        True
    """

    name: str
    key: str | None
    dtype: str
    shape: Shape
    trainable: bool | None = None
    partition: Partition | None = None
