"""The table from ops to expressions."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torchport.translation.code import Code, code

Entry = TypeVar("Entry", bound=Callable[..., Any])

# Each takes the op and its inputs, and gives one expression, or one for each output.
TABLE: dict[str, Callable[..., Any]] = {}
FAMILIES: dict[str, str] = {}  # the file of each entry, by which the manual groups them


class Unsupported(Exception):
    """An op has a setting or an input that its entry cannot translate. The text says which."""


def lowers(*kinds: str) -> Callable[[Entry], Entry]:
    """Enter a function as the translation of these ops."""

    def register(entry: Entry) -> Entry:
        assert TABLE.keys().isdisjoint(kinds), f"{kinds} has two entries"
        TABLE.update(dict.fromkeys(kinds, entry))
        FAMILIES.update(dict.fromkeys(kinds, _family()))
        return entry

    return register


def _family() -> str:
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_globals["__name__"] == __name__:
        frame = frame.f_back
    return str(frame.f_globals["__name__"]).rpartition(".")[2]


def template(kind: str, text: str) -> None:
    """Enter an op that has no settings. Its inputs fill `text`, as tensors."""

    @lowers(kind)
    def entry(_: object, *inputs: Any) -> Code:
        return code(text, *inputs)
