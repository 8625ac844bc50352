"""Finding the tensors in nested arguments and results, and giving each a name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torchport_compat.errors import ConfigError, suggest
from torchport_compat.torch_utils.trees import KeyPath, leaves_with_paths

Names = Sequence[str] | Mapping[str, str]


def named_tensors(value: Any, root: KeyPath = ()) -> dict[str, Tensor]:
    """The tensors in `value`, in order, under the shortest names that tell them apart.

    Example:
        >>> a = b = c = torch.zeros(1)
        >>> list(named_tensors({"x": [a, b], "features": {"image": c}}))
        ['x_1', 'x_2', 'image']
    """
    found = [(path, x) for path, x in leaves_with_paths(value, root) if isinstance(x, Tensor)]
    short = [path_name(_from_first_key(path)) for path, _ in found]
    uses = Counter(short)
    tensors: dict[str, Tensor] = {}
    for name, (path, tensor) in zip(short, found, strict=True):
        tensors[unused_name(name if uses[name] == 1 else path_name(path), tensors)] = tensor
    return tensors


def unused_name(name: str, taken: Mapping[str, object] | Sequence[str], suffix: str = "_") -> str:
    """Add `suffix` to `name` until it is free."""
    while not name or name in taken:
        name += suffix
    return name


def renamed(names: Sequence[str], wanted: Names | None, argument: str) -> list[str]:
    """Apply the user's names: one for each tensor in order, or a mapping from old to new."""
    if wanted is None:
        return list(names)
    if isinstance(wanted, Mapping):
        check_known(wanted, names, argument)
        wanted = [wanted.get(name, name) for name in names]
    result = [wanted] if isinstance(wanted, str) else list(wanted)
    if len(set(result)) != len(result) or len(result) != len(names) or not all(result):
        raise ConfigError(
            f"{argument} must give a different name to each of {list(names)}, but is {result}."
        )
    return result


def check_known(given: Names | Mapping[str, object], known: Sequence[str], argument: str) -> None:
    """Refuse a name that is not one of `known`."""
    for name in given:
        if name not in known:
            raise ConfigError(
                f"{argument} names {name!r}, which is not one of {list(known)}."
                f"{suggest(name, known)}"
            )


def _from_first_key(path: KeyPath) -> KeyPath:
    keys = [index for index, step in enumerate(path) if index and isinstance(step, str)]
    return path[keys[0] :] if keys else path


def path_name(path: KeyPath, separator: str = "_") -> str:
    """A key path as text, with positions counted from 1."""
    return separator.join(str(step + 1) if isinstance(step, int) else step for step in path)
