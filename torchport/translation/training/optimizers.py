"""From the op that updates a variable to its optimizer."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchport.translation.training.plan import Rule, TrainingError
from torchport.translation.training.terms import (
    GRAD,
    RATE,
    STEP,
    WEIGHT,
    Term,
    const,
    evaluate,
    make,
    match,
    rewrite,
    wildcards,
)
from torchport_compat.graph import Node

_PENALTIES = {"l1": "l1_regularization_strength", "l2": "l2_regularization_strength"}
_RMSPROP = {"rho": "decay", "momentum": "momentum", "epsilon": "epsilon"}
_FTRL = {**_PENALTIES, "lr_power": "learning_rate_power"}


class _Stock(NamedTuple):
    """An optimizer of `torchport.optim`: its names for the op's slots and other operands."""

    kind: str
    slots: Mapping[str, str] = {}
    settings: Mapping[str, str] = {}


_STOCK = {
    "GradientDescent": _Stock("GradientDescent"),
    "Momentum": _Stock("Momentum", {"accum": "momentum"}, {"momentum": "momentum"}),
    "Adam": _Stock("Adam", {"m": "m", "v": "v"}, {n: n for n in ("beta1", "beta2", "epsilon")}),
    "RMSProp": _Stock("RMSProp", {"ms": "rms", "mom": "momentum"}, _RMSPROP),
    "CenteredRMSProp": _Stock("RMSProp", {"ms": "rms", "mg": "mg", "mom": "momentum"}, _RMSPROP),
    "Adagrad": _Stock("Adagrad", {"accum": "accumulator"}),
    "Adadelta": _Stock(
        "Adadelta", {n: n for n in ("accum", "accum_update")}, {n: n for n in ("rho", "epsilon")}
    ),
    "AdagradDA": _Stock(
        "AdagradDA",
        {n: n for n in ("gradient_accumulator", "gradient_squared_accumulator")},
        _PENALTIES,
    ),
    "Ftrl": _Stock("Ftrl", {"accum": "accum", "linear": "linear"}, _FTRL),
    "FtrlV2": _Stock(
        "Ftrl",
        {"accum": "accum", "linear": "linear"},
        {**_FTRL, "l2_shrinkage": "l2_shrinkage_regularization_strength"},
    ),
    "ProximalGradientDescent": _Stock("ProximalGradientDescent", {}, _PENALTIES),
    "ProximalAdagrad": _Stock("ProximalAdagrad", {"accum": "accumulator"}, _PENALTIES),
}
_SLOT_OPERANDS = ("m", "v", "vhat", "accum")  # of the ops in `_RULES`


class Applied(NamedTuple):
    """An update by one of TensorFlow's optimizers, with the operands of its `Apply` op."""

    name: str
    operands: Mapping[str, Term]
    is_nesterov: bool = False

    @property
    def gradient(self) -> Term:
        return self.operands.get("grad") or self.operands["delta"]


def applied(node: Node, operands: Mapping[str, Term]) -> Applied:
    name = node.op.partition("Apply")[2]
    is_known = name in _STOCK or (name in _RULES and "Sparse" not in node.op)
    if not is_known or not node.attrs.get("update_slots", True):
        raise TrainingError(node, "is an optimizer that has no counterpart")
    return Applied(name, operands, node.attrs.get("use_nesterov", False))


def spelled(variable: Term, value: Term, close: Callable[[Term], Term]) -> Applied | None:
    """Recognize descent and Adam, which TensorFlow spells out for a sparse gradient.

    `close` replaces the scalar variables in a formula.
    """
    g, rate, m, v, b1, b2, c1, c2, p1, p2, e = wildcards(
        "grad lr m v beta1 beta2 c1 c2 beta1_power beta2_power epsilon"
    )
    mean, square = m * b1 + g * c1, v * b2 + g * g * c2
    corrected = rate * make("sqrt", 1 - p2) / (1 - p1)
    if found := match(variable - corrected * mean / (make("sqrt", square) + e), value):
        # Products match in either order, so put each decay beside its slot.
        for slot, beta in (("m", "beta1"), ("v", "beta2")):
            if found[slot].op != "variable":
                found[slot], found[beta] = found[beta], found[slot]
        sums = [evaluate(found[f"beta{n}"] + found[f"c{n}"], {}) for n in "12"]
        if all(math.isclose(total, 1, abs_tol=1e-7) for total in sums):
            return Applied("Adam", found)
    descents = [variable - Term("summed", (g * rate,))]
    descents += [variable + Term("summed", (make("neg", g) * rate,)), variable - g * rate]
    descents += [variable + make("neg", g) * rate]
    for pattern in descents:
        if found := match(pattern, value):
            rate, g = sorted(found.values(), key=lambda term: bool(term.find("gradient")))
            if _is_rate(close(rate)) and not close(g).find("variable"):
                return Applied("GradientDescent", {"lr": rate, "grad": g})
    return None


def describe(node: Node, update: Applied, step: int) -> dict[str, Any]:
    """The fields of an `Update` that the optimizer decides."""
    name, operands = update.name, update.operands
    fields: dict[str, Any] = {"rate": operands.get("lr") or operands["alpha"], "count": step}
    if name == "Adam" and update.is_nesterov:
        name = "Nadam"
    if name in _RULES:
        slots = {key: operands[key].value for key in _SLOT_OPERANDS if key in operands}
        own = {**operands, "grad": GRAD, **{key: Term("slot", value=key) for key in slots}}
        rule = _RULES[name](own, update.is_nesterov)
        return fields | {"kind": name, "slots": slots, "rule": rule}
    stock = _STOCK[name]
    settings = {ours: _setting(node, ours, operands[own]) for own, ours in stock.settings.items()}
    settings |= {"use_nesterov": True} if update.is_nesterov else {}
    settings |= {"centered": True} if name == "CenteredRMSProp" else {}
    if name == "Adam":
        fields["count"] = _adam_count(node, operands, step)
    if name == "AdagradDA" and evaluate(operands["global_step"], {STEP: step}) != step + 1:
        raise TrainingError(node, "counts by something other than the step")
    slots = {ours: operands[theirs].value for theirs, ours in stock.slots.items()}
    return fields | {"kind": stock.kind, "slots": slots, "settings": settings}


def with_rate(rule: Rule) -> tuple[Rule, Term]:
    """Take the rate out of a rule that was spelled with assignments."""
    *slots, (_, weight) = rule
    is_moved = weight.op in ("add", "sub") and weight.args[0] == WEIGHT
    if is_moved and (found := _leading_factor(weight.args[1])):
        return (*slots, ("weight", make(weight.op, WEIGHT, found[0]))), found[1]
    varying = [p for p in weight.walk() if _is_rate(p) and p.find("step", "input")]
    rate = max(varying, key=lambda part: part.size, default=const(1.0))
    replace = {rate: RATE}.get if varying else lambda _: None
    return tuple((name, rewrite(formula, replace)) for name, formula in rule), rate


def _leading_factor(term: Term) -> tuple[Term, Term] | None:
    """A product with its first scalar factor replaced by `RATE`, and that factor."""
    if _is_rate(term):
        return RATE, term
    places = {"mul": (0, 1), "div": (0,), "neg": (0,)}.get(term.op, ())
    for index in sorted(places, key=lambda index: not _is_rate(term.args[index])):
        if found := _leading_factor(term.args[index]):
            return make(term.op, *term.args[:index], found[0], *term.args[index + 1 :]), found[1]
    return None


def _is_rate(term: Term) -> bool:
    return term.is_scalar and not term.find("squares", "total")


def _setting(node: Node, name: str, term: Term) -> float | Term:
    if term.op != "const" and name == "momentum":
        return term
    if term.op != "const":
        fed = [f"--fix {part.value}=VALUE" for part in term.find("input")]
        remedy = f"Give {' '.join(fed)}." if fed else "Give it one value with --fix."
        raise TrainingError(node, f"has a setting that varies, {name}", remedy)
    return float(term.value)


def _adam_count(node: Node, operands: Mapping[str, Term], step: int) -> int:
    """The updates so far, from the powers, which hold `beta ** (updates + 1)`."""
    for number in "21":
        beta, power = operands[f"beta{number}"].value, operands[f"beta{number}_power"]
        now, then = (evaluate(power, {STEP: step + ahead}) for ahead in (0, 1))
        if not math.isclose(then, now * beta, rel_tol=1e-5, abs_tol=1e-30):
            raise TrainingError(node, "reads powers of beta that this op does not advance")
        if now > 1e-30 and 0 < beta < 1:
            return max(round(math.log(now, beta)) - 1, 0)
    slowest = max(operands["beta1"].value, operands["beta2"].value)
    # The powers have underflowed, and the bias correction must not begin again.
    return max(step, math.ceil(math.log(1e-8, slowest))) if 0 < slowest < 1 else step


def _mix(old: Term, new: Term, decay: Term) -> Term:
    return decay * old + (1 - decay) * new


def _nadam(x: Mapping[str, Term], _: bool) -> Rule:
    m, v = _mix(x["m"], GRAD, x["beta1"]), _mix(x["v"], GRAD**2, x["beta2"])
    rate = RATE * make("sqrt", 1 - x["beta2_power"]) / (1 - x["beta1_power"])
    change = rate * _mix(m, GRAD, x["beta1"]) / (make("sqrt", v) + x["epsilon"])
    return ("m", m), ("v", v), ("weight", WEIGHT - change)


def _amsgrad(x: Mapping[str, Term], _: bool) -> Rule:
    m, v = _mix(x["m"], GRAD, x["beta1"]), _mix(x["v"], GRAD**2, x["beta2"])
    vhat = make("max", x["vhat"], v)
    rate = RATE * make("sqrt", 1 - x["beta2_power"]) / (1 - x["beta1_power"])
    change = rate * m / (make("sqrt", vhat) + x["epsilon"])
    return ("m", m), ("v", v), ("vhat", vhat), ("weight", WEIGHT - change)


def _adamax(x: Mapping[str, Term], _: bool) -> Rule:
    m, v = _mix(x["m"], GRAD, x["beta1"]), make("max", x["beta2"] * x["v"], make("abs", GRAD))
    change = RATE / (1 - x["beta1_power"]) * m / (v + x["epsilon"])
    return ("m", m), ("v", v), ("weight", WEIGHT - change)


def _keras_momentum(x: Mapping[str, Term], is_nesterov: bool) -> Rule:
    accum = x["momentum"] * x["accum"] - RATE * GRAD
    change = x["momentum"] * accum - RATE * GRAD if is_nesterov else accum
    return ("accum", accum), ("weight", WEIGHT + change)


def _signs_agree(x: Mapping[str, Term]) -> tuple[Term, Term]:
    m = _mix(x["m"], GRAD, x["beta"])
    return m, x["sign_decay"] * make("sign", GRAD) * make("sign", m)


def _add_sign(x: Mapping[str, Term], _: bool) -> Rule:
    m, agreement = _signs_agree(x)
    return ("m", m), ("weight", WEIGHT - RATE * (x["alpha"] + agreement) * GRAD)


def _power_sign(x: Mapping[str, Term], _: bool) -> Rule:
    m, agreement = _signs_agree(x)
    return ("m", m), ("weight", WEIGHT - RATE * make("exp", x["logbase"] * agreement) * GRAD)


_RULES: dict[str, Callable[[Mapping[str, Term], bool], Rule]] = {
    "Nadam": _nadam,
    "AdaMax": _adamax,
    "AdamWithAmsgrad": _amsgrad,
    "AddSign": _add_sign,
    "PowerSign": _power_sign,
    "KerasMomentum": _keras_momentum,
}
