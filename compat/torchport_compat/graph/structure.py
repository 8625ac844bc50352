"""What a graph is made of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from torchport_compat.checkpoint import Checkpoint
from torchport_compat.errors import CheckpointError, ConfigError, printable

Shape = tuple[int | None, ...] | None  # None is a free dimension, or an unknown rank

_MOST_COMPARED = 20_000  # difflib takes about a second for this many names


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


class KerasWeight(NamedTuple):
    """A variable's node, with the configurations of its regularizer and its constraint."""

    variable: str
    regularizer: Any = None
    constraint: Any = None


class KerasOutput(NamedTuple):
    """One of a Keras model's outputs.

    Attributes:
        name: What `compile` calls it.
        tensor: Its value.
        mask: Which of its steps count, or None.
        activation: "softmax" or "sigmoid", if that is the last thing done to it.
        logits: What that activation was given.
    """

    name: str
    tensor: Ref
    mask: Ref | None = None
    activation: str | None = None
    logits: Ref | None = None


class KerasInfo(NamedTuple):
    """What training needs to know of a Keras model, beside its graph.

    Attributes:
        version: That of the Keras which saved it, such as (2, 4).
        compiled: The stored arguments of `compile`, or None.
        weights: All the variables. The trainable ones are in the order of `trainable_weights`.
        outputs: The outputs, in order.
        activities: Each tensor that has an activity regularizer, with its configuration.
        losses: The tensors that were given to `add_loss`.
        warnings: What the graph does otherwise than the model did.
    """

    version: tuple[int, int]
    compiled: Mapping[str, Any] | None
    weights: tuple[KerasWeight, ...]
    outputs: tuple[KerasOutput, ...]
    activities: tuple[tuple[Ref, Any], ...] = ()
    losses: tuple[Ref, ...] = ()
    warnings: tuple[str, ...] = ()


class SavedLayer(NamedTuple):
    """A Keras 2 layer in a SavedModel: its own name, that of its class, and its settings."""

    name: str
    kind: str
    config: Mapping[str, Any]


class Trace(NamedTuple):
    """What a `tf.function` became for one kind of arguments.

    Attributes:
        function: Its name in the graph's library.
        inputs: Its tensors, each under its argument's name.
        captured: The nodes that it is given after those. None is a table or another resource.
        outputs: A name for each result.
        is_training: Whether it was traced with `training=True`.
    """

    function: str
    inputs: tuple[TensorSpec, ...]
    captured: tuple[str | None, ...]
    outputs: tuple[str, ...]
    is_training: bool


class Objects(NamedTuple):
    """The objects in a TensorFlow 2 SavedModel, by paths of attributes such as "block_0/dense".

    Attributes:
        paths: That of each variable's node.
        layers: The Keras 2 layers. The path of what was saved is "".
        functions: The traces of each function, by its object's path and its name.
        signatures: The keys of its signatures.
        is_keras_3: Whether Keras 3 exported it, which saves no layers.
    """

    paths: Mapping[str, str]
    layers: Mapping[str, SavedLayer]
    functions: Mapping[tuple[str, str], tuple[Trace, ...]]
    signatures: tuple[str, ...]
    is_keras_3: bool = False


class TrainingMode(NamedTuple):
    """What a graph that was traced for inference does in training, where that is known.

    Attributes:
        momenta: For each batch norm's moving mean, its momentum, or None if it stays as it is.
        dropouts: For a recurrent kernel, the rates of its cell, as arguments of `nn.RNN`.
        notes: What no file says.
        warnings: What the file says, and the graph lacks.
    """

    momenta: Mapping[str, float | None] = {}
    dropouts: Mapping[str, Mapping[str, Any]] = {}
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Graph:
    """A TensorFlow graph, with nothing left out and nothing rewritten.

    Attributes:
        path: The file that held it.
        format: "meta", "savedmodel", "graphdef" or "keras".
        nodes: By name, each after those that it needs, except for a loop's `NextIteration`.
        functions: Its library, by name.
        variables: By the name of their node.
        collections: The names of tensors and ops in each; for variables, those of their nodes.
        signatures: A SavedModel's signatures.
        objects: What a SavedModel of TensorFlow 2's kind says of its objects, or None.
        training_mode: What training adds, once such a SavedModel's calls are opened.
        producer: The version of the graph format that wrote it.
        checkpoint: Where its variables' values are, or None.
        output_dtypes: Gives the types of a node's outputs, or None if its op is unknown.
        keras: What else is known of it, if it was built from a Keras model's configuration.

    Example:
        >>> from torchport.demo import copy_run
        >>> from torchport_compat.graph import read_graph
        >>> graph = read_graph(copy_run("tf_run"))
        >>> graph.format, graph.collections["train_op"]
        ('meta', ('train/Momentum',))
    """

    path: Path
    format: str
    nodes: dict[str, Node]
    output_dtypes: Callable[[Node], tuple[str, ...] | None]
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    collections: dict[str, tuple[str, ...]] = field(default_factory=dict)
    signatures: dict[str, Signature] = field(default_factory=dict)
    objects: Objects | None = None
    training_mode: TrainingMode = field(default_factory=TrainingMode)
    producer: int = 0
    checkpoint: Checkpoint | None = None
    keras: KerasInfo | None = None

    @property
    def has_objects(self) -> bool:
        """Whether it is a SavedModel of TensorFlow 2's kind."""
        return self.objects is not None

    def node(self, name: str) -> Node:
        """The node that a user names, or a ConfigError that gives the nearest names."""
        found = self.nodes.get(name) or self.nodes.get(Ref.parse(name.lstrip("^")).node)
        if found is None:
            raise ConfigError(
                printable(f"{self.path} has nothing called {name!r}.{self._nearest(name)}")
            )
        return found

    def tensor(self, name: str) -> Ref:
        """The tensor that a user names, as "x" or "x:1", or a ConfigError."""
        node, ref = self.node(name), Ref.parse(name.lstrip("^"))
        dtypes = self.output_dtypes(node)
        if dtypes is not None and ref.output >= len(dtypes):
            has = f"outputs 0 to {len(dtypes) - 1}" if dtypes else "no outputs"
            raise ConfigError(printable(f"{name!r} is not a tensor: that {node.op} has {has}."))
        return ref

    def spec(self, ref: Ref) -> TensorSpec:
        """What the file declares about a tensor. Many files give shapes for their inputs alone."""
        node = self.nodes[ref.node]
        dtypes = self.output_dtypes(node) or ()
        shapes = node.attrs.get("_output_shapes") or ()
        if node.op.startswith(("Placeholder", "Variable")) and "shape" in node.attrs:
            shapes = shapes if node.attrs["shape"] is None else (node.attrs["shape"],)
        elif node.op == "Const":
            shapes = (node.attrs["value"].shape,)
        elif node.op.startswith("IteratorGetNext"):
            shapes = node.attrs.get("output_shapes") or shapes
        return TensorSpec(
            ref,
            dtypes[ref.output] if ref.output < len(dtypes) else None,
            shapes[ref.output] if ref.output < len(shapes) else None,
        )

    def value(self, name: str) -> NDArray[Any]:
        """Read a variable's saved value, or raise CheckpointError."""
        variable = self.variables[name]
        if self.checkpoint is None or variable.key is None:
            place = self.checkpoint.path if self.checkpoint is not None else None
            cause = f"{place} does not hold it" if place else "no checkpoint lies beside the graph"
            raise CheckpointError(
                printable(
                    f"The variable {name!r} of {self.path} has no value: {cause}. Put the "
                    "graph's own checkpoint in its folder, or give a frozen graph."
                )
            )
        whole = self.checkpoint[variable.key]
        return whole[variable.partition.region] if variable.partition else whole

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """For each node, those that read one of its outputs."""
        consumers: dict[str, list[Node]] = {name: [] for name in self.nodes}
        for node in self.nodes.values():
            for name in dict.fromkeys(ref.node for ref in node.inputs):
                consumers[name].append(node)
        return consumers

    def needed(
        self, targets: Iterable[str], given: Iterable[Ref] = (), *, controls: bool = True
    ) -> set[str]:
        """The nodes that run for `targets`, with those, when the tensors in `given` are fed."""
        fed, seen = set(given), set(targets)
        pending = list(seen)
        while pending:
            node = self.nodes[pending.pop()]
            names = [ref.node for ref in node.inputs if ref not in fed]
            for name in (*names, *(node.controls if controls else ())):
                if name not in seen:
                    seen.add(name)
                    pending.append(name)
        return seen

    def _nearest(self, name: str) -> str:
        wanted = Ref.parse(name).node
        names = sorted(self.nodes, key=lambda other: abs(len(other) - len(wanted)))
        close = [other for other in names if other.lower().endswith(f"/{wanted.lower()}")][:3]
        close += get_close_matches(wanted, names[:_MOST_COMPARED], n=3)
        listed = " or ".join(map(repr, list(dict.fromkeys(close))[:3]))
        hint = f" Did you mean {listed}?" if close else ""
        return f"{hint} `torchport inspect --graph` lists its inputs and outputs."

    def __repr__(self) -> str:
        return f"<Graph {str(self.path)!r}: {self.format}, {len(self.nodes)} nodes>"
