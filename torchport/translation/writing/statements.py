"""The statements of a function, before anything in them has a name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torchport.translation.code import Code, leaves
from torchport.translation.ir import Value


@dataclass(eq=False, slots=True)
class Local:
    """A local variable. `hint` is what to call it, if not after the value that it holds."""

    value: Value | None = None
    hint: str = ""


@dataclass(frozen=True, slots=True)
class Member:
    """An attribute of the module: a layer, a block, a variable or a stored constant."""

    target: Any


@dataclass(frozen=True, slots=True)
class Global:
    """A name of the generated file: a setting, or a function that the user is to write."""

    target: Any


@dataclass(eq=False, slots=True)
class Statement:
    """One statement.

    Attributes:
        kind: "assign", "do" (whose `value` is a template of statements), or Python's keyword.
        value: What is assigned or returned, the condition, or what a loop runs over.
        scope: The name of the node that it came from.
        pinned: Whether it must stay a statement of its own, in its place.
    """

    kind: Literal["assign", "do", "if", "for", "while", "return"]
    targets: tuple[Local, ...] = ()
    value: Any = None
    scope: str = ""
    body: list["Statement"] = field(default_factory=list)
    orelse: list["Statement"] = field(default_factory=list)
    pinned: bool = False


@dataclass(eq=False)
class Function:
    """A method or a function. Its last statement returns."""

    parameters: list[Local]
    body: list[Statement]
    results: tuple[Value | None, ...]


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    """All statements in the order of the source, nested ones too."""
    for statement in block:
        yield statement
        if statement.body or statement.orelse:
            yield from walk((*statement.body, *statement.orelse))


def reads(statement: Statement) -> list[Local]:
    """The locals that a statement's own expression reads, once for each time that it does."""
    return [leaf for leaf in leaves(statement.value) if type(leaf) is Local]


def members(block: Iterable[Statement]) -> list[Any]:
    """What the statements use of the module, in the order in which it first runs."""
    used = (leaf for statement in walk(block) for leaf in _as_run(statement.value))
    return list(dict.fromkeys(leaf.target for leaf in used))


def _as_run(item: Any) -> list[Member]:
    """A layer runs after its arguments."""
    if type(item) is Code:
        is_call = item.template.startswith("{}(")
        return _as_run((*item.args[1:], item.args[0]) if is_call else item.args)
    if type(item) in (list, tuple):
        return [member for part in item for member in _as_run(part)]
    return [leaf for leaf in leaves(item) if type(leaf) is Member]
