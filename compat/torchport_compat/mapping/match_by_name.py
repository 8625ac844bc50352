"""The evidence of names: layers that are called alike, and words that tell layers apart."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torchport_compat.mapping.layers import Layer
from torchport_compat.mapping.names import Token, spell_out, telling_words, tokens

Ending = tuple[Token, ...]


class Candidates(NamedTuple):
    """Layers that could pair with each other. `named` if words singled them out."""

    sources: list[Layer]
    targets: list[Layer]
    named: bool = False


def same_named(sources: Sequence[Layer], targets: Sequence[Layer]) -> list[tuple[Layer, Layer]]:
    """The pairs whose paths end alike, where no other layer's does. Longer endings come first.

    Numbers count only where both sides number alike: the module's `dense_1` is not TensorFlow's
    if TensorFlow began with `dense`.
    """
    sides = [_by_ending(sources), _by_ending(targets)]
    numbers: list[dict[Ending, list[Ending]]] = [defaultdict(list), defaultdict(list)]
    for side, families in zip(sides, numbers, strict=True):
        for ending in side:
            families[_only(str, ending)].append(_only(int, ending))
    trusted = {
        family
        for family, theirs in numbers[0].items()
        if family and _number_alike(family, sorted(theirs), sorted(numbers[1][family]))
    }
    pairs = []
    taken: set[Layer] = set()
    for ending in sorted(sides[0], key=len, reverse=True):
        found = [*sides[0][ending], *sides[1].get(ending, ())]
        is_pair = len(found) == 2 and ending in sides[1] and _only(str, ending) in trusted
        if is_pair and taken.isdisjoint(found):
            pairs.append((found[0], found[1]))
            taken.update(found)
    return pairs


def narrow(group: Candidates) -> Iterator[Candidates]:
    """Split candidates by traits, then by words, that as many layers have on both sides."""
    if len(group.sources) + len(group.targets) > 2:
        parts = _split(group, lambda layer: layer.traits, named=group.named)
        if len(parts) == 1:
            words = {layer: _words(layer) for layer in (*group.sources, *group.targets)}
            vocabulary = frozenset().union(*(words[source] for source in group.sources))
            ours = frozenset().union(*(words[target] for target in group.targets))
            spelled = {word: spell_out(word, vocabulary) for word in ours}
            words |= {t: frozenset(spelled[word] for word in words[t]) for t in group.targets}
            parts = _split(group, words.__getitem__, named=True)
        if len(parts) > 1:
            for part in parts:
                yield from narrow(part)
            return
    yield group


def by_roles(group: Candidates) -> list[Candidates]:
    """Split candidates by which tensors they have, such as a bias. It is the last resort."""
    return _split(group, lambda layer: frozenset(port.role for port in layer.ports), named=False)


def _split(
    group: Candidates, features: Callable[[Layer], frozenset[str]], *, named: bool
) -> list[Candidates]:
    theirs = Counter(feature for layer in group.sources for feature in features(layer))
    ours = Counter(feature for layer in group.targets for feature in features(layer))
    shared = {feature for feature, count in theirs.items() if ours[feature] == count}
    parts: dict[frozenset[str], Candidates] = defaultdict(lambda: Candidates([], [], named))
    for source in group.sources:
        parts[features(source) & shared].sources.append(source)
    for target in group.targets:
        parts[features(target) & shared].targets.append(target)
    even = [part for part in parts.values() if len(part.sources) == len(part.targets)]
    uneven = [part for part in parts.values() if len(part.sources) != len(part.targets)]
    rest = Candidates(
        [source for part in uneven for source in part.sources],
        [target for part in uneven for target in part.targets],
        group.named,
    )
    return [*even, rest] if uneven else even


def _number_alike(family: Ending, theirs: list[Ending], ours: list[Ending]) -> bool:
    """Names such as `dense` were handed out in turn, so one more on a side may shift them all."""
    shared = min(len(theirs), len(ours)) if telling_words(map(str, family)) else None
    return theirs[:shared] == ours[:shared]


def _words(layer: Layer) -> frozenset[str]:
    return telling_words(part for path in (layer.path, *layer.aliases) for part in path)


def _by_ending(layers: Sequence[Layer]) -> dict[Ending, list[Layer]]:
    found = defaultdict(list)
    for layer in layers:
        endings: dict[Ending, None] = {}
        for path in (layer.path, *layer.aliases):
            ending: Ending = ()
            for part in reversed(path):
                ending = tokens(part) + ending
                endings[ending] = None
        for ending in endings:
            found[ending].append(layer)
    return found


def _only(kind: type, ending: Ending) -> Ending:
    return tuple(token for token in ending if isinstance(token, kind))
