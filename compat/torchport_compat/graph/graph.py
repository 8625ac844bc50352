"""A whole graph, and looking things up in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from torchport_compat.checkpoint import Checkpoint
from torchport_compat.errors import CheckpointError, ConfigError, printable
from torchport_compat.graph.keras_info import KerasInfo
from torchport_compat.graph.object_info import Objects, TrainingMode
from torchport_compat.graph.structure import Function, Node, Ref, Signature, TensorSpec, Variable

_MOST_COMPARED = 20_000  # difflib takes about a second for this many names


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
