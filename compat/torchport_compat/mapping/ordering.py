"""Putting layers of one shape in order, on each side, or finding that nothing says their order."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cmp_to_key
from itertools import pairwise

from torchport_compat.mapping.flow import Flow
from torchport_compat.mapping.layers import Layer
from torchport_compat.mapping.names import NameParts, compare_parts

Span = tuple[float, float]

_DEFAULT_NAME = (
    r"(dense|embedding|lstm|gru|simple_rnn|\w*conv\dd(?:_transpose)?|\w+_normalization)"
    r"(?:_([0-9]{1,9}))?"
)


class Ordering:
    """The order of execution, as far as it is known and as the pairs made so far reveal it."""

    def __init__(
        self, targets: Sequence[Layer], partners: Mapping[Layer, Layer], flow: Flow
    ) -> None:
        """`targets` come in declared order. `partners` is a live view of the pairs, both ways."""
        self._declared = {target: place for place, target in enumerate(targets)}
        self._partners, self._flow = partners, flow
        self._spans: dict[NameParts, Span] = {}  # when each scope's known layers run

    def note(self, source: Layer, target: Layer) -> None:
        """Learn from a pair when the source's scopes run."""
        when = self.when(target)
        for length in range(1, len(source.path) + 1):
            first, last = self._spans.get(source.path[:length], (math.inf, -math.inf))
            self._spans[source.path[:length]] = (min(first, when), max(last, when))

    def when(self, target: Layer) -> float:
        """A target's place. Those that did not run come last, as they were declared."""
        if target.position is None:
            return 2**32 + self._declared.get(target, 0)
        return target.position

    def line_up(
        self, sources: Sequence[Layer], targets: Sequence[Layer]
    ) -> tuple[list[Layer], list[Layer]] | None:
        """Both sides in order, or None if either's order is unknown."""
        ran = sorted((t for t in targets if t.position is not None), key=self.when)
        targets = sorted(targets, key=lambda target: self._declared.get(target, 0))
        if len(ran) == len(targets):
            targets = ran
        elif ran != [target for target in targets if target.position is not None]:
            return None  # some did not run, and the declared order is known to mislead
        if (numbered := _as_keras_numbered(sources)) and self._can_feed(numbered, targets):
            return numbered, targets
        sources = sorted(sources, key=cmp_to_key(self._compare))
        if any(self._compare(a, b) >= 0 for a, b in pairwise(sources)):
            return None
        is_by_number = not any(self._spans_of(a, b) for a, b in pairwise(sources))
        if sources[0].parents is None and is_by_number and (following := self._by_parents(targets)):
            return sources, following
        return (sources, targets) if self._keeps_scopes_whole(sources, targets) else None

    def comes_before(self, a: Layer, b: Layer) -> bool:
        return self._compare(a, b) < 0

    def _can_feed(self, sources: Sequence[Layer], targets: Sequence[Layer]) -> bool:
        """Whether the targets branch, and each source is stored before those it would feed."""
        apart = set(self._flow.side_by_side(targets))
        return bool(apart) and all(
            ours in apart or compare_as_made(*theirs) < 0
            for theirs, ours in zip(pairwise(sources), pairwise(targets), strict=False)
        )

    def _compare(self, a: Layer, b: Layer) -> int:
        if spans := self._spans_of(a, b):
            return -1 if spans[0] < spans[1] else 1
        return compare_as_made(a, b)

    def _spans_of(self, a: Layer, b: Layer) -> tuple[Span, Span] | None:
        """When two layers' scopes run, if only that is known and one ends before the other starts.

        This outranks numbers, since a decoder may number its scopes downwards.
        """
        scopes = _first_distinct_scopes(a, b)
        if scopes is None or a.position is not None or b.position is not None:
            return None
        first, second = map(self._spans.get, scopes)
        if first and second and (first[1] < second[0] or second[1] < first[0]):
            return first, second
        return None

    def _keeps_scopes_whole(self, sources: Sequence[Layer], targets: Sequence[Layer]) -> bool:
        """Where scopes gave the order, whether each layer then runs along with its own scope."""
        for (a, early), (b, late) in pairwise(zip(sources, targets, strict=False)):
            spans = self._spans_of(a, b)
            if spans and (self.when(early) > spans[1][0] or self.when(late) < spans[0][1]):
                return False
        return True

    def _by_parents(self, targets: Sequence[Layer]) -> list[Layer] | None:
        """Order targets as TensorFlow made the layers that feed them.

        A block may run its shortcut first on one side and last on the other. Each batch norm has
        to follow its own convolution all the same.
        """
        feeders = {}
        for target in targets:
            if len(target.parents or ()) != 1 or not target.parents:
                return None
            feeders[target] = self._partners.get(target.parents[0])
        known = {target: source for target, source in feeders.items() if source is not None}
        if len(known) < len(targets):
            return None
        key = cmp_to_key(compare_as_made)
        ordered = sorted(targets, key=lambda target: key(known[target]))
        pairs = [(known[a], known[b]) for a, b in pairwise(ordered)]
        return ordered if all(a is b or compare_as_made(a, b) < 0 for a, b in pairs) else None


def _as_keras_numbered(sources: Sequence[Layer]) -> list[Layer] | None:
    """Keras's layers by their default names: `dense`, `dense_1`.

    It stores a functional model's layers by depth, which interleaves branches. Only these numbers
    say in which order they were made.
    """
    names = {source: name for source in sources if (name := _default_name(source))}
    is_keras = all(source.is_from_objects for source in sources)
    if not is_keras or len(set(names.values())) < len(sources):
        return None
    kinds = {kind for kind, _ in names.values()}
    return sorted(sources, key=names.__getitem__) if len(kinds) == 1 else None


def _default_name(source: Layer) -> tuple[str, int] | None:
    """The kind and the number in the name that Keras gave a layer: `dense_3`."""
    path = (source.aliases or (source.path,))[0]
    name = next(filter(None, (re.fullmatch(_DEFAULT_NAME, part) for part in reversed(path))), None)
    return (name[1], int(name[2] or 0)) if name else None


def _compare_default_names(a: Layer, b: Layer) -> int:
    first, second = _default_name(a), _default_name(b)
    if first is None or second is None or first[0] != second[0]:
        return 0
    return (first > second) - (first < second)


def is_order_guessed(a: Layer, b: Layer) -> bool:
    """Whether the file says only when two layers were made or stored, and not when they run."""
    if a.unordered_in is None or b.unordered_in is None:
        return False
    if a.unordered_in == b.unordered_in:
        return True
    # With no configuration, Keras 3 numbers each class by itself.
    scopes = _first_distinct_scopes(a, b) if a.position is None else None
    return scopes is not None and not compare_parts(scopes[0][-1], scopes[1][-1])


def compare_as_made(a: Layer, b: Layer) -> int:
    """Which TensorFlow made first, by its records or by their names. 0 if neither says."""
    has_places = a.position is not None and b.position is not None and a.position != b.position
    # Without aliases, a Keras 3 file's paths hold its own numbers, which start anew in each list.
    has_names = has_places or bool(a.aliases and b.aliases)
    if has_names and is_order_guessed(a, b) and (by_number := _compare_default_names(a, b)):
        return by_number
    if has_places:
        return -1 if (a.position or 0) < (b.position or 0) else 1
    if (a.parents is None) != (b.parents is None):
        return -1 if b.parents is None else 1  # the graph does not use one of them
    scopes = _first_distinct_scopes(a, b)
    if scopes is None:
        return (len(a.path) > len(b.path)) - (len(a.path) < len(b.path))
    return compare_parts(scopes[0][-1], scopes[1][-1])


def _first_distinct_scopes(a: Layer, b: Layer) -> tuple[NameParts, NameParts] | None:
    """The two paths up to the first part in which they differ."""
    for length, (x, y) in enumerate(zip(a.path, b.path, strict=False), 1):
        if x != y:
            return a.path[:length], b.path[:length]
    return None
