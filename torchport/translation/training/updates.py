"""From the writes of a variable to its `Update`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchport.translation.training import optimizers
from torchport.translation.training.clipping import formula_stage, in_terms_of, mixture, split_clips
from torchport.translation.training.execution import Execution, Write, degree, is_apply
from torchport.translation.training.gradients import Gradients
from torchport.translation.training.plan import Clip, TrainingError, Update
from torchport.translation.training.scalars import Scalars
from torchport.translation.training.terms import WEIGHT, Term, const, rewrite
from torchport_compat.graph import Graph, Node

_SAME_WHEN_DENSE = ("Adagrad",)  # a zero gradient changes nothing


class UpdateReader:
    """Reads the update of one variable after another."""

    def __init__(
        self, graph: Graph, run: Execution, scalars: Scalars, gradients: Gradients
    ) -> None:
        self._graph, self._run, self._scalars = graph, run, scalars
        read = graph.needed(filter(gradients.holds, graph.nodes), controls=False)
        # Keras calls its slots trainable, and a bare GraphDef does not say. Only updates read them.
        self._slots = {
            part.value
            for name, own in run.writes.items()
            for write in own
            for part in write.value.find("variable")
            if part.value != name and part.value not in read
        }
        self.mixtures: dict[str, dict[Term, float]] = {}
        self.read_by_rates: set[str] = set()

    def read(self, name: str) -> Update | None:
        """The update of a variable, or None if no gradient changes it."""
        writes, variable = self._run.writes[name], Term("variable", value=name)
        applies = [write for write in writes if is_apply(write.node.op)]
        if len(applies) > 1:
            raise TrainingError(applies[1].node, "updates a variable a second time in one step")
        if applies:
            return self._applied(name, writes, applies[0])
        if not writes or not self._is_weight(name):
            return None
        node, value = writes[-1].node, writes[-1].value
        if not value.find("gradient"):
            return None
        if stock := optimizers.spelled(variable, value, self._scalars.close):
            return self._stock(name, node, stock)
        return self._custom(name, node, value)

    def _is_weight(self, name: str) -> bool:
        variable = self._graph.variables.get(name)
        return variable is not None and variable.trainable is not False and name not in self._slots

    def _applied(self, name: str, writes: Sequence[Write], write: Write) -> Update:
        node, index = write.node, writes.index(write)
        if not write.operands:
            raise TrainingError(node, "runs under a condition or in a loop")
        update = self._stock(name, node, optimizers.applied(node, write.operands))
        before = self._own(name, writes[index - 1].value) if index else None
        after = None
        if write is not writes[-1]:
            after = self._scalars.close(rewrite(writes[-1].value, {write.value: WEIGHT}.get))
        for formula, other in ((before, writes[index - 1]), (after, writes[-1])):
            if formula is not None:
                self._check(other.node, name, formula, "weight")
        rows_only = "Sparse" in node.op and update.kind not in _SAME_WHEN_DENSE
        return replace(update, before=before, after=after, rows_only=rows_only)

    def _stock(self, name: str, node: Node, applied: optimizers.Applied) -> Update:
        rate = applied.operands.get("lr") or applied.operands["alpha"]
        self.read_by_rates.update(part.value for part in rate.find("variable"))
        operands = {
            key: term
            if term.op == "variable" and self._is_slot_operand(key)
            else self._scalars.close(term)
            for key, term in applied.operands.items()
            if key not in ("var", "grad", "delta", "indices")
        }
        for key, term in operands.items():
            if not self._is_slot_operand(key):
                self._check(node, name, term, "input")
        stages, gradient = self._clips(name, node, applied.gradient)
        stages += self._checked(node, name, formula_stage(applied.gradient, gradient))
        fields = optimizers.describe(node, applied._replace(operands=operands), self._scalars.step)
        return Update(name, node, stages=tuple(stages), **fields)

    @staticmethod
    def _is_slot_operand(key: str) -> bool:
        return key in ("m", "v", "vhat", "ms", "mg", "mom", "linear") or "accum" in key

    def _custom(self, name: str, node: Node, value: Term) -> Update:
        stages, gradient = self._clips(name, node, value)
        values = {name: value}
        pending = [value]
        while pending:
            for part in pending.pop().find("variable"):
                writes = self._run.writes.get(part.value)
                if writes and part.value not in (*values, *self._scalars.advancing):
                    values[part.value] = writes[-1].value
                    pending.append(writes[-1].value)
        slots = _slot_names({slot: own for slot, own in values.items() if slot != name})
        own = {Term("variable", value=v): Term("slot", value=slot) for slot, v in slots.items()}
        formulas = [
            (key, self._own(name, rewrite(in_terms_of(values[variable], gradient), own.get)))
            for key, variable in [*slots.items(), ("weight", name)]
        ]
        rule, rate = optimizers.with_rate(tuple(formulas))
        self._check(node, name, rate, "input")
        for _, formula in rule:
            self._check(node, name, formula, "grad", "weight", "slot", "rate")
        for slot in slots.values():
            if self._graph.variables[slot].shape != self._graph.variables[name].shape:
                raise TrainingError(node, f"keeps state of another shape, in {slot!r}")
        return Update(name, node, "Translated", rate, slots=slots, rule=rule, stages=tuple(stages))

    def _clips(self, name: str, node: Node, term: Term) -> tuple[list[Clip | Term], Term]:
        if (found := mixture(term)) is None:
            self._check(node, name, term, "gradient", "variable", "total")
            if term.find("gradient"):
                raise TrainingError(node, "joins gradients that were each clipped or changed")
            remedy = "If another op adds gradients up, use the Trainer's accumulation instead."
            raise TrainingError(node, "is given no gradient, but a stored value", remedy)
        gradient, self.mixtures[name] = found
        settings = {part: self._scalars.close(part) for part in term.find("variable")}
        known = {part: own.value for part, own in settings.items() if own.op == "const"}
        stages, clipped = split_clips(term, gradient, self._run.by_lookup, known)
        if sum(s.by_lookup if isinstance(s, Clip) else s.op == "clamped" for s in stages) > 1:
            raise TrainingError(node, "is given lookups that were clipped twice")
        for norm in term.find("squares"):
            self._check_axes(node, name, norm)
        return self._checked(node, name, stages), clipped

    def _checked(self, node: Node, name: str, stages: Sequence[Clip | Term]) -> list[Clip | Term]:
        closed = [s if isinstance(s, Clip) else self._own(name, s) for s in stages]
        for stage in closed:
            if isinstance(stage, Term):
                self._check(node, name, stage, "grad", "weight")
        return closed

    def _own(self, name: str, term: Term) -> Term:
        """A formula that is the same for all variables that are treated alike."""

        def replace_part(part: Term) -> Term | None:
            if part.op == "squares":
                return Term("squares", (rewrite(part.args[0], replace_part),))
            return WEIGHT if part == Term("variable", value=name) else None

        return self._scalars.close(rewrite(term, replace_part))

    def _check_axes(self, node: Node, name: str, norm: Term) -> None:
        if norm.value not in (None, len(self._graph.variables[name].shape or ())):
            raise TrainingError(node, "takes a norm along some axes only")

    def _check(self, node: Node, name: str, term: Term, *allowed: str) -> None:
        """Refuse a formula with other leaves than constants, the step and `allowed`."""
        # What is fed comes first, since fixing it may explain the rest.
        for part in sorted(term.walk(), key=lambda part: part.op != "input"):
            if part.op == "squares":
                self._check_axes(node, name, part)
            is_rate = part.op != "computed" or "input" in allowed
            if (part.args and is_rate) or part.op in ("const", "step", *allowed):
                continue
            if part.op in ("opaque", "computed"):
                culprit = self._graph.nodes[
                    part.value if part.op == "opaque" else part.value[0].node
                ]
                raise TrainingError(
                    culprit,
                    f"is part of the update of {name!r}, and is not a formula that torchport knows",
                    "If it leads to a rate or a setting, give that a value with --fix. Else write "
                    "this part of training by hand.",
                )
            if part.op == "input":
                culprit = self._graph.nodes[part.value.node]
                remedy = f"Give --fix {part.value}=VALUE."
                raise TrainingError(culprit, "is fed to the update, and is not its rate", remedy)
            other = "a norm of all gradients" if part.op == "total" else "other variables"
            raise TrainingError(node, f"makes the update of {name!r} depend on {other}")


def _slot_names(variables: Mapping[str, Term]) -> dict[str, str]:
    """A name for each slot: the end of its own if that is a plain word, or else by its formula."""
    ends = [name.rpartition("/")[2].lower().rpartition("_")[2] for name in variables]
    words = ("m", "v", "vhat", "rms", "mg", "momentum", "velocity", "accum", "accumulator")
    if len(set(ends)) < len(ends) or not set(ends) <= set(words):
        ends = [{1: "m", 2: "v"}.get(_highest_degree(own), "") for own in variables.values()]
    if len(set(ends)) < len(ends) or not all(ends):
        ends = [f"slot{number + 1}" for number in range(len(ends))]
    return dict(zip(ends, variables, strict=True))


def _highest_degree(term: Term) -> int:
    squares = (part.args[0] for part in term.find("pow") if part.args[1] == const(2))
    return 2 if any(map(degree, squares)) else max(degree(part) or 0 for part in term.walk())
