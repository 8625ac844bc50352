"""What the parts of `training.py` share: its file, and the names of the network's parameters."""

import ast
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.training.groups import Homes
from torchport.translation.training.plan import Update
from torchport.translation.training.selections import patterns
from torchport.translation.writing.source import SourceFile, attribute, name

_IMPORTS = {
    "fnmatch": "import fnmatch",
    "math": "import math",
    "torch": "import torch",
    "Callback": "from lightning.pytorch import Callback",
    "Optimizer": "from torch.optim import Optimizer",
    "optim": "from torchport import optim",
    "RecipeCallback": "from torchport import RecipeCallback",
    "StepModule": "from torchport.runtime import StepModule",
}


class Writer:
    """Makes statements for one `training.py`.

    Attributes:
        file: The source so far.
        homes: Each variable's parameters.
        selects: Whether a statement has used the method `select`.
    """

    def __init__(self, file: SourceFile, homes: Homes, names: Sequence[str]) -> None:
        self.file, self.homes, self._names = file, homes, names
        self.selects = False

    def lines(self, template: str, *args: Any) -> list[ast.stmt]:
        statements = self.file.statements(template, *args)
        used = {n.id for s in statements for n in ast.walk(s) if isinstance(n, ast.Name)}
        self.file.imports.update(_IMPORTS[name] for name in used & _IMPORTS.keys())
        return statements

    def block(self, header: str, body: Iterable[ast.stmt], *args: Any) -> ast.stmt:
        """A definition, loop or branch. `header` is a template, without the colon."""
        (statement,) = self.lines(f"{header}: pass", *args)
        statement.body = list(body)  # type: ignore[attr-defined]
        return statement

    def names(self, updates: Iterable[Update]) -> list[str]:
        """The parameters that some updates change."""
        return list(dict.fromkeys(name for u in updates for name in self.homes[u.variable]))

    def parameters(self, chosen: Collection[str]) -> Code:
        """An expression that gives these parameters."""
        found = patterns(chosen, self._names)
        if len(chosen) < 3 and found != ["*"] and set(found) == set(chosen):
            return code("{}", [member(name) for name in found])
        if len(found) == 1 and "*" not in (path := found[0].removesuffix("*")) and path != found[0]:
            return code("{}.parameters()", member(path))
        self.selects = True
        return call("self.select", *found)


def member(path: str) -> ast.expr:
    """The network's submodule or parameter at `path`, or the network itself."""
    return attribute(name("self"), f"network.{path}".rstrip("."))
