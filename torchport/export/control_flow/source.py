"""Finding a function's statements, and the variables that they read and write."""

import ast
import linecache
import re
from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache
from types import FunctionType

_NOT_FOLLOWED = (
    *(ast.With, ast.Try, ast.Match, ast.Global, ast.Nonlocal, ast.NamedExpr),
    *(ast.Yield, ast.YieldFrom, ast.Await),
)
_IN_PLACE = re.compile(r"[a-z]\w*_")  # as torch names such methods


def body_of(function: FunctionType) -> list[ast.stmt] | None:
    """A function's statements, if its source is at hand and they can run one by one."""
    code, scope = function.__code__, function.__globals__
    if code.co_freevars:
        return None
    # A model that was translated in memory has no file.
    text = scope.get("__source__") or "".join(linecache.getlines(code.co_filename, scope))
    node = _definitions(text).get((code.co_name, code.co_firstlineno))
    return None if node is None or contains(node.body, *_NOT_FOLLOWED) else deepcopy(node.body)


@lru_cache(maxsize=8)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:  # the file has changed since it was imported
        return {}
    return {(node.name, node.lineno): node for node in nodes if isinstance(node, ast.FunctionDef)}


def contains(block: Sequence[ast.AST], *kinds: type[ast.AST]) -> bool:
    return any(isinstance(node, kinds) for part in block for node in ast.walk(part))


def assigned(block: Sequence[ast.AST]) -> set[str]:
    return _names(block, ast.Store)


def filled(block: Sequence[ast.AST]) -> set[str]:
    """The variables whose items are set, or that are appended to."""
    owners: list[ast.expr] = []
    for node in (node for part in block for node in ast.walk(part)):
        if isinstance(node, ast.Subscript | ast.Attribute):
            is_written = isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") == "append"
            owners += [node.value] if is_written else []
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            owners += node.value.args[:2]  # a helper may do it
    names = {owner.id for owner in owners if isinstance(owner, ast.Name)}
    nodes = [node for part in block for node in ast.walk(part) if isinstance(node, ast.Assign)]
    renamings = [x for x in nodes if isinstance(x.value, ast.Name | ast.Tuple)]
    for _ in renamings:  # after `a = b`, a write to `a` is one to `b`
        names |= _names([x.value for x in renamings if assigned([x]) & names], ast.Load)
    return names


def augmented(block: Sequence[ast.AST]) -> set[str]:
    """The variables whose tensors may change in place, as by `x += 1` or `x.add_(1)`."""
    return {x.id for x in _changed_in_place(block) if isinstance(x, ast.Name)}


def changes_attribute(block: Sequence[ast.AST]) -> bool:
    """Whether `block` sets an attribute, or changes one in place."""
    nodes = [node for part in block for node in ast.walk(part)]
    places = _changed_in_place(block)
    places += [x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)]
    places += [x.value for x in nodes if isinstance(x, ast.Attribute) and x.attr == "append"]
    return any(
        isinstance(x.value if isinstance(x, ast.Subscript) else x, ast.Attribute) for x in places
    )


def _changed_in_place(block: Sequence[ast.AST]) -> list[ast.AST]:
    nodes = [node for part in block for node in ast.walk(part)]
    methods = [x for x in nodes if isinstance(x, ast.Attribute) and _IN_PLACE.fullmatch(x.attr)]
    return [*(x.target for x in nodes if isinstance(x, ast.AugAssign)), *(x.value for x in methods)]


def needed(block: Sequence[ast.stmt], later: set[str]) -> set[str]:
    """The variables that must have a value before `block`, if `later` must after it."""
    for node in reversed(block):
        if isinstance(node, ast.If):
            inner = needed(node.body, later) | needed(node.orelse, later)
            later = inner | _names([node.test], ast.Load)
        elif isinstance(node, ast.For):
            inner = needed(node.body, later) - assigned([node.target])
            later = later | inner | _names([node.iter], ast.Load)
        elif isinstance(node, ast.While):
            later = later | _names([node.test], ast.Load)
            later |= needed(node.body, later)
        elif isinstance(node, ast.AugAssign):
            later = later | assigned([node]) | _names([node], ast.Load)
        else:
            later = later - assigned([node]) | _names([node], ast.Load)
    return later


def _names(block: Sequence[ast.AST], use: type[ast.AST]) -> set[str]:
    """The variables that `block` loads or stores, without those of its comprehensions."""
    found = set()
    for node in block:
        if isinstance(node, ast.Name) and isinstance(node.ctx, use):
            found.add(node.id)
        inner = _names([*ast.iter_child_nodes(node)], use)
        if generators := getattr(node, "generators", None):
            inner -= assigned([each.target for each in generators])
            inner |= _names([generators[0].iter], use)  # which is evaluated outside
        found |= inner
    return found
