"""Which branch and which loop each node of a TensorFlow 1 graph runs in.

A `Switch` sends its input to one of two outputs, and a `Merge` takes whichever input arrives. A
loop's variable is `Merge(Enter(initial), NextIteration(next))`, and leaves by `Switch` and `Exit`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from torchport.translation.ir import MAX_DEPTH
from torchport_compat.errors import CheckpointError, printable
from torchport_compat.graph import Node, Ref

Guard = tuple[Ref, bool]  # a condition, and the value that it has in a branch


@dataclass(eq=False)
class Frame:
    """One loop. Each variable has a place in `merges`, `initial` and `next`."""

    name: str
    parent: "Frame | None"
    merges: list[str] = field(default_factory=list)
    initial: list[Ref] = field(default_factory=list)
    next: list[Ref] = field(default_factory=list)
    condition: Ref | None = None


def plain_op(node: Node) -> str:
    """A node's op. One that passes a variable on counts as the one that passes a tensor."""
    return node.op.removeprefix("Ref")


class Frames:
    """The control flow of a graph.

    Attributes:
        frame_of: The innermost loop of each node that is in one.
        variables: For each `Merge` and `Exit` of a loop, the loop and the index of the variable.
    """

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self.frame_of: dict[str, Frame] = {}
        self.variables: dict[str, tuple[Frame, int]] = {}
        self._nodes = nodes
        self._frames: dict[str, Frame] = {}
        self._guards: dict[str, tuple[Guard, ...]] = {}
        self._origins: dict[str, Ref] = {}
        if any(plain_op(node) == "Merge" for node in nodes.values()):
            for node in nodes.values():
                self._place(node)
                self._guard(node)

    def choices(self, merge: Node) -> list[tuple[tuple[Guard, ...], Ref]]:
        """Each input of a branch's `Merge`, with the conditions under which it arrives."""
        shared = len(self._guards.get(merge.name, ()))
        return [(self._guards_of(ref)[shared:], ref) for ref in merge.inputs]

    def _place(self, node: Node) -> None:
        op = plain_op(node)
        earlier = (*(ref.node for ref in node.inputs), *node.controls)
        frame = next((self.frame_of[name] for name in earlier if name in self.frame_of), None)
        if op == "Enter":
            name = node.attrs["frame_name"]
            frame = self._frames.setdefault(name, Frame(name, frame))
        elif frame and op == "LoopCond":
            frame.condition = Ref(node.name)
        elif frame and op == "Merge" and len(node.inputs) == 2:
            kinds = {plain_op(self._nodes[ref.node]): ref for ref in node.inputs}
            if kinds.keys() == {"Enter", "NextIteration"}:
                self.variables[node.name] = (frame, len(frame.merges))
                frame.merges.append(node.name)
                frame.initial.append(kinds["Enter"])
                frame.next.append(kinds["NextIteration"])
        elif frame and op == "Exit" and node.inputs:
            switch = self._nodes[node.inputs[0].node]
            if switch.inputs and switch.inputs[0].node in self.variables:
                self.variables[node.name] = self.variables[switch.inputs[0].node]
            frame = frame.parent
        if frame:
            self.frame_of[node.name] = frame

    def _guard(self, node: Node) -> None:
        op = plain_op(node)
        if op in ("Identity", "Switch", "Enter") and node.inputs:
            self._origins[node.name] = self._origin(node.inputs[0])
        guards = [self._guards_of(ref) for ref in node.inputs]
        if op == "Merge" and node.name not in self.variables:
            columns = takewhile(lambda column: len(set(column)) == 1, zip(*guards, strict=False))
            own = tuple(column[0] for column in columns)
        else:
            guards += [self._guards.get(name, ()) for name in node.controls]
            own = max(guards, key=len, default=())
        if len(own) > MAX_DEPTH:
            raise CheckpointError(
                printable(f"{node.name!r} lies in more than {MAX_DEPTH} branches, the limit.")
            )
        if own:
            self._guards[node.name] = own

    def _guards_of(self, ref: Ref) -> tuple[Guard, ...]:
        node, outer = self._nodes[ref.node], self._guards.get(ref.node, ())
        if plain_op(node) != "Switch" or len(node.inputs) != 2:
            return outer
        if self._nodes[node.inputs[1].node].op == "LoopCond":
            return outer
        return (*outer, (self._origin(node.inputs[1]), ref.output == 1))

    def _origin(self, ref: Ref) -> Ref:
        return self._origins.get(ref.node, ref)
