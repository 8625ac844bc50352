"""What a load did, and the error for one that could not be done."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent
from typing import Any

from torch import Tensor

from torchport_compat.checkpoint.roles import VALUE_SUFFIX
from torchport_compat.errors import ConfigError, printable
from torchport_compat.mapping.pairing import Basis
from torchport_compat.mapping.plan import MappingPlan, Match, Mismatch
from torchport_compat.mapping.transforms import Shape, describe
from torchport_compat.mapping.values import by_parameter
from torchport_compat.printing import counted, first_lines, listed, table

_MOST_LINES = 12


class MappingError(ConfigError):
    """A checkpoint and a module do not correspond. The module is unchanged.

    Attributes:
        draft: A YAML map that settles what was left open. Correct it and pass it as `name_map`.
    """

    def __init__(self, message: str, draft: str = "") -> None:
        super().__init__(message)
        self.draft = draft


@dataclass(repr=False)
class LoadReport:
    """What `load_tf_checkpoint` did with every variable and parameter. Print it for a table.

    Attributes:
        path: The checkpoint's prefix or file.
        global_step: The step it was saved at, or 0 if it does not say.
        matches: Each variable's parameter, with its `steps` and its `evidence`.
        masks: Pruning masks by parameter, in the parameter's layout. False is pruned.
        unmasked: The stored values of the masked parameters, in the same layout.
        slots: The optimizer slots that were carried over, each with its parameter.
        missing: Parameters that got no value. Only a lenient load leaves any.
        unused: Weights in the checkpoint that were not loaded. Only a lenient load leaves any.
        mismatched: (variable, parameter, reason) for each pair whose shapes do not fit. Only a
            lenient load leaves any.
        constants: Parameters that need no variable, with their value.
        ignored: Variables that the map or the scope left out.
        kept: Parameters that the map left as they were.
        other: Every other variable, with what it is: "counter", "mask" and so on.
        notes: Facts worth knowing, such as that there are moving averages.
        warnings: What was assumed, and where the module disagrees with the graph.

    Example:
        >>> from torchport.demo import DigitsNet, copy_run
        >>> images = torch.zeros(1, 1, 8, 8)
        >>> report = torchport.load_tf_checkpoint(
        ...     DigitsNet(), copy_run("tf_run"), example_inputs=(images,), compare=False
        ... )
        >>> sorted(report.masks)
        ['classifier.weight', 'features.3.weight']
    """

    path: Path
    global_step: int
    matches: list[Match]
    masks: dict[str, Tensor] = field(default_factory=dict)
    unmasked: dict[str, Tensor] = field(default_factory=dict)
    slots: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    mismatched: list[Mismatch] = field(default_factory=list)
    constants: dict[str, float] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    other: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def names(self) -> dict[str, str | list[str]]:
        """Each loaded variable's parameter; a list for one that was cut into several."""
        found: dict[str, dict[str, None]] = {}
        for match in self.matches:
            found.setdefault(match.variable, {})[match.parameter] = None
        return {name: list(to) if len(to) > 1 else next(iter(to)) for name, to in found.items()}

    @property
    def by_order(self) -> list[Match]:
        """The matches that rest on order alone, which are the ones to check."""
        return [match for match in self.matches if match.evidence is Basis.ORDER]

    def carried(self) -> dict[str, Any]:
        """What training needs from the load, as tensors and plain data."""
        transforms = {
            parameter: matches[0].transform
            for parameter, matches in by_parameter(self.matches).items()
            if len(matches) == 1 and matches[0].region is None
        }
        return {
            "global_step": self.global_step,
            "names": self.names,
            "masks": dict(self.masks),
            "unmasked": dict(self.unmasked),
            "transforms": transforms,
        }

    def __repr__(self) -> str:
        return f"<LoadReport: {len(self.names)} variables, step {self.global_step}>"

    def __str__(self) -> str:
        count = counted(len(self.names), "variable")
        header = f"Loaded {count} from {self.path}, step {self.global_step}."
        rows = indent(table(list(self._rows())), "  ")
        return "\n".join([printable(header), rows, *map(printable, self._summary())])

    def _rows(self) -> Iterator[Sequence[str]]:
        yield "variable", "parameter", "transform", "evidence"
        for match in self.matches:
            parameter, transform = match.parameter, describe(match.steps)
            if match.region:
                axis, start, stop = match.region
                parameter += f"[{':, ' * axis}{start}:{stop}]"
            if (mask := self.masks.get(match.parameter)) is not None:
                transform += f"; {1 - mask.sum().item() / max(mask.numel(), 1):.1%} masked"
            evidence = "order alone" if match.evidence is Basis.ORDER else str(match.evidence)
            yield match.variable.removesuffix(VALUE_SUFFIX), parameter, transform, evidence
        for parameter, value in self.constants.items():
            yield "-", parameter, f"all {value:g}", "needs no variable"

    def _summary(self) -> Iterator[str]:
        if self.slots:
            yield f"Optimizer slots carried over: {len(self.slots)}."
        if self.other:
            counts = Counter(self.other.values())
            yield f"Also there: {', '.join(f'{kind} ({n})' for kind, n in counts.items())}."
        for variable, parameter, reason in self.mismatched:
            yield f"Not loaded: {variable} does not fit {parameter}: {reason}."
        for title, names in (
            ("Missing parameters", self.missing),
            ("Unused variables", self.unused),
        ):
            if names:
                yield f"{title}: {', '.join(names)}."
        for title, names in (("Ignored variables", self.ignored), ("Kept parameters", self.kept)):
            if names:
                yield f"{title}: {listed(names, 8)}."
        yield from self.notes
        yield from (f"Warning: {warning}" for warning in self.warnings)


def explain(
    plan: MappingPlan, variables: Mapping[str, Shape], tensors: Mapping[str, Tensor]
) -> list[str]:
    """A line for each thing that keeps a plan from being complete."""
    lines = [f"{a} does not fit {b}: {reason}." for a, b, reason in plan.mismatched]
    lines += ambiguities(plan)
    doubled = [layer.ports[0].name for a, b in plan.ambiguous if len(a) > len(b) for layer in a]
    scopes = sorted({name.partition("/")[0] for name in doubled if "/" in name})
    if len(scopes) > 1:
        lines.append(f"To load only one of {listed(scopes)}, give it as the scope (--scope).")
    explained = {port.name for a, b in plan.ambiguous for layer in (*a, *b) for port in layer.ports}
    for name in (name for name in plan.unused if name not in explained):
        hint = " Name its variable under `masks`." if name.endswith("mask") else ""
        lines.append(f"The variable {name} {list(variables[name])} has no parameter.{hint}")
    gammas = {p.name for _, target in plan.pairs for p in target.ports if p.role == "scale"}
    for name in (name for name in plan.missing if name not in explained):
        hint = " If TensorFlow had no gamma, freeze it at 1 with requires_grad_(False)."
        shape = list(tensors[name].shape)
        lines.append(f"The parameter {name} {shape} has no variable.{hint * (name in gammas)}")
    return lines


def ambiguities(plan: MappingPlan) -> list[str]:
    return [
        f"It is ambiguous which of {listed([layer.label for layer in sources])} goes to which of "
        f"{listed([layer.name for layer in targets])}: they have the same shape, and neither "
        "names nor order tell them apart."
        for sources, targets in plan.ambiguous
    ]


def mapping_error(headline: str, problems: Sequence[str], draft: str) -> MappingError:
    shown = [
        f"  - {line}" for line in first_lines(problems, _MOST_LINES, "... and {} more problems")
    ]
    drafted = first_lines(draft.splitlines(), 3 * _MOST_LINES, "# ... and {} more lines")
    offer = [f"    {line}" for line in drafted]
    remedy = (
        "Correct the module, load only what fits with strict=False (--lenient), or edit this map "
        "and pass it as name_map (--map). It is also in the error's `draft` (--write-map)."
    )
    lines = map(printable, [headline, *shown, remedy, "", *offer])
    return MappingError("\n".join(lines), draft)
