"""Which canned estimator a graph is, and the arguments that it shows."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from torchport.translation.canned.columns import ColumnReader
from torchport.translation.canned.source import Call, Code, call, write_module
from torchport.translation.canned.walk import Unclear, model_input, source
from torchport.translation.training.analysis import analyse, training_ops
from torchport.translation.training.formulas import rate_expression
from torchport.translation.training.plan import Update
from torchport.translation.training.terms import STEP
from torchport_compat.errors import TorchportError, printable
from torchport_compat.graph import Graph, Node

DRAFT_FILE = "estimator.py"

_JOINS = {
    "dnn": r"(dnn/input_from_feature_columns/input_layer(?:_\d+)?/)concat(?:/concat)?",
    "linear": r"((?:linear(?:_model)?(?:_\d+)?/)+)weighted_sum_no_bias",
}
_COLUMN_END = re.compile(r"(/weighted_sum)?(/Reshape(_\d+)?)?$")
_ACTIVATIONS = {
    "Relu": None,
    "Tanh": "torch.tanh",
    "Sigmoid": "torch.sigmoid",
    **{op: f"torch.nn.functional.{op.lower()}" for op in ("Elu", "Relu6", "Selu", "Softplus")},
}


class Draft(NamedTuple):
    """A canned estimator's class, the source of a module that makes it, and what to check there."""

    class_name: str
    source: str
    notes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [
            f"This is a run of a canned estimator. Use torchport.estimator.{self.class_name}.",
            f"{DRAFT_FILE} drafts its columns and arguments, and its make_estimator() continues "
            "the run.",
            *(f"  To do: {printable(note)}" for note in self.notes),
            "To translate its network instead, name the tensors with --input and --output.",
        ]
        return "\n".join(lines)


def draft_estimator(graph: Graph) -> Draft | None:
    """Draft the estimator that wrote `graph`, or return None if no canned one trained there."""
    joins = {
        part: (found[1], node)
        for node in graph.nodes.values()
        if node.name.startswith(("dnn/", "linear/")) and node.op != "Const"
        for part, pattern in _JOINS.items()
        if (found := re.fullmatch(pattern, node.name))
    }
    has_head = any(re.match(r"(dnn/|linear/)?head/", name) for name in graph.nodes)
    if not (joins and has_head) or graph.format == "savedmodel" or graph.checkpoint is None:
        return None
    return _Drafter(graph, joins).draft(str(graph.checkpoint.path.parent.resolve()))


class _Drafter:
    def __init__(self, graph: Graph, joins: dict[str, tuple[str, Node]]) -> None:
        assert graph.checkpoint is not None
        self._graph, self._checkpoint, self._joins = graph, graph.checkpoint, joins
        self._reader = ColumnReader(graph)
        self._head = {
            found[1]: node
            for name, node in graph.nodes.items()
            if (found := re.fullmatch(r"(?:dnn/|linear/)?head/(?:losses/)?(.*)", name))
        }
        # TensorFlow 1's heads lie in their part's scope, unless the estimator is a combined one.
        self._is_v2 = any(name.startswith("head/losses/") for name in graph.nodes)
        is_apart = any(node.name.startswith("head/") for node in self._head.values())
        self._is_combined = len(joins) > 1 or (is_apart and not self._is_v2)

    def draft(self, model_dir: str) -> Draft:
        for _ in range(2):  # the first reading names the features that the crosses need
            self._reader.notes.clear()
            arguments: dict[str, Any] = {}
            for part in sorted(self._joins):
                arguments |= self._dnn() if part == "dnn" else self._linear()
                arguments[self._named(part, "optimizer")] = self._optimizer(part)
        is_classifier = "predictions/probabilities" in self._head
        arguments |= self._task(is_classifier)
        family = "DNN" if "dnn" in self._joins else "Linear"
        name = "DNNLinearCombined" if self._is_combined else family
        name += "Classifier" if is_classifier else "Regressor"
        notes = tuple(self._reader.notes)
        estimator = call(f"torchport.estimator.{name}", model_dir=model_dir, **arguments)
        return Draft(name, write_module(estimator, notes), notes)

    def _named(self, part: str, argument: str) -> str:
        return f"{part}_{argument}" if self._is_combined else argument

    def _outputs(self, part: str) -> Iterator[tuple[str, str, Node]]:
        """Each column's name, scope and last node."""
        root, join = self._joins[part]
        for ref in join.inputs:
            if (node := self._graph.nodes[ref.node]).op != "Const":
                name = _COLUMN_END.sub("", node.name.removeprefix(root), count=1)
                is_numbered = self._is_v2 and part == "dnn"  # building took the plain scope
                yield name.removesuffix("_1") if is_numbered else name, f"{root}{name}/", node

    def _unclear(self, what: str) -> Code:
        self._reader.notes[f"Fill in {what}, which the graph does not show."] = None
        return Code("...")

    def _dnn(self) -> dict[str, Any]:
        columns: list[Call | Code] = []
        for name, scope, output in self._outputs("dnn"):
            try:
                columns.append(self._reader.dense(name, scope, output))
            except Unclear:
                columns.append(self._unclear(f"the column {name!r}"))
        units: list[int] = []
        while size := self._width(f"dnn/hiddenlayer_{len(units)}"):
            units.append(size)
        has_norm = "dnn/hiddenlayer_0/batchnorm_0/gamma" in self._checkpoint
        return {
            self._named("dnn", "feature_columns"): columns,
            self._named("dnn", "hidden_units"): units,
            self._named("dnn", "activation_fn"): self._activation() if units else None,
            self._named("dnn", "dropout"): self._dropout(),
            "batch_norm": has_norm or None,
        }

    def _linear(self) -> dict[str, Any]:
        columns: list[Call | Code] = []
        combiner = "sum"
        for name, scope, output in self._outputs("linear"):
            try:
                if output.op == "MatMul":
                    columns.append(self._reader.dense(name, scope, source(self._graph, output)))
                else:
                    column, combiner = self._reader.looked_up(name, scope, output)
                    columns.append(column)
            except Unclear:
                columns.append(self._unclear(f"the column {name!r}"))
        return {
            self._named("linear", "feature_columns"): columns,
            self._named("linear", "sparse_combiner"): None if combiner == "sum" else combiner,
        }

    def _width(self, layer: str) -> int:
        names = (f"{layer}/{bias}" for bias in ("bias", "biases", "bias_weights"))
        return next((self._checkpoint.info(n).size for n in names if n in self._checkpoint), 0)

    def _activation(self) -> Code | None:
        graph, scope = self._graph, "dnn/hiddenlayer_0/"
        readers = graph.consumers.get(f"{scope}BiasAdd", [])
        own = [node for node in readers if re.fullmatch(f"{scope}[^/]*", node.name)]
        if readers and not own:
            return Code("None")
        if len(own) == 1 and own[0].op == "LeakyRelu":
            return Code(f"torch.nn.LeakyReLU({own[0].attrs['alpha']:.7g})")
        if len(own) == 1 and own[0].op in _ACTIVATIONS:
            function = _ACTIVATIONS[own[0].op]
            return None if function is None else Code(function)
        return self._unclear("the activation")

    def _dropout(self) -> Any:
        nodes = [n for name, n in self._graph.nodes.items() if re.match(r"dnn/.*dropout/", name)]
        for node in nodes:
            if node.op == "Const" and node.name.endswith(("/rate", "/keep_prob")):
                value = float(node.attrs["value"])
                return round(value if node.name.endswith("/rate") else 1 - value, 7)
        return self._unclear("the dropout") if nodes else None

    @cached_property
    def _updates(self) -> list[Update]:
        # The collection "train_op" lacks the op that advances a combined estimator's step.
        updates: list[Update] = []
        for op in training_ops(self._graph):
            with suppress(TorchportError):
                updates += analyse(self._graph, op).updates
        return updates

    def _optimizer(self, part: str) -> Call | Code:
        for update in self._updates:
            is_stock = not (update.rule or update.stages or update.before or update.after)
            if update.variable.startswith(f"{part}/") and is_stock:
                rate = ast.unparse(rate_expression(update.rate, {STEP: "step"}))
                given = Code(f"lambda step: {rate}" if re.search(r"\bstep\b", rate) else rate)
                function = f"lambda parameters: optim.{update.kind}Optimizer"
                return call(function, Code("parameters"), given, **update.settings)
        return self._unclear(f"the optimizer of the {part} part")

    def _task(self, is_classifier: bool) -> dict[str, Any]:
        width = self._width("dnn/logits") or self._width("linear/linear_model")
        arguments: dict[str, Any] = {
            "n_classes" if is_classifier else "label_dimension": width if width > 1 else None
        }
        tables = (node for node in self._head.values() if node.op.startswith("LookupTableImport"))
        for table in tables:
            if "class_id_lookup" in table.name:
                arguments["label_vocabulary"] = self._reader.table_keys(table)
        return {**arguments, "weight_column": self._weights(), "loss_reduction": self._reduction()}

    def _weights(self) -> Any:
        node = self._head.get("weights")
        if node is None or node.op == "Const":
            return None
        key = self._reader.keys.get(model_input(self._graph, node.inputs[0])[0])
        column = self._reader.numeric(key or "weights", node.inputs[0])
        named = key or self._unclear("the key of weight_column")
        return column._replace(args=(named,)) if "normalizer_fn" in dict(column.options) else named

    def _reduction(self) -> str | None:
        def has(name: str) -> bool:
            return f"weighted_loss/{name}" in self._head

        if has("num_elements") or has("num_present"):
            return "sum_over_batch_size" if has("num_elements") else "sum_by_nonzero_weights"
        return "mean" if has("value") else None
