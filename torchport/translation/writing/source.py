"""A generated file: its imports, the helpers that it needs, and its statements."""

import ast
import inspect
import re
import subprocess
import sys
import textwrap
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from typing import Any

from torchport.translation.code import Code, names, templates, to_ast, to_statements
from torchport.translation.identifiers import Namespace
from torchport.translation.imports import IMPORTS
from torchport_compat.errors import printable

LINE_LENGTH = 100
_LONGEST_FORMATTED = 2**22  # characters


class SourceFile:
    """A file that is being written.

    Attributes:
        imports: Its import statements. Those that templates need are added as they are used.
        namespace: Its global names.
    """

    def __init__(self, docstring: str) -> None:
        self.imports: set[str] = set()
        self.namespace = Namespace()
        self._docstring = docstring
        self._helpers: dict[Any, ast.stmt] = {}
        self._body: list[ast.stmt] = []

    def add(self, *statements: ast.stmt) -> None:
        """Append statements."""
        self._body += statements

    def expression(self, item: Any, other: Callable[[Any], Any] | None = None) -> ast.expr:
        """The tree of an expression. `other` turns a leaf that only the caller knows into one."""
        self._import_for(item)
        return to_ast(item, lambda leaf: self._leaf(leaf, other))

    def statements(
        self, template: str, *args: Any, other: Callable[[Any], Any] | None = None
    ) -> list[ast.stmt]:
        """The trees of a template that holds statements."""
        item = Code(template, args)
        self._import_for(item)
        return to_statements(item, lambda leaf: self._leaf(leaf, other))

    def plain_text(self) -> str:
        """The source, with no care for the length of its lines."""
        count = len(list(takewhile(lambda part: isinstance(part, ast.Assign), self._body)))
        settings = [ast.Module(self._body[:count], [])] * bool(count)
        parts: list[Any] = [*settings, *self._helpers.values(), *self._body[count:]]
        head = ast.unparse(ast.Module([docstring(self._docstring, 0)], []))
        body = (ast.unparse(_placed(part)) for part in parts)
        return "\n\n".join([head, *_import_groups(self.imports), *body]) + "\n"

    def text(self) -> str:
        """The source, formatted."""
        text = self.plain_text()
        if len(text) > _LONGEST_FORMATTED:
            return text
        command = [sys.executable, "-I", "-m", "ruff", "format", "--isolated", "--no-cache"]
        return subprocess.run(
            [*command, f"--line-length={LINE_LENGTH}", "-"],
            input=text,
            capture_output=True,
            encoding="utf-8",
            check=True,
        ).stdout

    def _import_for(self, item: Any) -> None:
        for template in set(templates(item)):
            self.imports.update(IMPORTS[name] for name in names(template) if name in IMPORTS)

    def _leaf(self, leaf: Any, other: Callable[[Any], Any] | None) -> ast.expr:
        if isinstance(leaf, ast.expr):
            return leaf
        if inspect.isfunction(leaf) or inspect.isclass(leaf):
            self._copy(leaf)
            return ast.Name(leaf.__name__, ast.Load())
        if other is None:
            raise TypeError(f"{leaf!r} has no source")
        return self.expression(other(leaf), other)

    def _copy(self, helper: Any) -> None:
        if helper in self._helpers:
            return
        definition, module = _definition(helper), vars(sys.modules[helper.__module__])
        for name in sorted({n.id for n in ast.walk(definition) if isinstance(n, ast.Name)}):
            if name in IMPORTS:
                self.imports.add(IMPORTS[name])
            elif name != helper.__name__ and _is_beside(module.get(name), helper):
                self._copy(module[name])
        self._helpers[helper] = definition


def name(text: str) -> ast.Name:
    """An identifier as an expression."""
    if not (text.isascii() and text.isidentifier()):
        raise ValueError(f"{text!r} is no identifier")
    return ast.Name(text, ast.Load())


def attribute(base: ast.expr, path: str) -> ast.expr:
    """`base.a.b`, or `base.a[0]` for "a.0"."""
    for part in path.split("."):
        if part.isdigit():
            base = ast.Subscript(base, ast.Constant(int(part)), ast.Load())
        else:
            base = ast.Attribute(base, name(part).id, ast.Load())
    return base


def docstring(text: str, depth: int) -> ast.stmt:
    """A docstring, wrapped for a body that is indented `depth` times."""
    indent, width = "    " * depth, LINE_LENGTH - 4 * depth - 6
    safe = printable(text, keep_lines=True).replace("\\", "/").replace('"', "'")
    glued = re.sub(r" \[[\d?, ]*\]", lambda shape: shape[0].replace(" ", "\0"), safe)
    wrapped = (line for part in glued.split("\n") for line in textwrap.wrap(part, width) or [""])
    lines = [line.replace("\0", " ") for line in wrapped]
    rest = "".join(f"\n{indent}{line}".rstrip(" ") for line in lines[1:])
    return ast.Expr(ast.Constant(f"{lines[0]}{rest}\n{indent}" if rest else lines[0]))


def _placed(statement: ast.stmt) -> ast.stmt:
    """Ready for `ast.unparse`, which asks for lines, and would put `return a, b` in parentheses."""
    pending = [statement]
    while pending:
        node = pending.pop()
        node.lineno = 1
        if isinstance(node, ast.Return | ast.Assign) and isinstance(node.value, ast.Tuple):
            text = ast.unparse(node.value)
            node.value = ast.Name(text[1:-1] if len(node.value.elts) > 1 else text)
        pending += [*getattr(node, "body", ()), *getattr(node, "orelse", ())]
    return statement


@cache
def _definition(helper: Any) -> ast.stmt:
    return ast.parse(inspect.getsource(helper)).body[0]


def _is_beside(item: Any, helper: Any) -> bool:
    is_defined = inspect.isfunction(item) or inspect.isclass(item)
    return is_defined and item.__module__.startswith(helper.__module__.rpartition(".")[0])


def _import_groups(imports: set[str]) -> list[str]:
    """Imports as isort orders them: the standard library, other packages, the folder's own."""
    merged: dict[tuple[int, bool, str, str], list[str]] = {}
    for line in imports:
        start, module, *rest = line.split(maxsplit=3)
        root = module.partition(".")[0]
        group = 0 if root in sys.stdlib_module_names else 2 if root == "model" else 1
        alias = rest[-1] if " as " in line else ""
        taken = rest[-1].split(", ") if start == "from" else []
        merged.setdefault((group, start == "from", module, alias), []).extend(taken)
    groups: dict[int, list[str]] = {}
    for (group, is_from, module, alias), taken in sorted(merged.items()):
        listed = ", ".join(sorted(set(taken), key=lambda n: (not n.isupper(), n[0].islower(), n)))
        plain = f"import {module} as {alias}" if alias else f"import {module}"
        groups.setdefault(group, []).append(f"from {module} import {listed}" if is_from else plain)
    return ["\n".join(lines) for lines in groups.values()]
