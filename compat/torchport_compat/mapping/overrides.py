"""Applying the user's rules to the two sides."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from torchport_compat.errors import ConfigError, suggest
from torchport_compat.mapping.layers import Layer
from torchport_compat.mapping.match_tensors import TensorMatcher
from torchport_compat.mapping.pairing import Basis
from torchport_compat.mapping.plan import Match
from torchport_compat.mapping.rules import NamePattern, Rule
from torchport_compat.mapping.transforms import Shape, describe, shape_after
from torchport_compat.printing import listed


def select(patterns: Sequence[NamePattern], names: Mapping[str, object], what: str) -> list[str]:
    """The names that match a pattern or lie under one. A pattern that finds none is an error."""
    selected: dict[str, None] = {}
    for pattern in patterns:
        found = pattern.select(names)
        if not found and pattern.is_literal:
            under = (f"{pattern.text}/", f"{pattern.text}.")
            found = [name for name in names if name.startswith(under)]
        if not found:
            raise ConfigError(
                f"The map's {pattern.text!r} matches no {what}.{suggest(pattern.text, names)}"
            )
        selected |= dict.fromkeys(found)
    return list(selected)


class Overrides:
    """What the rules decide.

    Attributes:
        pairs: Layers that the rules pair. A rule for a kernel takes its bias along.
        matches: Tensors that the rules match one by one.
        stated: The parameters whose transform they give.
    """

    def __init__(
        self, sources: Sequence[Layer], targets: Sequence[Layer], matcher: TensorMatcher
    ) -> None:
        self.pairs: dict[Layer, Layer] = {}  # by target
        self.matches: list[Match] = []
        self.stated: set[str] = set()
        self._matcher = matcher
        self._sources, self._targets = _by_name(sources, "/"), _by_name(targets, ".")
        self._holders = [_by_tensor(sources), _by_tensor(targets)]
        self._filled: dict[str, list[Match]] = defaultdict(list)

    def apply(self, rule: Rule) -> None:
        variables = rule.source.select(self._holders[0])
        scopes = rule.source.select(self._sources)
        # `*` can stand for a layer's name, or for that and the rest of a variable's.
        if scopes and not all(self._has(rule.source.substitute(v, rule.target)) for v in variables):
            variables = []
        scopes = [] if variables else scopes
        if not variables and not scopes:
            text = rule.source.text
            raise ConfigError(
                f"The map's {text!r} matches no weight or layer of the checkpoint that is being "
                f"loaded.{suggest(text, [*self._holders[0], *self._sources])}"
            )
        for name in (*variables, *scopes):
            target = rule.source.substitute(name, rule.target)
            if not self._has(target):
                raise ConfigError(
                    f"The map sends {name} to {target!r}, but the module has no such parameter or "
                    f"layer.{suggest(target, [*self._holders[1], *self._targets])}"
                )
            if variables and target in self._holders[1]:
                self._match_tensors(rule, name, target)
            else:
                self._pair_layers(rule, name, target)

    def _has(self, target: str) -> bool:
        return target in self._holders[1] or target in self._targets

    def _pair_layers(self, rule: Rule, source: str, target: str) -> None:
        sources = self._sources.get(source) or self._holders[0][source]
        targets = self._targets.get(target) or self._holders[1][target]
        if rule.steps is not None:
            raise ConfigError(
                f"The rule for {source} has a transform, so it must name one variable and one "
                "parameter, not layers."
            )
        if len(sources) != 1 or len(targets) != 1:
            names = listed((x.name for x in (sources if len(sources) > 1 else targets)), 6)
            raise ConfigError(
                f"The rule from {source} to {target} covers several layers ({names}). Give each a "
                "rule of its own, or use `*`."
            )
        self._pair(sources[0], targets[0])

    def _pair(self, source: Layer, target: Layer) -> None:
        if self.pairs.setdefault(target, source) is not source:
            raise ConfigError(
                f"The map sends both {self.pairs[target].name} and {source.name} to "
                f"{target.name}. Keep one of the rules."
            )

    def _match_tensors(self, rule: Rule, variable: str, parameter: str) -> None:
        source, target = self._holders[0][variable][0], self._holders[1][parameter][0]
        if (source.ports[0].name, target.ports[0].name) == (
            variable,
            parameter,
        ) and not rule.region:
            self._pair(source, target)
        if rule.steps is not None:
            shape = self._matcher.variables[variable]
            match = Match(variable, parameter, shape, rule.steps, Basis.RULE, rule.region)
            self._check_shape(match)
            self.stated.add(parameter)
            found = [match]
        else:
            found = self._work_out(source, variable, target, parameter)
        for match in found:
            self._claim(match)

    def _work_out(self, source: Layer, variable: str, target: Layer, parameter: str) -> list[Match]:
        """The steps that the two would get as parts of their layers, or else on their own."""
        offer = next(port for port in source.ports if port.name == variable)
        want = next(port for port in target.ports if port.name == parameter)
        found = [
            outcome
            for outcome in self._matcher.bind(source, target, Basis.RULE)
            if outcome.variable == variable and outcome.parameter == parameter
        ] or list(
            self._matcher.bind(
                replace(source, ports=[replace(offer, role=want.role)], cell=None),
                replace(target, ports=[want], cell=None),
                Basis.RULE,
            )
        )
        for outcome in found:
            if not isinstance(outcome, Match):
                raise ConfigError(
                    f"The map sends {variable} to {parameter}, but {outcome.reason}. Correct the "
                    "rule, or give it a transform."
                )
        return [outcome for outcome in found if isinstance(outcome, Match)]

    def _check_shape(self, match: Match) -> None:
        wanted: Shape = self._matcher.parameters[match.parameter]
        start = f"The map sends {match.variable} {list(match.shape)} to {match.parameter}"
        try:
            shape = shape_after(match.shape, match.steps)
            if match.region:
                axis, first, stop = match.region
                wanted = tuple(
                    torch.empty(wanted, device="meta").narrow(axis, first, stop - first).shape
                )
        except (RuntimeError, ValueError, TypeError, IndexError, OverflowError) as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"{start}, but {describe(match.steps)} fails: {reason}.") from error
        if shape != wanted:
            raise ConfigError(
                f"{start}, but its transform gives {list(shape)} where {list(wanted)} is needed."
            )

    def _claim(self, match: Match) -> None:
        for other in self._filled[match.parameter]:
            a, b = match.region, other.region
            is_apart = a and b and a[0] == b[0] and (a[2] <= b[1] or b[2] <= a[1])
            if not is_apart and not match.adds:
                raise ConfigError(
                    f"The map sends both {other.variable} and {match.variable} to "
                    f"{match.parameter}. Keep one of the rules."
                )
        self._filled[match.parameter].append(match)
        self.matches.append(match)


def _by_name(layers: Sequence[Layer], separator: str) -> dict[str, list[Layer]]:
    """Layers under their own names, and under those of the scopes that hold them."""
    found = defaultdict(list)
    for layer in layers:
        for length in range(1, len(layer.path)):
            found[separator.join(layer.path[:length])].append(layer)
    own = defaultdict(list)
    for layer in layers:
        own[layer.name].append(layer)
    return {**found, **own}


def _by_tensor(layers: Sequence[Layer]) -> dict[str, list[Layer]]:
    found = defaultdict(list)
    for layer in layers:
        for name in {port.name: None for port in layer.ports}:
            found[name].append(layer)
    return dict(found)
