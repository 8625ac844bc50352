"""Running a method a statement at a time, so that its branches and loops can be traced whole."""

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import SymInt, Tensor, nn, sym_max

from torchport.export.control_flow import carrying, markers
from torchport.export.control_flow.expressions import HELPERS, LIST_COPIES, Range, Rewriter
from torchport.export.control_flow.lists import NotCollectable, StackedList, collecting, is_list
from torchport.export.control_flow.markers import Unfollowable, settled
from torchport.export.control_flow.source import assigned, body_of, contains, filled, needed
from torchport.export.control_flow.variables import Variables
from torchport.export.symbolic_len import is_users

Jump = ast.Return | ast.Break | ast.Continue | None

_RESULT = "<result>"


def has_control_flow(module: nn.Module) -> bool:
    """Whether following the module's statements could give more than a plain trace does."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    methods = [x for kind in kinds for x in vars(kind).values() if isinstance(x, FunctionType)]
    return any(
        isinstance(node, ast.If | ast.IfExp | ast.For | ast.While)
        or (isinstance(node, ast.Slice) and isinstance(node.upper, ast.Name))
        or (isinstance(node, ast.Attribute) and node.attr in ("item", "tolist"))
        or (isinstance(node, ast.Name) and node.id in LIST_COPIES)
        or (isinstance(node, ast.Name) and _loops(method.__globals__.get(node.id), method))
        for method in methods
        if is_users(method.__globals__) and method.__name__ != "__init__"
        for part in body_of(method) or ()
        for node in ast.walk(part)
    )


def follow_control_flow(module: nn.Module) -> None:
    """Replace the copies of methods that `use_symbolic_len` has given the layers."""
    for layer in module.modules():
        for name, method in vars(layer).items():
            if isinstance(method, MethodType) and isinstance(method.__func__, FunctionType):
                vars(layer)[name] = partial(_run, method.__func__, method.__self__)


def _loops(value: Any, caller: FunctionType) -> bool:
    """Whether this is a function with a loop, from the same file as `caller`."""
    is_near = isinstance(value, FunctionType) and value.__globals__ is caller.__globals__
    return is_near and contains(body_of(value) or (), ast.For, ast.While)


def _run(function: FunctionType, /, *args: Any, **keywords: Any) -> Any:
    if (body := body_of(function)) is None:
        return function(*args, **keywords)
    arguments = inspect.signature(function).bind(*args, **keywords)
    arguments.apply_defaults()
    scope = function.__globals__
    names = {node.id for part in body for node in ast.walk(part) if isinstance(node, ast.Name)}
    followed = {x: partial(_run, scope[x]) for x in names if _loops(scope.get(x), function)}
    variables = Variables({**scope, **followed, **HELPERS}, arguments.arguments)
    frame = _Frame(variables, function.__code__.co_filename)
    frame.run([Rewriter().visit(node) for node in body], {_RESULT})
    return variables.get(_RESULT)


class _Frame:
    """One call's variables. Each method is told which of them are needed `later`."""

    def __init__(self, variables: Variables, filename: str) -> None:
        self.variables, self.filename = variables, filename

    def run(self, block: Sequence[ast.stmt], later: set[str]) -> Jump:
        for index, node in enumerate(block):
            jump: Jump = None
            if isinstance(node, ast.If | ast.For | ast.While):
                rest = block[index + 1 :]
                if isinstance(node, ast.If) and contains([node], ast.Return):
                    return self._at(node, partial(self._if, node, rest, later))
                after = needed(rest, later)
                if isinstance(node, ast.If):
                    jump = self._at(node, partial(self._if, node, [], after))
                else:
                    jump = self._at(node, partial(self._loop, node, after))
            elif isinstance(node, ast.Return):
                self.variables[_RESULT], jump = node.value and self._value(node.value), node
            elif isinstance(node, ast.Break | ast.Continue):
                jump = node
            else:
                self._prepare_write(node)
                exec(compile(ast.Module([node], []), self.filename, "exec"), self.variables)
            if jump:
                return jump
        return None

    def _at(self, node: ast.stmt, follow: Callable[[], Jump]) -> Jump:
        """Call `follow` from the statement's own line, so that an error can name that."""
        call = ast.copy_location(ast.Call(ast.Name("follow", ast.Load()), [], []), node)
        code = compile(ast.Expression(ast.fix_missing_locations(call)), self.filename, "eval")
        jump: Jump = eval(code, {"follow": follow})
        return jump

    def _value(self, node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), self.filename, "eval"), self.variables)

    def _prepare_write(self, node: ast.stmt) -> None:
        """Stack a list that `node` writes to, if the inputs decide at which index."""
        match node:
            case ast.Assign(targets=[ast.Subscript(ast.Name(name), index)]) | ast.Expr(
                ast.Call(args=[ast.Name("put"), ast.Name(name), index, _])
            ) if is_list(self.variables.get(name)) and not isinstance(index, ast.Slice):
                if isinstance(self._value(index), SymInt | Tensor):
                    self.variables.stacked(name)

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
        variables, jumps = self.variables, []
        before, returns = dict(variables), contains([node], ast.Return)
        changed = variables.changed_in([*blocks[0], *blocks[1]])
        names = [_RESULT] if returns else sorted((assigned([node]) | changed) & later)
        live, shared = needed(blocks[0], later) | needed(blocks[1], later), set()

        def take(block: Sequence[ast.stmt]) -> list[Any]:
            variables.update(before)
            with variables.isolated({x: before[x] for x in changed}, live):
                jump = self.run(block, later)
            if not isinstance(jump, ast.Return if returns else type(None)):
                raise Unfollowable("a branch leaves its loop")
            jumps.append(jump)
            shared.update(variables.sharing(names, later))
            return [variables[name] for name in names]

        results = carrying.branch(condition, *(partial(take, block) for block in blocks))
        variables.update(before | dict(zip(names, results, strict=True)))
        variables.protect(shared)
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
        variables = self.variables
        names = sorted(filled(node.body) - assigned(node.body))
        # Collecting one item in each iteration is much faster than carrying the whole list.
        lists = {name: variables.stacked(name) for name in names if is_list(variables.get(name))}
        for items in lists.values():
            if items.writes is not None:  # the loop around this one collects it
                raise NotCollectable(items)
        before = dict(variables)
        while True:
            try:
                return self._trace_once(node, later, going, limit, item, lists)
            except NotCollectable as error:
                if error.items not in lists.values():
                    raise
                lists = {name: x for name, x in lists.items() if x is not error.items}
                variables.update(before)

    def _trace_once(
        self,
        node: ast.For | ast.While,
        later: set[str],
        going: Any,
        limit: Any,
        item: Any,
        lists: dict[str, StackedList],
    ) -> None:
        variables, before = self.variables, dict(self.variables)
        changed = variables.changed_in(node.body) - lists.keys()
        names = sorted((assigned(node.body) | changed) & later)
        shared = variables.sharing(names, later)
        written: list[tuple[StackedList, Any, bool]] = []

        def turn(index: Any, states: list[Any]) -> tuple[Any, list[Any], list[Tensor]]:
            variables.update(before)
            own = {x: before[x] for x in changed} | dict(zip(names, states, strict=True))
            with variables.isolated(own, later), collecting(lists.values()) as writes:
                if isinstance(node, ast.For):
                    self._assign(node.target, item(index))
                self._straight(node.body, later)
                again = self._value(node.test) if isinstance(node, ast.While) else True
            if variables.sharing(names, later) - shared and filled(node.body) & {*names}:
                raise Unfollowable("two variables come to hold one list in a loop")
            written[:] = [(x, place, markers.is_same_size(place, index)) for x, place, _ in writes]
            pairs = ((markers.as_tensor(0 if at is None else at), x) for _, at, x in writes)
            return again, [variables[name] for name in names], [x for pair in pairs for x in pair]

        final, stacks = carrying.loop(turn, [before[name] for name in names], going, limit)
        shared |= variables.sharing(names, later)
        variables.update(before | dict(zip(names, final, strict=True)))
        variables.protect(shared)
        for (items, place, in_order), *pair in zip(written, stacks[::2], stacks[1::2], strict=True):
            write = items.write_all if isinstance(pair[1], Tensor) else items.write_ragged
            write(None if place is None else pair[0], pair[1], in_order)
