"""Running a method a statement at a time, so that its branches and loops can be traced whole."""

import ast
import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import SymInt, Tensor, nn, sym_max

from torchport.export.control_flow import markers
from torchport.export.control_flow.expressions import HELPERS, Range, Rewriter
from torchport.export.control_flow.lists import StackedList
from torchport.export.control_flow.markers import Unfollowable, settled
from torchport.export.control_flow.source import assigned, body_of, contains, filled, needed
from torchport.export.symbolic_len import is_users

Jump = ast.Return | ast.Break | ast.Continue | None

_RESULT = "<result>"


def has_control_flow(module: nn.Module) -> bool:
    """Whether following the module's statements could give more than a plain trace does."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    methods = (x for kind in kinds for x in vars(kind).values() if isinstance(x, FunctionType))
    bodies = (body_of(x) for x in methods if is_users(x.__globals__) and x.__name__ != "__init__")
    nodes = (node for body in bodies for part in body or () for node in ast.walk(part))
    return any(
        isinstance(node, ast.If | ast.IfExp | ast.For | ast.While)
        or (isinstance(node, ast.Slice) and isinstance(node.upper, ast.Name))
        for node in nodes
    )


def follow_control_flow(module: nn.Module) -> None:
    """Replace the copies of methods that `use_symbolic_len` has given the layers."""
    for layer in module.modules():
        for name, method in vars(layer).items():
            if isinstance(method, MethodType) and isinstance(method.__func__, FunctionType):
                vars(layer)[name] = partial(_run, method.__func__, method.__self__)


def _run(function: FunctionType, /, *args: Any, **keywords: Any) -> Any:
    if (body := body_of(function)) is None:
        return function(*args, **keywords)
    arguments = inspect.signature(function).bind(*args, **keywords)
    arguments.apply_defaults()
    variables = {**function.__globals__, **HELPERS, **arguments.arguments}
    frame = _Frame(variables, function.__code__.co_filename)
    frame.run([Rewriter().visit(node) for node in body], {_RESULT})
    return variables.get(_RESULT)


class _Frame:
    """One call's variables. Each method is told which of them are needed `later`."""

    def __init__(self, variables: dict[str, Any], filename: str) -> None:
        self.variables, self.filename = variables, filename

    def run(self, block: Sequence[ast.stmt], later: set[str]) -> Jump:
        for index, node in enumerate(block):
            jump: Jump = None
            if isinstance(node, ast.If | ast.For | ast.While):
                rest = block[index + 1 :]
                if isinstance(node, ast.If) and contains([node], ast.Return):
                    return self._if(node, rest, later)
                after = needed(rest, later)
                jump = (
                    self._if(node, [], after)
                    if isinstance(node, ast.If)
                    else self._loop(node, after)
                )
            elif isinstance(node, ast.Return):
                self.variables[_RESULT], jump = node.value and self._value(node.value), node
            elif isinstance(node, ast.Break | ast.Continue):
                jump = node
            else:
                exec(compile(ast.Module([node], []), self.filename, "exec"), self.variables)
            if jump:
                return jump
        return None

    def _value(self, node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), self.filename, "eval"), self.variables)

    def _assign(self, target: ast.expr, value: Any) -> None:
        self.variables["<item>"] = value
        node = ast.Assign([target], ast.Name("<item>", ast.Load()))
        self.run([ast.fix_missing_locations(ast.copy_location(node, target))], set())

    def _if(self, node: ast.If, rest: Sequence[ast.stmt], later: set[str]) -> Jump:
        """`rest` follows either branch, unless that returns."""
        condition, blocks = self._value(node.test), [[*node.body, *rest], [*node.orelse, *rest]]
        if settled(condition) is not None or contains([node], ast.Raise):
            holds = settled(condition)
            return self.run(blocks[not (condition if holds is None else holds)], later)
        if self._lists([node]):
            raise Unfollowable("a list is filled in a branch")
        before, jumps = dict(self.variables), []
        returns = contains([node], ast.Return)
        names = [_RESULT] if returns else sorted(assigned([node]) & later)

        def take(block: Sequence[ast.stmt]) -> list[Any]:
            self.variables.update(before)
            jumps.append(self.run(block, later))
            if not isinstance(jumps[-1], ast.Return if returns else type(None)):
                raise Unfollowable("a branch leaves its loop")
            return [self.variables[name] for name in names]

        results = markers.branch(condition, *(partial(take, block) for block in blocks))
        self.variables.update(zip(names, results, strict=True))
        return jumps[0]

    def _loop(self, node: ast.For | ast.While, later: set[str]) -> Jump:
        inside = needed([node], later)
        turns = self._while(node, later) if isinstance(node, ast.While) else self._for(node, later)
        for _ in turns:
            jump = self.run(node.body, inside)
            if isinstance(jump, ast.Return | ast.Break):
                return jump if isinstance(jump, ast.Return) else None
        return self.run(node.orelse, later)

    def _for(self, node: ast.For, later: set[str]) -> Iterator[None]:
        """Yield for each turn that Python can take, or else trace the loop."""
        items = self._value(node.iter)
        if isinstance(items, Tensor) and isinstance(items.shape[0], SymInt):
            items = StackedList(items.shape[0], items)
        if isinstance(items, StackedList):
            self._trace(node, later, True, items.length, items.__getitem__)
        elif isinstance(items, Range):
            start, stop, step = items
            count = (stop - start + step - (1 if step > 0 else -1)) // step
            count = count if settled(count >= 0) else sym_max(count, 0)
            self._trace(node, later, True, count, lambda index: start + index * step)
        else:
            for item in items:
                self._assign(node.target, item)
                yield

    def _while(self, node: ast.While, later: set[str]) -> Iterator[None]:
        """Yield for each turn that Python can decide on, and trace the rest."""
        leaves = [
            x for x in node.body if isinstance(x, ast.If) and isinstance(x.body[0], ast.Break)
        ]
        if isinstance(node.test, ast.Constant) and leaves and not leaves[0].orelse:
            # `while True: a; if b: break; c` is `a; while not b: c; a`.
            index = node.body.index(leaves[0])
            test = ast.copy_location(ast.UnaryOp(ast.Not(), ast.Name("<leaves>", ast.Load())), node)
            decide = ast.Assign([ast.Name("<leaves>", ast.Store())], leaves[0].test)
            start = [*node.body[:index], ast.fix_missing_locations(ast.copy_location(decide, node))]
            test = Rewriter().visit(ast.fix_missing_locations(test))
            self._straight([*start, ast.While(test, [*node.body[index + 1 :], *start], [])], later)
            return
        while holds := settled(going := self._value(node.test)):
            yield
        if holds is None:
            self._trace(node, later, going, None, None)

    def _straight(self, block: Sequence[ast.stmt], later: set[str]) -> None:
        if self.run(block, later):
            raise Unfollowable("a loop is left in the middle of an iteration")

    def _trace(
        self, node: ast.For | ast.While, later: set[str], going: Any, limit: Any, item: Any
    ) -> None:
        later = (
            needed([node], later)
            if isinstance(node, ast.While)
            else later | needed(node.body, later) - assigned([node.target])
        )
        names = sorted(assigned(node.body) & later)
        lists = self._lists(node.body, stacking=True)
        written: list[tuple[StackedList, Any, bool]] = []

        def turn(index: Any, states: list[Any]) -> tuple[Any, list[Any], list[Tensor]]:
            self.variables.update(zip(names, states, strict=True))
            for items in lists:
                items.writes = []
            if isinstance(node, ast.For):
                self._assign(node.target, item(index))
            self._straight(node.body, later)
            again = self._value(node.test) if isinstance(node, ast.While) else True
            collected, written[:] = [], []
            for items in lists:
                writes, items.writes = items.writes or [], None
                if len(writes) > 1:
                    raise Unfollowable("an iteration of a loop writes to one list twice")
                for place, value in writes:
                    written.append((items, place, markers.is_same_size(place, index)))
                    collected += [markers.as_tensor(0 if place is None else place), value]
            return again, [self.variables[name] for name in names], collected

        final, stacks = markers.loop(turn, [self.variables[name] for name in names], going, limit)
        self.variables.update(zip(names, final, strict=True))
        for (items, place, in_order), *pair in zip(written, stacks[::2], stacks[1::2], strict=True):
            items.write_all(None if place is None else pair[0], pair[1], in_order)

    def _lists(self, block: Sequence[ast.stmt], stacking: bool = False) -> list[Any]:
        """The lists from before `block` that it writes to."""
        names = sorted(filled(block) - assigned(block))
        names = [x for x in names if isinstance(self.variables.get(x), list | StackedList)]
        for name in names if stacking else ():
            if isinstance(items := self.variables[name], list):
                stacked = StackedList.of(items)
                self.variables |= {key: stacked for key, x in self.variables.items() if x is items}
            elif items.writes is not None:
                raise Unfollowable("two nested loops fill the same list")
        return [self.variables[name] for name in names]
