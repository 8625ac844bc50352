"""From statements to the tree of a function."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchport.translation.code import code, names, templates
from torchport.translation.ir import Value
from torchport.translation.writing.naming import name_locals
from torchport.translation.writing.source import SourceFile, attribute, docstring, name
from torchport.translation.writing.statements import (
    Function,
    Global,
    Member,
    Statement,
    reads,
    walk,
)


@dataclass(frozen=True)
class Scope:
    """What a function can reach.

    Attributes:
        owner: The path of the module that has the members, such as "self"; "" in a plain function.
        members: The path of each member in that module.
        globals: The name of each setting and each missing function.
    """

    owner: str = ""
    members: Mapping[Any, str] = field(default_factory=dict)
    globals: Mapping[Any, str] = field(default_factory=dict)


def function_tree(
    function: Function, title: str, scope: Scope, file: SourceFile, about: str = ""
) -> ast.FunctionDef:
    """The definition of a function, or of a method if its scope has an owner."""
    local_names = name_locals(function, scope.globals.values(), scope.members)

    def leaf(item: Any) -> ast.expr:
        if type(item) is Member:
            path = f"{scope.owner}.{scope.members[item.target]}"
            return attribute(name("self"), path.removeprefix("self."))
        return name(scope.globals[item.target] if type(item) is Global else local_names[item])

    def block(statements: list[Statement]) -> list[ast.stmt]:
        return [tree for statement in statements for tree in trees(statement)]

    def trees(statement: Statement) -> list[ast.stmt]:
        if statement.kind == "do":
            return file.statements(statement.value.template, *statement.value.args, other=leaf)
        value = file.expression(statement.value, leaf)
        if statement.kind == "return":
            return [ast.Return(value)]
        if statement.kind == "if":
            return [ast.If(value, block(statement.body), block(statement.orelse))]
        if statement.kind == "while":
            return [ast.While(value, block(statement.body), [])]
        targets: list[ast.expr] = [leaf(local) for local in statement.targets]
        target = targets[0] if len(targets) == 1 else ast.Tuple(targets, ast.Store())
        if statement.kind == "for":
            is_read = any(statement.targets[0] in reads(x) for x in walk(statement.body))
            target = target if is_read else name("_")
            return [ast.For(target, value, block(statement.body), [])]
        is_idle = isinstance(value, ast.Name) and getattr(target, "id", None) == value.id
        return [] if is_idle else [_set(target, value)]

    body = block(function.body)
    if any("device" in names(t) for s in walk(function.body) for t in set(templates(s.value))):
        body[:0] = file.statements("device = {}", _device(function, scope), other=leaf)
    parameters = [
        ast.arg(local_names[local], file.expression(_annotation(local.value)))
        for local in function.parameters
    ]
    return definition(
        title,
        [ast.arg("self")] * bool(scope.owner) + parameters,
        [docstring(about, 1 + bool(scope.owner))] * bool(about) + _filled(body),
        file.expression(returned_type(function.results)),
    )


def definition(
    title: str, parameters: list[ast.arg], body: list[ast.stmt], returns: ast.expr
) -> ast.FunctionDef:
    """`def title(parameters) -> returns: body`."""
    arguments = ast.arguments([], parameters, None, [], [], None, [])
    return ast.FunctionDef(name(title).id, arguments, body, [], returns, lineno=1)


def returned_type(results: tuple[Value | None, ...]) -> Any:
    """The annotation for one result, or for a tuple of them."""
    types = tuple(map(_annotation, results))
    if len(types) == 1:
        return types[0]
    is_long = (len(types) > 3 and len(set(types)) == 1) or not types
    return code("tuple[{}, ...]", _annotation(None)) if is_long else code("tuple[{}]", types)


def _annotation(value: Value | None) -> Any:
    if value is None or not (value.host or value.dtype == "list"):
        return code("Tensor")
    if value.dtype == "list":
        return code("list[Tensor]")
    kind = "float" if value.is_float else "bool" if value.dtype == "bool" else "int"
    return code("Sequence[int]" if value.rank else kind)


def _device(function: Function, scope: Scope) -> Any:
    for local in function.parameters:
        if _annotation(local.value).template == "Tensor":
            return code("{}.device", local)
    if scope.members and scope.owner:
        return code("next(iter(self.state_dict().values()), torch.empty(0)).device")
    return code("torch.get_default_device()")


def _set(target: ast.expr, value: ast.expr) -> ast.stmt:
    return ast.Assign([target], value, lineno=1)


def _filled(body: list[ast.stmt]) -> list[ast.stmt]:
    """Mend the branches that held nothing but `x = x`."""
    for tree in body:
        if isinstance(tree, ast.If | ast.For | ast.While):
            tree.body, tree.orelse = _filled(tree.body), _filled(tree.orelse)
            if not tree.body and tree.orelse and isinstance(tree, ast.If):
                tree.test, tree.body, tree.orelse = (
                    ast.UnaryOp(ast.Not(), tree.test),
                    tree.orelse,
                    [],
                )
            tree.body = tree.body or [ast.Pass()]
    return body
