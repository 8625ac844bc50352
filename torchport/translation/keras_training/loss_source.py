"""The source of the methods that take a batch: its loss, and its metrics in an evaluation."""

import ast
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from torch import nn

from torchport.translation.code import Code, call, code
from torchport.translation.identifiers import Namespace, identifier
from torchport.translation.ir import FORWARD
from torchport.translation.keras_training import helpers
from torchport.translation.keras_training.formulas import Formula
from torchport.translation.keras_training.outputs import Metric, ScoredOutput
from torchport.translation.keras_training.plan import OUTPUTS, KerasTraining
from torchport.translation.pipeline import Translation
from torchport.translation.training.loss_source import penalty_method
from torchport.translation.training.writing import Writer
from torchport.translation.writing.source import docstring, name

_RESERVED = (
    "batch",
    "fnmatch",
    "functional",
    "learning_rate",
    "loss",
    "losses",
    "metrics",
    "optim",
)


class ScoreWriter:
    """Writes `score`, what it calls, and the methods that call it.

    Attributes:
        batch: What the source calls the inputs and then the targets.
        missing: The functions that are left for the user to write.
    """

    def __init__(self, writer: Writer, plan: KerasTraining, translation: Translation) -> None:
        self._writer, self._plan, self._translation = writer, plan, translation
        self._names = names = Namespace((*_RESERVED, *vars(helpers)))
        self._inputs = {
            ref: names.take(translation.input_names[ref]) for ref in translation.request.inputs
        }
        self._holes: dict[str, str] = {}
        self._tensors = dict(zip(plan.results, names.take_all(self._roles()), strict=True))
        self._targets = [names.take(self._own(output, "target")) for output in plan.outputs]
        self._weights = [names.take(self._own(output, "weight")) for output in plan.outputs]
        self.batch = [*self._inputs.values(), *self._targets]

    @property
    def missing(self) -> list[str]:
        return list(self._holes.values())

    def metrics(self) -> list[ast.stmt]:
        """The statement of `__init__` that makes the metrics."""
        made = {_key(m): self._constructor(m) for o in self._plan.outputs for m in o.metrics}
        if not made:
            return []
        self._writer.file.imports.add("from torchport import metrics")
        return self._writer.lines("self.metrics = torch.nn.ModuleDict({})", made)

    def methods(self) -> Iterator[ast.stmt]:
        writer, plan = self._writer, self._plan
        function = "self.network"
        if OUTPUTS in self._translation.arguments:
            about = "The network's `forward`, with what the loss needs from inside it."
            method = self._translation.method(OUTPUTS, writer.file, about)
            function = _only_call(method) or f"self.{OUTPUTS}"
            yield from [method] * (function == f"self.{OUTPUTS}")
        if plan.penalties:
            yield penalty_method(writer, "penalty", plan.penalties)
        yield self._score(function)
        yield from writer.lines(
            "def compute_losses(self, batch: Any) -> dict[str, Tensor]:\n"
            "    return {{{}: self.score(*batch)['loss']}}\n"
            "def evaluate_batch(self, batch: Any) -> dict[str, Tensor]:\n"
            "    return self.score(*batch)",
            plan.optimizer.kind,
        )
        if any(output.metrics for output in plan.outputs):
            yield from writer.lines(
                "def evaluation_metrics(self) -> dict[str, Any]: return dict(self.metrics)"
            )
        places = [list(self._inputs).index(ref) for ref in self._translation.arguments[FORWARD]]
        if places != [0]:
            yield from writer.lines(
                "def example_inputs(self, batch: Any) -> tuple[Tensor, ...]: return {}",
                tuple(code("batch[{}]", place) for place in places),
            )

    def _roles(self) -> list[str]:
        roles = dict.fromkeys(self._plan.added, "added_loss")
        roles |= {activity.tensor: "activity" for activity in self._plan.activities}
        for output in self._plan.outputs:
            _, tensor, _, mask, _, logits, _ = output.prediction
            own = {logits: "logits", mask: "mask", tensor: "output"}
            roles |= {ref: self._own(output, role) for ref, role in own.items() if ref}
        return [roles[ref] for ref in self._plan.results]

    def _own(self, output: ScoredOutput, role: str) -> str:
        """The name of something that each output has."""
        is_alone = len(self._plan.outputs) == 1
        return role if is_alone else identifier(f"{output.prediction.name}_{role}", "output")

    def _score(self, function: str) -> ast.stmt:
        plan, lines = self._plan, self._writer.lines
        has_extras = OUTPUTS in self._translation.arguments
        needed = self._translation.arguments[OUTPUTS if has_extras else FORWARD]
        given = plan.results if has_extras else self._translation.request.outputs
        results = tuple(name(self._tensors.get(ref, "_")) for ref in given)
        computed = call(function, *(name(self._inputs[ref]) for ref in needed))
        body = lines("{} = {}", results if len(results) > 1 else results[0], computed)

        terms: list[Any] = []
        reported, updates = dict[str, Any](), []
        has_several = len(self._translation.request.outputs) > 1
        for output, *own in zip(plan.outputs, self._targets, self._weights, strict=True):
            target, weight = map(name, own)
            loss = name(self._names.take(self._own(output, "loss")) if has_several else "loss")
            body += self._loss(output, target, weight, loss)
            terms.append(loss if output.weight == 1 else code("{} * {}", output.weight, loss))
            reported |= {f"{output.prediction.name}_loss": loss} if has_several else {}
            updates += [
                line for m in output.metrics for line in self._update(m, output, target, weight)
            ]
        if updates:
            body.append(self._writer.block("if not self.training", updates))
        total = reduce(lambda a, b: code("{} + {}", a, b), [*terms, *self._other_terms()])
        if isinstance(total, Code):
            body, total = body + lines("loss = {}", total), name("loss")
        total = call("self.regularized", total, *[code("self.penalty()")] * bool(plan.penalties))
        body += lines("return {}", {"loss": total, **reported})

        arguments = [f"{own}: Tensor" for own in self.batch]
        arguments += [f"{own}: Tensor | None = None" for own in self._weights]
        about = "The loss of a batch." + " An evaluation updates the metrics too." * bool(updates)
        header = f"def score(self, {', '.join(arguments)}) -> dict[str, Tensor]"
        return self._writer.block(header, [docstring(about, 2), *body])

    def _loss(self, output: ScoredOutput, target: Any, weight: Any, loss: Any) -> list[ast.stmt]:
        formula, version, lines = output.formula, self._plan.version, self._writer.lines
        body = []
        mask: Any = output.prediction.mask and name(self._tensors[output.prediction.mask])
        if formula.ignored is not None:
            kept = name(self._names.take("is_counted"))
            body += lines("{} = {} != {}", kept, target, formula.ignored)
            target = code("{} * {}", target, kept)
            mask = call(helpers.weighted, mask, kept) if mask else kept
        function, options = self._function(formula, output.kind, "loss")
        body += lines("losses = {}", call(function, target, self._given(formula), **options))
        weights = [mask, weight] if mask else [weight]
        if output.reduction == "weighted mean":
            return body + lines(
                "{} = {}", loss, call(helpers.weighted_mean, name("losses"), *weights)
            )
        value = code(f"{{}}.{output.reduction}()", call(helpers.weighted, name("losses"), *weights))
        shares = [mask] * bool(mask and version.averages_over_mask and output.reduction == "mean")
        for each in shares + [weight] * version.has_plain_losses:
            value = code("{} / {}", value, call(helpers.counted_share, each))
        return body + lines("{} = {}", loss, value)

    def _other_terms(self) -> Iterator[Code]:
        for tensor, scale, power in self._plan.activities:
            template = "{0} * {1}.square().sum()" if power == 2 else "{0} * {1}.abs().sum()"
            template += " / len({1})" * self._plan.version.averages_activity
            yield code(template, scale, name(self._tensors[tensor]))
        for tensor in self._plan.added:
            template = "{}.sum()" if self._plan.version.number >= (3, 0) else "{}.mean()"
            yield code(template, name(self._tensors[tensor]))

    def _update(
        self, metric: Metric, output: ScoredOutput, target: Any, weight: Any
    ) -> list[ast.stmt]:
        mask = output.prediction.mask if metric.is_masked else None
        weights: list[Any] = [name(self._tensors[mask])] if mask else []
        weights += [weight] * metric.is_weighted
        if len(weights) > 1:
            weights = [call(helpers.weighted, code("{}.float()", weights[0]), weight)]
        update = code("self.metrics[{}].update", _key(metric))
        return self._writer.lines("{}", call(update, self._given(metric.formula), target, *weights))

    def _constructor(self, metric: Metric) -> Code:
        if metric.constructor is not None:
            return metric.constructor
        function, options = self._function(metric.formula, metric.kind, "metric")
        return call("metrics.MeanMetricWrapper", function, **options)

    def _given(self, formula: Formula) -> Code:
        return code(formula.given, name(self._tensors[formula.tensor]))

    def _function(self, formula: Formula, kind: str, role: str) -> tuple[Any, Mapping[str, Any]]:
        """A formula's function and its keywords. One that is unknown is written as a stub."""
        if formula.function is not None:
            is_dotted = isinstance(formula.function, str)
            return code(str(formula.function)) if is_dotted else formula.function, formula.options
        options = {k: v for k, v in formula.options.items() if v is not None and k != "reduction"}
        about = f"Keras's {role} {kind[:80]}" + f", with {str(options)[:500]}" * bool(options)
        key = about.replace(role, "", 1)
        if key not in self._holes:
            title = self._holes[key] = self._names.take(identifier(kind, role))
            header = f"def {title}(y_true: Tensor, y_pred: Tensor) -> Tensor"
            body = [docstring(f"{about}. Return a value for each example.", 1)]
            self._writer.file.add(self._writer.block(header, body + unwritten(self._writer, title)))
        return name(self._holes[key]), {}


def unwritten(writer: Writer, title: str) -> list[ast.stmt]:
    """The body of a function that the user must write."""
    return writer.lines("raise NotImplementedError({})", f"Write {title} in training.py.")


def _only_call(method: ast.FunctionDef) -> str | None:
    """The function to which a method only hands its arguments, returning what that returns."""
    match method.body[1:]:
        case [ast.Return(ast.Call() as made)]:
            pass
        case [ast.Assign([target], ast.Call() as made), ast.Return(ast.expr() as result)]:
            if ast.unparse(target) != ast.unparse(result):
                return None
        case _:
            return None
    given = [argument.arg for argument in method.args.args[1:]]
    is_plain = list(map(ast.unparse, made.args)) == given and not made.keywords
    return ast.unparse(made.func) if is_plain else None


def _key(metric: Metric) -> str:
    """A ModuleDict takes neither dots nor the names of its own attributes."""
    key = re.sub(r"\.|^$", "_", metric.name)
    return f"{key}_metric" if hasattr(nn.ModuleDict(), key) else key
