"""Short ways of naming some of a network's parameters."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence


def patterns(chosen: Collection[str], names: Sequence[str]) -> list[str]:
    """Few patterns, such as "encoder.*" and "*.bias", that match `chosen` and no other name."""
    matched = defaultdict(set)
    for name in names:
        for pattern in _patterns_of(name):
            matched[pattern].add(name)
    left, found = set(chosen), []
    exact = {pattern: own for pattern, own in matched.items() if own <= left}
    for pattern in sorted(exact, key=lambda pattern: -len(exact[pattern])):
        if not left.isdisjoint(exact[pattern]):
            found.append(pattern)
            left -= exact[pattern]
    return found


def _patterns_of(name: str) -> Iterator[str]:
    parts = name.split(".")
    yield from ("*", name)
    for cut in range(1, len(parts)):
        yield ".".join([*parts[:cut], "*"])
    for cut in range(len(parts) - 1, 0, -1):
        yield ".".join(["*", *parts[cut:]])
    yield from (f"*.{part}.*" for part in parts[1:-1] if not part.isdigit())
