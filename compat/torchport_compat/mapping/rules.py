"""The user's own rules, and the YAML map that holds them."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import regex
import yaml

from torchport_compat.checkpoint.roles import VALUE_SUFFIX
from torchport_compat.documents import parse_yaml, read_settings
from torchport_compat.errors import ConfigError, suggest
from torchport_compat.files import StrPath, read_text
from torchport_compat.mapping.layers import Region
from torchport_compat.mapping.plan import MappingPlan
from torchport_compat.mapping.transforms import STEP_NAMES, TRANSPOSE, Steps
from torchport_compat.patterns import TimedRegex
from torchport_compat.printing import listed

FORMAT_VERSION = 1

NameMap = StrPath | Mapping[str, Any]

_KEYS = ("format_version", "rules", "ignore", "keep", "masks")
_GUESSED = "# These layers have the same shape. The pairs are a guess: correct them."
_DISCARDED = "# These are trained weights. Give them rules, or delete this line to discard them."
_RULE_KEYS = ("from", "to", "transform", "into")
_TRANSFORMS: dict[str, Steps] = {"none": (), "transpose": (TRANSPOSE,)}


class NamePattern:
    """A whole name, in which `*` stands for any text; or `re:` and a regular expression."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._is_regex = text.startswith("re:")
        self.is_literal = not self._is_regex and "*" not in text
        source = text[3:] if self._is_regex else "(.*)".join(map(re.escape, text.split("*")))
        self._regex = None if self.is_literal else TimedRegex(source, f"The pattern {text!r}")

    def select(self, names: Mapping[str, Any]) -> list[str]:
        """The names that match. An object checkpoint's may be given without their suffix."""
        if self._regex is None:
            return [name for name in (self.text, self.text + VALUE_SUFFIX) if name in names]
        return list(self._matches(names))

    def substitute(self, name: str, template: str) -> str:
        """Fill `template` with what the wildcards or groups matched in `name`."""
        found = self._matches([name]).get(name)
        if found is None:
            return template
        if self._is_regex:
            try:
                return found.expand(template)
            except (regex.error, IndexError) as error:
                raise ConfigError(
                    f"{template!r} does not go with {self.text!r}: {error}."
                ) from error
        groups = iter(found.groups())
        return re.sub(r"\*", lambda _: next(groups, "*").replace("/", "."), template)

    def _matches(self, names: Iterable[str]) -> dict[str, regex.Match[str]]:
        if self._regex is None:
            return {}
        short = {name: name.removesuffix(VALUE_SUFFIX) for name in names}
        found = self._regex.matches({*short, *short.values()}, whole=True)
        return {name: m for name in short if (m := found.get(short[name]) or found.get(name))}


@dataclass(frozen=True)
class Rule:
    """Sends variables or layers to parameters or layers. With no `steps`, they are worked out."""

    source: NamePattern
    target: str
    steps: Steps | None = None
    region: Region | None = None


@dataclass(frozen=True)
class Rules:
    """A map: its rules, the variables to ignore, the parameters to keep, and masks' variables."""

    rules: tuple[Rule, ...] = ()
    ignore: tuple[NamePattern, ...] = ()
    keep: tuple[NamePattern, ...] = ()
    masks: Mapping[str, str] = field(default_factory=dict)


def read_rules(name_map: NameMap | Rules | None) -> Rules:
    """Read a map from a file, its text or a dict, which may be just `{TensorFlow's name: ours}`."""
    if name_map is None or isinstance(name_map, Rules):
        return name_map or Rules()
    is_file = False
    if isinstance(name_map, str) and "\n" in name_map:
        document = parse_yaml(name_map, "name_map")
    elif isinstance(name_map, str | os.PathLike):
        is_file, document = True, read_settings(name_map)
    else:
        document = name_map
    try:
        if not isinstance(document, Mapping):
            raise ConfigError(f"expected a path or a dict, got a {type(document).__name__}.")
        if document.keys().isdisjoint(_KEYS):
            document = {
                "rules": [
                    {"from": key, "to": to} for key, to in document.items() if to is not None
                ],
                "ignore": [key for key, to in document.items() if to is None],
            }
        return _parse(document)
    except ConfigError as error:
        raise ConfigError(f"{name_map if is_file else 'name_map'}: {error}") from error


def draft_map(plan: MappingPlan, rules: Rules) -> str:
    """A map that settles what `plan` left open, for the user to correct. It includes `rules`."""
    lines = [f"format_version: {FORMAT_VERSION}"]
    entries = [f"  - {_flow(_as_data(rule))}" for rule in rules.rules]
    guessed: set[str] = set()
    for sources, targets in plan.ambiguous:
        entries.append(f"  {_GUESSED}")
        for source, target in zip(sources, targets, strict=False):
            pair = {"from": literal(source.name), "to": target.name}
            entries.append(f"  - {_flow(pair)}")
            guessed.update(port.name for port in (*source.ports, *target.ports))
    lines += ["rules:", *entries] if entries else ["rules: []  # - {from: a/kernel, to: b.weight}"]
    unused = [*plan.unused, *(mismatch.variable for mismatch in plan.mismatched)]
    missing = [*plan.missing, *(mismatch.parameter for mismatch in plan.mismatched)]
    for key, meaning, patterns, names in (
        ("ignore", "variables that are not loaded", rules.ignore, unused),
        ("keep", "parameters that stay as they are", rules.keep, missing),
    ):
        left = [literal(name) for name in dict.fromkeys(names) if name not in guessed]
        if texts := [pattern.text for pattern in patterns] + left:
            items = [f"  - {_flow([text])[1:-1]}" for text in texts]
            if key == "ignore" and left:
                items.insert(len(patterns), f"  {_DISCARDED}")
            lines += [f"{key}:  # {meaning}", *items]
    if rules.masks:
        lines.append(f"masks: {_flow(dict(rules.masks))}")
    return "\n".join(lines) + "\n"


def draft_warnings(name_map: NameMap | None, plan: MappingPlan) -> Iterator[str]:
    """What a draft had left for the user to decide, if it came back with the remarks in."""
    if not isinstance(name_map, str | os.PathLike):
        return
    text = name_map if isinstance(name_map, str) and "\n" in name_map else read_text(name_map)
    if _GUESSED in text:
        yield "The draft's pairs of layers are a guess. Check them, and delete its comment."
    if _DISCARDED in text and plan.ignored:
        yield (
            f"The draft discards the trained weights {listed(plan.ignored)}. Give them rules, or "
            "delete its comment if the module has no use for them."
        )


def literal(name: str) -> str:
    """The pattern that matches just this name."""
    return f"re:{re.escape(name)}" if "*" in name or name.startswith("re:") else name


def _flow(value: object) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf).strip()


def _as_data(rule: Rule) -> dict[str, Any]:
    data: dict[str, Any] = {"from": rule.source.text, "to": rule.target}
    if rule.steps is not None:
        data["transform"] = [{k: list(v) for k, v in step.items()} for step in rule.steps]
    return data | ({"into": list(rule.region)} if rule.region else {})


def _parse(document: Mapping[str, Any]) -> Rules:
    version = document.get("format_version", FORMAT_VERSION)
    version = int(version) if isinstance(version, str) and version.isdecimal() else version
    if type(version) is not int or version < 1:
        raise ConfigError(f"format_version must be a whole number from 1, not {version!r}.")
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"this map has format version {version}, and this torchport reads up to "
            f"{FORMAT_VERSION}. Upgrade torchport."
        )
    _refuse_unknown(document, _KEYS, "a map")
    masks = document.get("masks") or {}
    if not isinstance(masks, Mapping):
        raise ConfigError("masks must map each mask's name to its variable's.")
    return Rules(
        tuple(_rule(entry) for entry in _items(document, "rules")),
        tuple(NamePattern(_name(text, "ignore")) for text in _items(document, "ignore")),
        tuple(NamePattern(_name(text, "keep")) for text in _items(document, "keep")),
        {_name(mask, "masks"): _name(variable, "masks") for mask, variable in masks.items()},
    )


def _items(document: Mapping[str, Any], key: str) -> list[Any]:
    items = document.get(key) or []
    return list(items) if isinstance(items, list | tuple) else [items]


def _refuse_unknown(keys: Iterable[Any], known: tuple[str, ...], what: str) -> None:
    for key in keys:
        if key not in known:
            raise ConfigError(
                f"{what} has no {key!r}.{suggest(key, known)} It can have: {', '.join(known)}."
            )


def _name(value: object, where: str) -> str:
    if type(value) is int:  # a layer of an nn.Sequential
        return str(value)
    if value is None:
        raise ConfigError(f"a `{where}` is empty. Give it a name.")
    if not isinstance(value, str):
        raise ConfigError(f"`{where}` takes names, not {value!r}. Put the name in quotes.")
    return value


def _rule(entry: object) -> Rule:
    if isinstance(entry, Mapping):
        _refuse_unknown(entry, _RULE_KEYS, "a rule")
    if not isinstance(entry, Mapping) or not {"from", "to"} <= entry.keys():
        raise ConfigError(f"a rule needs `from` and `to`, but one is {entry!r}.")
    transform, into = entry.get("transform"), entry.get("into")
    if into is not None and not (_are_numbers(into, int) and len(into) == 3):
        raise ConfigError(f"`into` takes [axis, start, stop], not {into!r}.")
    if into is not None and transform is None:
        raise ConfigError("a rule with `into` needs a `transform` too, if only `none`.")
    return Rule(
        NamePattern(_name(entry["from"], "from")),
        _name(entry["to"], "to"),
        None if transform is None else _steps(transform),
        None if into is None else (into[0], into[1], into[2]),
    )


def _steps(transform: object) -> Steps:
    steps: Steps = ()
    for step in transform if isinstance(transform, list | tuple) else [transform]:
        if isinstance(step, str) and step in _TRANSFORMS:
            steps += _TRANSFORMS[step]
        elif isinstance(step, Mapping) and len(step) == 1:
            _refuse_unknown(step, STEP_NAMES, "a transform")
            ((name, numbers),) = step.items()
            if not _are_numbers(numbers, int, *[float] * (name == "add")):
                raise ConfigError(f"`{name}` takes a list of whole numbers, not {numbers!r}.")
            steps += ({name: list(numbers)},)
        else:
            raise ConfigError(
                f"{step!r} is not a transform. Use none, transpose, or a list of steps such as "
                "[{permute: [3, 2, 0, 1]}]."
            )
    return steps


def _are_numbers(values: Any, *kinds: type) -> bool:
    return isinstance(values, list | tuple) and all(type(value) in kinds for value in values)
