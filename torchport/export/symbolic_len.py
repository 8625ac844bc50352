"""Letting `len(x)` stay dynamic in a trace.

Python's `len` must return an int, which would fix the batch at the example's size, and torch cannot
intercept it. So the layers run copies of their functions, which find another `len` among their
built-ins. The functions themselves, their classes and their files' globals are not touched.
"""

import builtins
import inspect
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

_LIBRARIES = ("builtins", "torch.", "lightning.", "torchport.nn.", "torchport.export.")


def use_symbolic_len(module: nn.Module) -> None:
    """Give each layer copies of its methods, as attributes that the caller has to undo."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    copier = _Copier([value for kind in kinds for value in vars(kind).values()])
    for layer in module.modules():
        own = vars(layer)
        for name in dir(type(layer)):
            if name not in own and copier.covers(inspect.getattr_static(layer, name, None)):
                own[name] = getattr(layer, name)
        own.update({name: copier.copy(value) for name, value in own.items()})


def is_users(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of a file that is no part of torch or of its layers here."""
    return not scope.get("__name__", "").startswith(_LIBRARIES)


class _Copier:
    """Copies the functions of the files in which `methods` are written."""

    def __init__(self, methods: list[Any]) -> None:
        self._copies: dict[FunctionType, FunctionType] = {}
        replaced = {**vars(builtins), "len": _len, "super": self._super}
        self._scopes = {
            id(scope): {**scope, "__builtins__": replaced}
            for scope in {id(scope): scope for scope in map(_scope_of, methods)}.values()
            if scope and is_users(scope)
        }
        for scope in self._scopes.values():
            scope.update({name: self.copy(value) for name, value in scope.items()})

    def covers(self, value: Any) -> bool:
        return id(_scope_of(value)) in self._scopes

    def copy(self, value: Any) -> Any:
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), value.__self__)
        if not (isinstance(value, FunctionType) and self.covers(value)):
            return value
        if value not in self._copies:
            wrapped, cells = getattr(value, "__wrapped__", None), value.__closure__
            if wrapped and cells:  # a decorator holds the function in its closure
                cells = tuple(self._cell(cell, wrapped) for cell in cells)
            scope = self._scopes.get(id(value.__globals__), value.__globals__)
            copy = FunctionType(value.__code__, scope, None, value.__defaults__, cells)
            copy.__kwdefaults__ = value.__kwdefaults__
            self._copies[value] = copy
            vars(copy).update(vars(value))
        return self._copies[value]

    def _cell(self, cell: CellType, wrapped: Any) -> CellType:
        return CellType(self.copy(wrapped)) if cell.cell_contents is wrapped else cell

    def _super(self, *args: Any) -> Any:
        if not args:  # what Python's own takes from the calling frame
            frame = inspect.currentframe().f_back  # type: ignore[union-attr]
            assert frame is not None
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        parent, copy = super(*args), self.copy

        class Parent:
            def __getattribute__(self, name: str) -> Any:
                return copy(getattr(parent, name))

        return Parent()


def _scope_of(value: Any) -> dict[str, Any] | None:
    is_function = isinstance(value, FunctionType | staticmethod | classmethod)
    return getattr(inspect.unwrap(value), "__globals__", None) if is_function else None


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)
