"""A plan: which variable fills which parameter and how, and what is left over. It is only data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchport_compat.mapping.layers import Layer, Region
from torchport_compat.mapping.pairing import Basis
from torchport_compat.mapping.transforms import Shape, Steps


@dataclass(frozen=True)
class Match:
    """One variable, or a part of one, and the parameter or buffer that it goes to.

    Attributes:
        variable: TensorFlow's name.
        parameter: The module's name.
        shape: The variable's shape.
        steps: What is done to the variable.
        evidence: "rule", "name", "shape", "graph" or "order".
        region: The axis, start and stop of the part of the parameter it fills, if not all.
        adds: Whether it is added to what another match put there.
    """

    variable: str
    parameter: str
    shape: Shape
    steps: Steps
    evidence: Basis
    region: Region | None = None
    adds: bool = False

    @property
    def transform(self) -> dict[str, Any]:
        """The plain data that `to_torch` and `to_tensorflow` take."""
        steps = [{name: list(numbers) for name, numbers in step.items()} for step in self.steps]
        return {"shape": list(self.shape), "steps": steps}


class Mismatch(NamedTuple):
    """A variable and a parameter that belong together, and why they do not fit."""

    variable: str
    parameter: str
    reason: str


class Ambiguity(NamedTuple):
    """Layers of one shape on both sides, with nothing to say which is which."""

    sources: Sequence[Layer]
    targets: Sequence[Layer]


@dataclass
class MappingPlan:
    """Accounts for every weight of a checkpoint and every parameter of a module.

    Attributes:
        matches: What goes where.
        constants: Parameters that have no variable and need none, with the value they get.
        zero_filled: Parameters whose parts that no match fills are zero.
        masks: For each masked variable, its masks.
        missing: Parameters that no variable fills.
        unused: Weights that go to no parameter.
        mismatched: Partners that do not fit. They are listed as neither missing nor unused.
        ambiguous: Why some of the missing and unused were not paired.
        ignored: Variables that the map or the scope left out.
        kept: Parameters that the map left as they were.
        warnings: What could not be checked, and what was assumed.
        pairs: The paired layers: the checkpoint's, then the module's.
    """

    matches: list[Match] = field(default_factory=list)
    constants: dict[str, float] = field(default_factory=dict)
    zero_filled: list[str] = field(default_factory=list)
    masks: dict[str, list[str]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    mismatched: list[Mismatch] = field(default_factory=list)
    ambiguous: list[Ambiguity] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    pairs: list[tuple[Layer, Layer]] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return not (self.missing or self.unused or self.mismatched)
