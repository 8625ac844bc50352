"""Formulas as Python: on numbers where they are scalars, and else on tensors."""

import ast
from collections.abc import Mapping
from typing import Any

from torchport.translation.training.schedules import with_schedules
from torchport.translation.training.terms import Term, const, match

_OPERATORS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "pow": "a ** b",
    "floordiv": "a // b",
    "mod": "a % b",
    "neg": "-a",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    "eq": "a == b",
    "ne": "a != b",
}
_METHODS = ("sqrt", "exp", "log", "cos", "sin", "tanh", "floor", "ceil", "trunc")
_TESTS = ("isfinite", "isnan", "isinf")
_ON_NUMBERS = {
    **_OPERATORS,
    **{name: f"math.{name}(a)" for name in (*_METHODS, *_TESTS)},
    **{name: f"{name}(a)" for name in ("abs", "round", "float")},
    "min": "min(a, b)",
    "max": "max(a, b)",
    "sign": "(a > 0) - (a < 0)",
    "and": "a and b",
    "or": "a or b",
    "not": "not a",
    "where": "b if a else c",
}
_ON_TENSORS = {
    **_OPERATORS,
    **{name: f"a.{name}()" for name in (*_METHODS, *_TESTS, "abs", "round", "float", "sign")},
    "min": "a.clamp(max=b)",
    "max": "a.clamp(min=b)",
    "squares": "a.square().sum()",
    "clamped": "a.clamp(b, c)",
    "and": "a & b",
    "or": "a | b",
    "not": "~a",
    "where": "torch.where(a, b, c)",
}
_SHIFTED_TWICE = Term("any", value="A") + (Term("any", value="x") + Term("any", value="B"))
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}


def expression(term: Term, names: Mapping[Term, str]) -> ast.expr:
    """The source of a formula. `names` has our own source for its leaves, and for known parts."""
    op, args = term.op, term.args
    if op == "computed":
        return _filled(names.get(term, "computed(a)"), expression(args[0], names))
    if term in names:
        return ast.parse(names[term], mode="eval").body
    if op == "const":
        return _literal(term.value)
    if op == "schedule":
        name, before, after, switches = term.value
        arguments = [*map(_literal, before), expression(args[0], names), *map(_literal, after)]
        keywords = [ast.keyword(switch, ast.Constant(True)) for switch in switches]
        return ast.Call(_filled(f"optim.{name}"), arguments, keywords)
    if op in _NEUTRAL and args[1] == const(_NEUTRAL[op]):
        return expression(args[0], names)
    if op in ("add", "mul") and args[0] == const(_NEUTRAL[op]):
        return expression(args[1], names)
    if found := match(_SHIFTED_TWICE, term):
        return expression(found["x"] + (found["A"] + found["B"]), names)
    is_tensor = [_is_tensor(arg) for arg in args]
    if not any(is_tensor) or (op == "where" and not is_tensor[0]):
        template = _ON_NUMBERS[op]
    elif op in ("min", "max") and not is_tensor[0]:
        template, args = _ON_TENSORS[op], args[::-1]
    elif op == "max" and args[0].op == "min" and not is_tensor[1] and _is_tensor(args[0].args[0]):
        is_range = args[1].op == args[0].args[1].op == "const"
        is_range = is_range and args[1].value <= args[0].args[1].value
        template = "a.clamp(c, b)" if is_range else "a.clamp(max=b).clamp(min=c)"
        args = (*args[0].args, args[1])
    elif op == "sqrt" and args[0].op == "squares":
        template, args = "a.norm()", args[0].args
    else:
        template = _ON_TENSORS[op]
    return _filled(template, *(expression(arg, names) for arg in args))


def rate_expression(rate: Term, names: Mapping[Term, str]) -> ast.expr:
    return expression(with_schedules(rate), names)


def _is_tensor(term: Term) -> bool:
    return not term.is_scalar or bool(term.find("squares"))


def _literal(value: Any) -> ast.expr:
    if isinstance(value, tuple):
        return ast.List([_literal(item) for item in value], ast.Load())
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return ast.UnaryOp(ast.USub(), ast.Constant(-value)) if value < 0 else ast.Constant(value)


def _filled(template: str, *args: ast.expr) -> ast.expr:
    values = dict(zip("abc", args, strict=False))

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return values.get(node.id, node)

    filled: ast.expr = Filler().visit(ast.parse(template, mode="eval").body)
    return filled
