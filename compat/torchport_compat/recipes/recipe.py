"""The native recipe, and its file format."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

import yaml

from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath, write_text
from torchport_compat.recipes.document import Entry
from torchport_compat.recipes.fields import (
    CURVE_READERS,
    ExpectedError,
    choice,
    number,
    read_field,
    read_fields,
)
from torchport_compat.recipes.modifiers import (
    BEFORE_FORWARD,
    AlternatingPruning,
    ConstantPruning,
    ConstantRate,
    CosineRestartsRate,
    CurveRate,
    Distillation,
    EpochRange,
    MagnitudePruning,
    MfacPruning,
    MilestoneRate,
    Modifier,
    ObsPruning,
    Pattern,
    Pruning,
    RankedPruning,
    Side,
    StepRate,
    Trainable,
    WeightDecay,
    is_late,
)
from torchport_compat.recipes.quantization import LegacyQuantization, SchemeQuantization

FORMAT_KEY = "torchport_recipe"
FORMAT_VERSION = 2

_FIRST_TYPES = (
    EpochRange,
    ConstantRate,
    StepRate,
    MilestoneRate,
    CosineRestartsRate,
    CurveRate,
    WeightDecay,
    Trainable,
    ConstantPruning,
    MagnitudePruning,
)
_LATER_TYPES = (
    AlternatingPruning,
    ObsPruning,
    MfacPruning,
    Distillation,
    LegacyQuantization,
    SchemeQuantization,
)
MODIFIERS: dict[str, type[Modifier]] = {kind.type: kind for kind in (*_FIRST_TYPES, *_LATER_TYPES)}

M = TypeVar("M", bound=Modifier)


@dataclass(frozen=True)
class Recipe:
    r"""What happens to the learning rate, the masks and the parameters, epoch by epoch.

    Attributes:
        modifiers: Its parts, in the order written.
        side: Which SparseML implementation's rules apply, "tensorflow" or "pytorch". That
            framework's names are also tried first.
        side_reason: Why that side was chosen.
        source: The file that it was read from.
        skipped: The unsupported modifiers that were left out.

    Example:
        >>> torchport.recipes.load_recipe("- !EpochRangeModifier\n  end_epoch: 10").end_epoch
        10.0
    """

    modifiers: tuple[Modifier, ...] = ()
    side: Side = "pytorch"
    side_reason: str = field(default="", compare=False)
    source: str = field(default="recipe", compare=False)
    skipped: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # Patterns that differ can overlap too, but only a model can show that.
        refuse_overlaps((pruner, [p.text for p in pruner.params]) for pruner in self.pruners)

    def of_type(self, kind: type[M]) -> list[M]:
        """The modifiers of one kind, by start; where two start together, in the order written."""
        return _by_start(m for m in self.modifiers if isinstance(m, kind))

    @property
    def pruners(self) -> list[Pruning]:
        """The modifiers that keep masks, by start."""
        return _by_start(m for m in self.modifiers if isinstance(m, Pruning))

    @property
    def end_epoch(self) -> float | None:
        """The epoch at which training stops, if the recipe gives one."""
        ends = [m.end_epoch for m in self.of_type(EpochRange)]
        return None if None in ends else max((end or 0.0 for end in ends), default=None)

    def to_dict(self) -> dict[str, Any]:
        """The native form as plain values, in the oldest format that can say it all."""
        version = max(map(_format_of, self.modifiers), default=1)
        document: dict[str, Any] = {FORMAT_KEY: version, "side": self.side}
        if self.skipped:
            document["skipped"] = list(self.skipped)
        return document | {"modifiers": [_describe(modifier) for modifier in self.modifiers]}

    def to_yaml(self) -> str:
        """The native form, as text that `yaml.safe_load` reads."""
        text = yaml.dump(self.to_dict(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        return text.replace("\n- type:", "\n\n- type:").replace("modifiers:\n\n", "modifiers:\n")

    def save(self, path: StrPath, *, overwrite: bool = True) -> None:
        """Write the native form to `path`, atomically."""
        write_text(path, self.to_yaml(), overwrite=overwrite)


def read_native(document: Entry, source: str) -> Recipe:
    """Check a native document, and build its recipe."""
    whole = number("a format's number, such as 1", lambda x: x >= 1 and x % 1 == 0)
    if (version := int(read_field(document, FORMAT_KEY, whole))) > FORMAT_VERSION:
        raise ConfigError(
            f"{document.places[FORMAT_KEY]}: this recipe is in format {version}, and this "
            f"torchport reads up to {FORMAT_VERSION}. Upgrade torchport."
        )
    readers = {
        FORMAT_KEY: whole,
        "side": choice("tensorflow", "pytorch"),
        "skipped": lambda value: tuple(map(str, _items(value, str, "names"))),
        "modifiers": lambda value: tuple(map(_read_modifier, _items(value, Entry, "modifiers"))),
    }
    values = read_fields(
        document, "a native recipe", [FORMAT_KEY, "modifiers"], ["side", "skipped"], readers
    )
    del values[FORMAT_KEY]
    return Recipe(**values, source=source, side_reason="the native recipe says so")


def refuse_overlaps(selections: Iterable[tuple[Pruning, Iterable[str]]]) -> None:
    """Raise if two pruners, given by start with their names, hold one name at the same time."""
    earlier: dict[str, list[Pruning]] = defaultdict(list)
    for pruner, names in selections:
        for name in dict.fromkeys(names):
            for other in earlier[name][-1:]:
                end = math.inf if other.end_epoch is None else other.end_epoch
                both_rank = isinstance(other, RankedPruning) and isinstance(pruner, RankedPruning)
                if pruner.start < end or (both_rank and pruner.start == other.start):
                    pruner.refuse(
                        f"this pruner overlaps the one at {other.where}: both prune {name!r} "
                        f"at epoch {pruner.start:g}",
                        "Give each its own parameters or its own epochs.",
                    )
            earlier[name].append(pruner)


def _by_start(modifiers: Iterable[M]) -> list[M]:
    return sorted(modifiers, key=lambda m: -1 if m.start_epoch is None else m.start_epoch)


def _items(value: Any, kind: type, description: str) -> list[Any]:
    if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
        raise ExpectedError(f"a list of {description}")
    return value


def _read_modifier(entry: Entry) -> Modifier:
    if "type" not in entry:
        raise ConfigError(f"{entry.where}: this modifier has no type. Add `type:` to it.")
    kind = MODIFIERS[read_field(entry, "type", choice(*MODIFIERS))]
    keys = [key for key in fields(kind) if key.compare]
    required = [key.name for key in keys if key.default is key.default_factory is MISSING]
    optional = ["type", *(key.name for key in keys if key.name not in required)]
    readers = {"type": str, **(CURVE_READERS if kind is CurveRate else {})}
    values = read_fields(entry, kind.type, required, optional, readers)
    del values["type"]
    return kind(**values, where=entry.where)


def _format_of(modifier: Modifier) -> int:
    has_ratio = isinstance(modifier, MagnitudePruning) and modifier.group.keep is not None
    return 1 if isinstance(modifier, _FIRST_TYPES) and not (has_ratio or is_late(modifier)) else 2


def _describe(modifier: Modifier) -> dict[str, Any]:
    values = {key.name: getattr(modifier, key.name) for key in fields(modifier) if key.compare}
    if values.get("covers_earlier_steps") is False:
        del values["covers_earlier_steps"]
    if values.get("timing") == BEFORE_FORWARD:
        del values["timing"]
    if isinstance(modifier, CurveRate) and modifier.lr_func != "cyclic_linear":
        del values["cycle_epochs"]
    plain = {key: _plain(value) for key, value in values.items() if value is not None}
    return {"type": modifier.type, **plain}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Pattern):
        return value.text
    if is_dataclass(value):
        parts = vars(value).items()
        return {key: _plain(x) for key, x in parts if x is not None and x is not False}
    return value


class _Dumper(yaml.SafeDumper):
    """Writes short lists and groups on one line, and everything else a key to a line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        is_short = len(str(sequence)) < 70 and not any(isinstance(x, dict) for x in sequence)
        return super().represent_sequence(tag, sequence, is_short)

    def represent_mapping(self, tag: str, mapping: Any, flow_style: Any = None) -> Any:
        return super().represent_mapping(tag, mapping, "inputs" in mapping or "bits" in mapping)
