"""Names for what Keras 3 exports, which has no layers among its objects. Its scopes must serve."""

import re
from collections import Counter
from collections.abc import Callable

from torchport_compat.graph import Graph

_NUMBER = re.compile(r"_\d+$")

Rescope = Callable[[list[str]], list[str]]


def keras_3_names(flat: Graph) -> tuple[dict[str | None, str], Rescope]:
    """A path for each variable's key, and what turns a node's scopes into such a path.

    Args:
        flat: The graph, under the names that its file has.
    """
    reads = {
        name: readers[0].name.split("/")[: -2 if readers[0].op == "ReadVariableOp" else -1]
        for name in flat.variables
        if (readers := flat.consumers[name])
    }
    roots = {parts[0] for parts in reads.values() if parts}
    # Most versions open each scope twice, so that the ops of "dense" lie in "dense_1".
    is_numbered = any(
        (layer := name.partition("/")[0]) not in parts and layer in map(_unnumbered, parts)
        for name, parts in reads.items()
    )

    def rescope(parts: list[str]) -> list[str]:
        parts = parts[len(roots) == 1 and not roots.isdisjoint(parts[:1]) :]  # the model's own
        return [*map(_unnumbered, parts)] if is_numbered else parts

    # Layers that are built inside another's call get that one's scope for their variables.
    namesakes = Counter(map(_unnumbered, flat.variables))
    models = {*map(_unnumbered, roots), *roots} if len(roots) == 1 else set()
    paths = {}
    for name, variable in flat.variables.items():
        *scopes, leaf = name.split("/")
        if scopes and namesakes[_unnumbered(name)] > 1:
            scopes = rescope(reads.get(name, [])) or scopes
        leaf = _unnumbered(leaf) if scopes else leaf
        paths[variable.key] = "/".join([*scopes[not models.isdisjoint(scopes[:1]) :], leaf])
    return paths, rescope


def _unnumbered(name: str) -> str:
    return _NUMBER.sub("", name)
