"""What the stages pass to each other: an immutable, flat graph of operations.

Branches and loops need no blocks. `If` chooses between two values, and a loop's body is whatever
lies between its `Loop` and its `While`. The writer works out the nesting.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchport_compat.errors import CheckpointError, printable
from torchport_compat.graph import Ref, Shape

FORWARD = "forward"
MAX_DEPTH = 64  # of branches, loops and calls in one another
# What code raises that expects of a node what TensorFlow would have checked.
MALFORMED = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError)
LONGEST_LITERAL = 8  # a longer constant is stored with the weights


@dataclass(frozen=True)
class Request:
    """Which part of a graph to translate.

    Attributes:
        inputs: The tensors that are given. Each function takes those that it needs, in this order.
        outputs: What `forward` returns.
        fixed: Tensors to replace by constants.
        extras: Further functions over the same layers, by name, with what each returns.
        names: What to call inputs and outputs, where not after their nodes.
        carried: Assignments that the caller makes, so that waiting for one does not import it.
        keeps_masks: Whether to go on multiplying by pruning masks.
        apart: Variables that no layer may take, since it would join or cut them.
    """

    inputs: Sequence[Ref]
    outputs: Sequence[Ref]
    fixed: Mapping[Ref, Any] = field(default_factory=dict)
    extras: Mapping[str, Sequence[Ref]] = field(default_factory=dict)
    names: Mapping[Ref, str] = field(default_factory=dict)
    carried: frozenset[str] = frozenset()
    keeps_masks: bool = False
    apart: frozenset[str] = frozenset()


class Value:
    """One of an operation's results.

    Attributes:
        dtype: The type of its elements, such as "float32", or "list".
        shape: Its rank can be trusted. Its dimensions hold for the declared inputs only, so they
            must not be written into source.
        host: Whether the source holds it as a Python number, or a sequence of them.
    """

    __slots__ = ("dtype", "host", "index", "op", "shape")

    def __init__(self, op: "Op", index: int, dtype: str, shape: Shape) -> None:
        self.op, self.index, self.dtype, self.shape = op, index, dtype, shape
        self.host = False

    @property
    def kind(self) -> str:
        return self.op.kind

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def const(self) -> NDArray[Any] | None:
        return self.op.attrs["value"] if self.op.kind == "Const" else None

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def __repr__(self) -> str:
        return f"<{self.kind} {self.op.name}:{self.index} {self.dtype} {self.shape}>"


class Op:
    """An operation: one of TensorFlow's, or one of the few that the stages add.

    Attributes:
        name: The node that it came from, which gives its scope.
        after: Values that it does not read, but must follow. They keep a random op in its loop.
    """

    __slots__ = ("after", "attrs", "inputs", "kind", "name", "outputs")

    def __init__(
        self,
        kind: str,
        inputs: Iterable[Value],
        attrs: Mapping[str, Any],
        name: str,
        types: Iterable[tuple[str, Shape]],
        after: tuple[Value, ...] = (),
    ) -> None:
        self.kind, self.inputs, self.attrs, self.name = kind, tuple(inputs), attrs, name
        self.after = after
        self.outputs = tuple(Value(self, index, *type) for index, type in enumerate(types))

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"


@dataclass(frozen=True)
class Program:
    """Functions that share their operations.

    Attributes:
        inputs: The given tensors.
        results: What each function returns. The network's is under `FORWARD`.
        positions: Where each node stood in the graph, which is the order its author wrote it in.
        warnings: What could not be carried over.
    """

    inputs: Mapping[Ref, Value]
    results: Mapping[str, tuple[Value, ...]]
    positions: Mapping[str, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @cached_property
    def ops(self) -> list[Op]:
        """All that the results need, each after its inputs."""
        return ordered(value.op for values in self.results.values() for value in values)

    @cached_property
    def users(self) -> dict[Value, list[Op]]:
        """The operations that read each value. A value that none reads is absent."""
        users: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in dict.fromkeys(op.inputs):
                users.setdefault(value, []).append(op)
        return users


class LoopParts(NamedTuple):
    """A loop's variables before it, at the start of a turn and at its end, and when it goes on."""

    initial: tuple[Value, ...]
    current: tuple[Value, ...]
    next: tuple[Value, ...]
    condition: Value


def loop_parts(op: Op) -> LoopParts:
    """Take a `While` apart."""
    count = len(op.outputs)
    current = op.inputs[1 : count + 1]
    return LoopParts(current[0].op.inputs, current, op.inputs[count + 1 :], op.inputs[0])


def constant(value: Any, dtype: str | None = None, name: str = "") -> Value:
    """A `Const`. Python's numbers become int32 and float32, as in TensorFlow."""
    array = np.asarray(value, dtype)
    if dtype is None and not isinstance(value, np.ndarray | np.generic):
        kind = "i" if array.size == 0 else array.dtype.kind
        array = array.astype({"i": np.int32, "f": np.float32}.get(kind, array.dtype))
    type = "string" if array.dtype.kind in "OSU" else array.dtype.name
    (result,) = Op("Const", (), {"value": array}, name, [(type, array.shape)]).outputs
    is_sizes = array.ndim == 1 and array.dtype.kind == "i" and len(array) <= LONGEST_LITERAL
    result.host = type != "string" and (array.ndim == 0 or is_sizes)
    return result


def uniform(value: Value) -> Any:
    """The number that all elements of a constant equal, or None."""
    array = value.const
    if array is None or array.size == 0 or value.dtype == "string":
        return None
    first = array[(0,) * array.ndim]
    is_uniform = not any(array.strides) or (array[(-1,) * array.ndim] == first == array).all()
    return python_data(np.asarray(first)) if is_uniform else None


def same(first: Value, second: Value) -> bool:
    """Whether two values are one, or are constants or sizes that are plainly equal."""
    a, b = first.op, second.op
    if first is second or (a.kind, first.dtype) != (b.kind, second.dtype):
        return first is second
    if a.kind == "Const":
        return first.host and np.array_equal(a.attrs["value"], b.attrs["value"])
    return a.kind in ("Dim", "Shape") and a.inputs == b.inputs and a.attrs == b.attrs


def python_data(array: NDArray[Any]) -> Any:
    """An array as numbers and lists. A float32 gets its shortest spelling, such as 0.1."""
    if array.dtype == np.float32:
        short = array.astype(str).astype(np.float64)
        # That of the largest is larger still, and torch refuses it.
        return np.where(np.abs(short) > float(np.finfo(np.float32).max), array, short).tolist()
    return (array.astype(np.float64) if "float" in array.dtype.name else array).tolist()


def sources(op: Op) -> list[Op]:
    """The operations that must come before `op`."""
    return [value.op for value in (*op.inputs, *op.after)]


def ordered(roots: Iterable[Any], needs: Callable[[Any], Iterable[Any]] = sources) -> list[Any]:
    """The roots and all that they need, each after its needs. It uses no recursion."""
    done: dict[Any, None] = {}
    entered = set()
    for root in roots:
        if root in entered:
            continue
        entered.add(root)
        path = [(root, iter(needs(root)))]
        while path:
            item, remaining = path[-1]
            for needed in remaining:
                if needed not in entered:
                    entered.add(needed)
                    path.append((needed, iter(needs(needed))))
                    break
                if needed not in done:
                    raise CheckpointError(
                        printable(f"The graph has a cycle through {needed!r}. Export it again.")
                    )
            else:
                done[item] = None
                path.pop()
    return list(done)


def describe(program: Program) -> str:
    """A listing, for debugging."""
    numbers = {op: number for number, op in enumerate(program.ops)}

    def label(value: Value) -> str:
        if value.const is not None and value.const.size <= LONGEST_LITERAL:
            return str(python_data(value.const))
        return f"%{numbers[value.op]}" + (f".{value.index}" if len(value.op.outputs) > 1 else "")

    lines = [
        f"%{numbers[op]} = {op.kind}({', '.join(map(label, op.inputs))})  # {op.name} "
        + " ".join(str(value.shape) for value in op.outputs)
        for op in program.ops
        if not op.outputs or label(op.outputs[0]).startswith("%")
    ]
    for name, values in program.results.items():
        lines.append(f"{name}: {', '.join(map(label, values))}")
    return "\n".join(lines)
