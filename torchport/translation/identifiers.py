"""Turning TensorFlow's names into Python's. Whatever goes in, a plain identifier comes out."""

import keyword
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile

from torchport.translation.imports import IMPORTS

_LONGEST = 40
_MOST_PARTS = 4  # of a scope, in a name
_PLACE = re.compile(r"(?<!_v)\d[a-z]?$")
_NORMS = (["batch", "norm"], ["batch", "normalization"], ["batchnorm"], ["layer", "norm"], ["bn"])
_BUILTINS = """abs all any bool dict enumerate float getattr int isinstance len list max min next
    range reversed round slice str sum super tuple type zip"""
RESERVED = frozenset(
    {*keyword.kwlist, *IMPORTS, *_BUILTINS.split(), "self", "device", "load", "l", "_"}
)


def words(text: str) -> list[str]:
    """The words of a name in any style, in lower case.

    >>> words("BatchNorm_1"), words("Conv2D"), words("LSTMCell")
    (['batch', 'norm', '1'], ['conv2d'], ['lstm', 'cell'])
    """
    text = re.sub(r"(?<=[0-9])D(?![a-z])", "d", text[-4 * _LONGEST :])
    text = text.replace("ReLU", "Relu").replace("p_re_lu", "prelu").replace("re_lu", "relu")
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", text)
    return re.findall(r"[a-z0-9]+", spaced.encode("ascii", "replace").decode().lower())


def identifier(text: str, fallback: str = "value") -> str:
    """A short name in snake case, of ASCII letters, digits and underscores."""
    parts = words(text)
    while len(parts) > 1 and len("_".join(parts)) > _LONGEST:
        parts.pop(0)
    name = "_".join(parts)[:_LONGEST] or fallback
    return f"{fallback}_{name}" if name[0].isdigit() else name


def shared_start(paths: Sequence[Sequence[str]]) -> list[str]:
    """The parts with which all paths begin."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
    return [column[0] for column in columns]


class Namespace:
    """Hands out names that differ from each other and from the reserved ones."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*RESERVED, *reserved}
        self._counts: Counter[str] = Counter()

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def take(self, wanted: str) -> str:
        """`wanted`, or else that with a number."""
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = numbered(wanted, self._counts[wanted] + 1)
        self._taken.add(name)
        return name

    def take_all(self, wanted: Sequence[str]) -> list[str]:
        """`take` for each. Those that want one name are numbered from 1."""
        totals, seen = Counter(wanted), Counter[str]()
        unique = {name: self.take(name) for name in wanted if totals[name] == 1}
        names = []
        for name in wanted:
            seen[name] += 1
            names.append(unique.get(name) or self.take(numbered(name, seen[name])))
        return names


def numbered(name: str, number: int) -> str:
    """ "conv1", but "conv2d_1"."""
    return f"{name}_{number}" if re.search(r"\d", name) else f"{name}{number}"


def shortest_names(scopes: Sequence[str], fallback: str) -> list[str]:
    """For each scope, as few of its last parts as tell it from the others. Equal ones stay so.

    >>> shortest_names(["net/stem", "net/stem/BatchNorm", "net/stage2/conv"], "layer")
    ['stem', 'stem_norm', 'stage2_conv']
    """
    paths = {scope: _parts(scope) or [fallback] for scope in scopes}
    shared = len(shared_start([path[:-1] for path in paths.values() if len(path) > 1]))
    names: dict[str, str] = {}
    for length in range(1, _MOST_PARTS + 1):
        endings = Counter(tuple(path[-length:]) for path in paths.values())
        for scope, path in paths.items():
            is_telling = endings[tuple(path[-length:])] == 1 and not path[-length:][0][0].isdigit()
            # A number says where in the network a layer is, even if its name is its own.
            is_placed = not any(_PLACE.search(x) for x in path[shared:-length])
            if scope not in names and ((is_telling and is_placed) or length == _MOST_PARTS):
                names[scope] = identifier("_".join(path[-length:]), fallback)
    for scope in paths:
        outer, _, inner = scope.rpartition("/")
        if outer in names and words(inner)[-2:] in _NORMS:
            names[scope] = f"{names[outer]}_norm"
    return [names[scope] for scope in scopes]


def _parts(scope: str) -> list[str]:
    """The parts of a scope, less each that the next repeats, as "conv1" in "conv1/conv1_bias"."""
    parts = ["_".join(found) for part in scope.split("/")[-8:] if (found := words(part))]
    pairs = zip(parts, [*parts[1:], ""], strict=False)
    return [part for part, inner in pairs if not f"{inner}_".startswith(f"{part}_")]
