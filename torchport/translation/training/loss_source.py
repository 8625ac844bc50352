"""The source of the methods that take a batch: its losses, for training and for evaluation."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from torchport.translation.code import call, code, star
from torchport.translation.identifiers import Namespace
from torchport.translation.ir import FORWARD
from torchport.translation.pipeline import Translation
from torchport.translation.training.after_source import averaging
from torchport.translation.training.formulas import expression, rate_expression
from torchport.translation.training.groups import Optimizer
from torchport.translation.training.objectives import Objective, Part, Penalty
from torchport.translation.training.plan import Training
from torchport.translation.training.terms import STEP, Term, const
from torchport.translation.training.writing import Writer
from torchport.translation.writing.source import docstring, name
from torchport_compat.graph import Ref

LOSS = "compute_loss"


class LossWriter:
    """Writes `compute_losses`, `evaluate_batch` and what they call.

    Attributes:
        inputs: What the methods call the parts of a batch.
    """

    def __init__(
        self,
        writer: Writer,
        training: Training,
        translation: Translation,
        optimizers: Sequence[Optimizer],
    ) -> None:
        self._writer, self._training, self._translation = writer, training, translation
        self._optimizers = optimizers
        self._names = Namespace(("batch", "optim", "math"))
        self.inputs = {
            ref: self._names.take(translation.input_names[ref])
            for ref in translation.request.inputs
        }
        self._for_loss = translation.arguments[LOSS]
        parts = [part for objective in training.objectives for part in objective.parts]
        roles = dict.fromkeys(training.state, "state") | dict.fromkeys(training.losses, "loss")
        for part in (part for part in parts if part.direction):
            roles |= {part.tensor: "output", part.direction or part.tensor: "direction"}
        wanted = [roles[ref] for ref in training.results]
        self._results = dict(zip(training.results, self._names.take_all(wanted), strict=True))
        self._penalties: dict[tuple[Penalty, ...], str] = {}

    def methods(self) -> Iterator[ast.stmt]:
        own = [self._compute_losses(), self._evaluate_batch()]
        yield self._translation.method(LOSS, self._writer.file)
        for penalties, method in self._penalties.items():
            yield penalty_method(self._writer, method, penalties)
        yield from own
        for_network = self._translation.arguments[FORWARD]
        if list(for_network) != list(self.inputs)[:1]:
            count = len(for_network)
            body = self._writer.lines("return tuple(batch[:{}])", count)
            if list(for_network) != list(self.inputs)[:count]:
                body = self._unpack(for_network)
                body += self._writer.lines("return {}", tuple(self._values(for_network)))
            header = "def example_inputs(self, batch: Any) -> tuple[Tensor, ...]"
            yield self._writer.block(header, body)

    def _compute_losses(self) -> ast.stmt:
        training, lines = self._training, self._writer.lines
        body = self._compute(training.results, training.fed)
        body[-1:-1] = self._varying_settings()
        if moves := averaging(self._writer, training, self._translation, "first"):
            body.insert(0, self._writer.block("with torch.no_grad()", moves))
        if training.changes:
            values = [name(self._results[ref]) for ref in training.state]
            body += lines("self.new_state = {}", [code("{}.detach()", value) for value in values])
        losses: dict[Objective, Any] = {}
        for objective in training.objectives:
            losses[objective] = value = self._value(objective, is_training=True)
            is_shared = sum(o.first.objective == objective for o in self._optimizers) > 1
            if training.reported or (is_shared and not isinstance(value, ast.Name)):
                losses[objective] = own = name(self._names.take("minimized"))
                body += lines("{} = {}", own, value)
        if training.reported:
            about = "The value is the reported loss's, and the gradient that of what is minimized."
            body.insert(0, docstring(about, 2))
            losses = {key: code("{0} - {0}.detach()", own) for key, own in losses.items()}
            first, shown = training.objectives[0], self._value(training.reported, is_training=True)
            losses[first] = code("{}.detach() + {}", shown, losses[first])
            for key in losses if len(self._optimizers) > len(losses) else ():
                own = name(self._names.take("shown"))
                body += lines("{} = {}", own, losses[key])
                losses[key] = own
        body += lines("return {}", {o.name: losses[o.first.objective] for o in self._optimizers})
        return self._method("compute_losses", body)

    def _evaluate_batch(self) -> ast.stmt:
        training = self._training
        objectives = [training.reported] if training.reported else training.objectives
        is_summed = training.reports_sum and bool(self._for_loss)
        if is_summed:  # the mean of an example, of which a penalty is no part
            objectives = [replace(objective, penalties=()) for objective in objectives]
        loss = _added([self._value(objective, is_training=False) for objective in objectives])
        if is_summed:
            loss = code("{} / len(batch[{}])", loss, list(self.inputs).index(self._for_loss[0]))
        parts = [part for objective in objectives for part in objective.parts]
        body = self._compute([ref for part in parts for ref in part[1:] if ref])
        return self._method(
            "evaluate_batch", body + self._writer.lines("return {}", {"loss": loss})
        )

    def _method(self, title: str, body: list[ast.stmt]) -> ast.stmt:
        return self._writer.block(f"def {title}(self, batch: Any) -> dict[str, Tensor]", body)

    def _compute(self, wanted: Sequence[Ref], fed: Sequence[Ref] = ()) -> list[ast.stmt]:
        targets = [name(own if ref in wanted else "_") for ref, own in self._results.items()]
        body, arguments = [], [star(name("batch"))]
        if fed or list(self._for_loss) != list(self.inputs):
            body, arguments = self._unpack([*self._for_loss, *fed]), self._values(self._for_loss)
        target = targets[0] if len(targets) == 1 else tuple(targets)
        return body + self._writer.lines("{} = {}", target, call(f"self.{LOSS}", *arguments))

    def _unpack(self, used: Sequence[Ref]) -> list[ast.stmt]:
        names = tuple(name(own if ref in used else "_") for ref, own in self.inputs.items())
        return self._writer.lines("{} = batch", names)

    def _values(self, refs: Sequence[Ref]) -> list[Any]:
        return [name(self.inputs[ref]) for ref in refs]

    def _value(self, objective: Objective, *, is_training: bool) -> Any:
        parts, penalties = objective.parts, objective.penalties
        sources = {Term("input", value=part[1:]): self._part(part) for part in parts}
        terms = (const(part.factor) * Term("input", value=part[1:]) for part in parts)
        value: Any = expression(reduce(Term.__add__, terms), sources)
        if penalties:
            number = len(self._penalties) + 1
            method = self._penalties.setdefault(penalties, f"penalty{number if number > 1 else ''}")
            template = "self.regularized({}, {})" if is_training else "{} + {}"
            value = code(template, value, call(f"self.{method}"))
        return value

    def _part(self, part: Part) -> str:
        own = self._results[part.tensor]
        if part.direction:
            return f"({own} * {self._results[part.direction]}.detach()).sum()"
        return own if self._translation.graph.spec(part.tensor).shape == () else f"{own}.sum()"

    def _varying_settings(self) -> Iterator[ast.stmt]:
        """The rates that are fed, and the other settings that are no constants."""
        names = {STEP: "self.global_step", **self._writer.computed}
        for ref, own in self.inputs.items():  # a loader may have stacked a rate for each example
            names[Term("input", value=ref)] = f"torch.as_tensor({own}).flatten()[0].item()"
        for optimizer in self._optimizers:
            for index, (first, *_) in enumerate(optimizer.groups):
                varying = {"lr": first.rate} if first.rate.find("input") else {}
                varying |= {k: term for k, term in first.settings.items() if isinstance(term, Term)}
                for key, term in varying.items():
                    yield from self._writer.lines(
                        "self.named_optimizers[{}].param_groups[{}][{}] = {}",
                        *(optimizer.name, index, key, rate_expression(term, names)),
                    )


def penalty_method(writer: Writer, title: str, penalties: Sequence[Penalty]) -> ast.stmt:
    """A method that adds up penalties on the network's weights."""
    body, terms, names = [], [], Namespace()
    for scale, power, variables in penalties:
        chosen = writer.parameters({p: None for v in variables for p in writer.homes[v]})
        if chosen.template.startswith("[own for"):
            weights = name(names.take("weights"))
            body += writer.lines("{} = {}", weights, chosen)
            chosen = code("{}", weights)
        if power == 2:
            terms.append(code("{} * ops.sum_of_squares({})", scale, chosen))
        else:
            sizes = name(names.take("sizes"))
            body += writer.lines("{} = [weight.abs().sum() for weight in {}]", sizes, chosen)
            terms.append(code("{} * torch.stack({}).sum()", scale, sizes))
    body += writer.lines("return {}", _added(terms))
    return writer.block(f"def {title}(self) -> Tensor", body)


def _added(values: Sequence[Any]) -> Any:
    return reduce(lambda a, b: code("{} + {}", a, b), values)
