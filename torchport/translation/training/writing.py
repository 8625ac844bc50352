"""What the parts of `training.py` share: its file, and the names of the network's parameters."""

import ast
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from torchport.translation.code import Code, call, code
from torchport.translation.training.groups import Homes
from torchport.translation.training.plan import Update
from torchport.translation.training.selections import patterns
from torchport.translation.training.terms import Term
from torchport.translation.writing.source import SourceFile, attribute, name

_IMPORTS = {
    "fnmatch": "import fnmatch",
    "math": "import math",
    "torch": "import torch",
    "Callback": "from lightning.pytorch import Callback",
    "Optimizer": "from torch.optim import Optimizer",
    "functional": "from torchport.metrics import functional",
    "optim": "from torchport import optim",
    "RecipeCallback": "from torchport import RecipeCallback",
    "StepModule": "from torchport.runtime import StepModule",
}


class Writer:
    """Makes statements for one `training.py`.

    Attributes:
        file: The source so far.
        homes: Each variable's parameters.
        tensors: The names of the parameters and the buffers.
        computed: The call that gives each `computed` term, as a template.
        selects: Whether a statement has used the method `select`.
    """

    def __init__(self, file: SourceFile, homes: Homes, network: nn.Module) -> None:
        self.file, self.homes, self.tensors = file, homes, list(network.state_dict())
        self._ranks = {name: weight.ndim for name, weight in network.named_parameters()}
        self.computed: dict[Term, str] = {}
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

    def for_each(self, chosen: Collection[str], body: Iterable[ast.stmt]) -> list[ast.stmt]:
        """Statements about `weight`, for each of these parameters."""
        if len(chosen) == 1:
            return [*self.lines("weight = {}", member(*chosen)), *body]
        return [self.block("for weight in {}", body, self.parameters(chosen))]

    def names(self, updates: Iterable[Update]) -> list[str]:
        """The parameters that some updates change."""
        return list(dict.fromkeys(name for u in updates for name in self.homes[u.variable]))

    def parameters(self, chosen: Collection[str]) -> Code:
        """An expression that gives these parameters."""
        found = patterns(chosen, list(self._ranks))
        if len(chosen) < 3 and found != ["*"] and set(found) == set(chosen):
            return code("{}", [member(name) for name in found])
        if len(found) == 1 and "*" not in (path := found[0].removesuffix("*")) and path != found[0]:
            return code("{}.parameters()", member(path))
        matrices = {name for name, rank in self._ranks.items() if rank > 1}
        if len(found) > 1 and set(chosen) in (matrices, self._ranks.keys() - matrices):
            test = "> 1" if set(chosen) == matrices else "<= 1"
            return code(f"[own for own in self.network.parameters() if own.ndim {test}]")
        self.selects = True
        return call("self.select", *found)


def member(path: str) -> ast.expr:
    """The network's submodule or parameter at `path`, or the network itself."""
    return attribute(name("self"), f"network.{path}".rstrip("."))
