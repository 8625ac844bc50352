"""Finding a function's statements, and the variables that they read and write."""

import ast
import linecache
from collections.abc import Sequence
from types import FunctionType

_NOT_FOLLOWED = (
    *(ast.With, ast.Try, ast.Match, ast.Global, ast.Nonlocal, ast.NamedExpr),
    *(ast.Yield, ast.YieldFrom, ast.Await),
)


def body_of(function: FunctionType) -> list[ast.stmt] | None:
    """A function's statements, if its source is at hand and they can run one by one."""
    code, scope = function.__code__, function.__globals__
    if code.co_freevars:
        return None
    # A model that was translated in memory has no file.
    text = scope.get("__source__") or "".join(linecache.getlines(code.co_filename, scope))
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:  # the file has changed since it was imported
        return None
    place = code.co_name, code.co_firstlineno
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and (node.name, node.lineno) == place:
            return None if contains(node.body, *_NOT_FOLLOWED) else node.body
    return None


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
    return {owner.id for owner in owners if isinstance(owner, ast.Name)}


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
    nodes = (node for part in block for node in ast.walk(part))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}
