"""The feature columns that a graph shows, as calls.

A column's name is its scope, and gives the keys. Its settings are in the ops that make its ids.
"""

import math
import re
from typing import Any

from torchport.feature_column.hashing import DEFAULT_HASH_KEY
from torchport.translation.canned.source import Call, Code, call
from torchport.translation.canned.walk import (
    ADDS,
    SELECTS,
    Unclear,
    constant,
    find,
    model_input,
    nearest,
    shortest,
    source,
)
from torchport_compat.graph import Graph, Node, Ref

_PASS_ALONG = ("Identity", "Cast", "Reshape", "ExpandDims", "GatherV2", "Gather")
_FEEDS = ("IteratorGetNext", "QueueDequeueUpToV2", "QueueDequeueManyV2")
_OPERATORS = {"Add": "+", "AddV2": "+", "Sub": "-", "Mul": "*", "RealDiv": "/", "Pow": "**"}
_CLAMPS = {"Maximum": "min", "Minimum": "max"}
_METHODS = ("Abs", "Exp", "Log", "Log1p", "Neg", "Sigmoid", "Sqrt", "Square", "Tanh")
_COMBINERS = {"SparseSegmentSum": "sum", "SparseSegmentMean": "mean", "SparseSegmentSqrtN": "sqrtn"}


class ColumnReader:
    """Reads the columns of one graph.

    Attributes:
        notes: What the graph does not show.
        keys: The key of each tensor of `input_fn` that a column has named.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.notes: dict[str, None] = {}
        self.keys: dict[Ref, str] = {}

    def dense(self, name: str, scope: str, output: Node) -> Call:
        """The column whose numbers are `output`, which is a reshape to `[batch, width]`."""
        graph = self.graph
        width, values = constant(graph, source(graph, output, 1), 1), source(graph, output)
        if find(graph, values, scope, "SparseFillEmptyRows"):
            return self._embedding(name, scope, values, width)
        if values.op == "OneHot":
            return self._bucketized(name, nearest(graph, values, _is("Bucketize")), width)
        if not name.endswith("_indicator") or values.op not in ("Sum", "ScatterNd"):
            return self.numeric(name, output.inputs[0], width)
        name = name.removesuffix("_indicator")
        if values.op == "Sum":
            ids = self.categorical(name, nearest(graph, values, _is("SparseToDense")).inputs[2])
        else:
            merged = source(graph, nearest(graph, values, _is("SparseReorder")))
            ids = self._weighted(name, merged.inputs[1])
        return call("fc.indicator_column", ids)

    def looked_up(self, name: str, scope: str, output: Node) -> tuple[Call, str]:
        """The categorical column whose vectors are combined in `output`, and the combiner."""
        graph = self.graph
        ids = nearest(graph, output, _is("Unique"), scope).inputs[0]
        if plain := find(graph, output, scope, *_COMBINERS):
            return self.categorical(name, ids), _COMBINERS[plain.op]
        result = source(graph, nearest(graph, output, _is(*SELECTS), scope), 2)
        is_root = result.op == "RealDiv" and source(graph, result, 1).op == "Sqrt"
        combiner = "sqrtn" if is_root else "mean" if result.op == "RealDiv" else "sum"
        return self._weighted(name, ids), combiner

    def categorical(self, key: str, ids: Ref) -> Call:
        graph, node = self.graph, self._maker(ids)
        if node.op == "SparseCross":
            return self._crossed(key, node)
        if node.op in ADDS:
            buckets = nearest(graph, node, _is("Bucketize"))
            size = constant(graph, nearest(graph, source(graph, node, 1), _is("Range")), 1)
            return self._bucketized(key, buckets, size * (len(buckets.attrs["boundaries"]) + 1))
        self.keys.setdefault(self._feature(ids), key)
        if node.op == "StringToHashBucketFast":
            dtype = "int64" if source(graph, node).op == "AsString" else None
            size = node.attrs["num_buckets"]
            return call("fc.categorical_column_with_hash_bucket", key, size, dtype=dtype)
        if node.op.startswith("LookupTableFind"):
            default = constant(graph, node, 2)
            return self._vocabulary(key, node, default_value=None if default == -1 else default)
        if node.op in SELECTS and source(graph, node).op == "NotEqual":
            others = nearest(graph, source(graph, node, 2), _is("StringToHashBucketFast"))
            lookup = source(graph, node, 1)
            return self._vocabulary(key, lookup, num_oov_buckets=others.attrs["num_buckets"])
        if node.op in SELECTS:
            size = constant(graph, nearest(graph, node, _is("GreaterEqual")), 1)
            default = constant(graph, source(graph, node, 1), 1)
            return call("fc.categorical_column_with_identity", key, size, default_value=default)
        if not node.controls:
            raise Unclear
        size = constant(graph, nearest(graph, node, _is("Less")), 1)
        return call("fc.categorical_column_with_identity", key, size)

    def numeric(self, key: str, values: Ref, width: int = 1) -> Call:
        feature, steps = model_input(self.graph, values)
        self.keys.setdefault(feature, key)
        is_whole = "int" in (self.graph.spec(feature).dtype or "")
        try:
            normalizer = self._normalizer(steps)
        except Unclear:
            normalizer = Code("...")
            self.notes[f"Write the normalizer_fn of {key!r}."] = None
        shape, dtype = [width] if width > 1 else None, "int64" if is_whole else None
        return call("fc.numeric_column", key, shape=shape, dtype=dtype, normalizer_fn=normalizer)

    def table_keys(self, lookup: Node) -> list[Any] | None:
        """The strings or integers that a table is filled with, unless they come from a file."""
        filler = self._filler(lookup)
        if "FromTextFile" in filler.op:
            return None
        return list(map(_text, constant(self.graph, filler, 1)))

    def _embedding(self, name: str, scope: str, output: Node, width: int) -> Call:
        graph = self.graph
        # The lookup has a scope of its own, with a name that is never shortened or numbered.
        inner = re.fullmatch(r"(.*)_weights(_\d+)?/[^/]*", output.name.removeprefix(scope))
        key = inner[1] if inner else name
        if is_shared := key.endswith("_shared_embedding"):
            twice = re.fullmatch(r"(.*)(_\d+)?/\1", key)
            key = twice[1] if twice else key
        key = key.removesuffix("_shared_embedding" if is_shared else "_embedding")
        ids, combiner = self.looked_up(key, scope, output)
        handle = self._table_of(nearest(graph, output, _is("Unique"), scope))
        table = graph.variables[handle]
        limit = self._max_norm(output, scope)
        options = {
            "combiner": None if combiner == "mean" else combiner,
            "max_norm": limit,
            "trainable": False if table.trainable is False else None,
        }
        if not is_shared:
            return call("fc.embedding_column", ids, width, **options)
        shared = re.sub(r"/embedding_weights$", "", table.key or handle).rpartition("/")[2]
        options["shared_embedding_collection_name"] = shared
        return call("fc.shared_embedding_columns", ids, width, **options)

    def _table_of(self, unique: Node) -> str:
        """The variable that is read at the ids of `unique`."""
        scope = unique.name.rpartition("/")[0]
        for node in self.graph.nodes.values():
            if node.name.startswith(scope + "/") and node.op in ("ResourceGather", "GatherV2"):
                table = source(self.graph, node)
                while table.op in ("Identity", "ReadVariableOp"):
                    table = source(self.graph, table)
                if table.name in self.graph.variables:
                    return table.name
        raise Unclear

    def _max_norm(self, output: Node, scope: str) -> float | None:
        def is_limit(node: Node) -> bool:
            return node.op == "Maximum" and "/clip_by_norm" in node.name

        try:
            return float(constant(self.graph, nearest(self.graph, output, is_limit, scope), 1))
        except Unclear:
            return None

    def _weighted(self, name: str, ids: Ref) -> Call:
        key, found, weights = name.rpartition("_weighted_by_")
        if not found:
            raise Unclear
        return call("fc.weighted_categorical_column", self.categorical(key, ids), weights)

    def _bucketized(self, name: str, node: Node, width: int) -> Call:
        boundaries = shortest(node.attrs["boundaries"])
        key, size = name.removesuffix("_bucketized"), width // (len(boundaries) + 1)
        return call("fc.bucketized_column", self.numeric(key, node.inputs[0], size), boundaries)

    def _vocabulary(self, key: str, lookup: Node, **options: Any) -> Call:
        if (values := self.table_keys(lookup)) is not None:
            return call("fc.categorical_column_with_vocabulary_list", key, values, **options)
        filler = self._filler(lookup)
        path, size = _text(constant(self.graph, filler, 1)), filler.attrs["vocab_size"]
        self.notes[f"Check the path of the vocabulary of {key!r}."] = None
        dtype = "int64" if lookup.attrs["Tin"] == "int64" else None
        function = "fc.categorical_column_with_vocabulary_file"
        return call(function, key, path, size if size > 0 else None, dtype=dtype, **options)

    def _filler(self, lookup: Node) -> Node:
        for node in self.graph.consumers[lookup.inputs[0].node]:
            if node.op.startswith(("LookupTableImport", "InitializeTable")):
                return node
        raise Unclear

    def _crossed(self, name: str, node: Node) -> Call:
        """The keys come in the op's order, which gives the same hashes."""
        sparse = node.attrs["N"]
        inputs = [*node.inputs[sparse : 2 * sparse], *node.inputs[3 * sparse :]]
        keys: list[Any] = []
        for ref, key in zip(inputs, self._cross_names(name, inputs), strict=True):
            is_raw = not self._maker(ref).name.startswith(("dnn/", "linear/"))
            keys.append(key if is_raw else self.categorical(key, ref))
        hash_key = node.attrs["hash_key"]
        own_key = None if hash_key == DEFAULT_HASH_KEY else hash_key
        return call("fc.crossed_column", keys, node.attrs["num_buckets"], hash_key=own_key)

    def _cross_names(self, name: str, inputs: list[Ref]) -> list[str]:
        """A cross's name lists its keys sorted, so it does not say which input is which."""
        names = name.split("_X_")
        if len(names) != len(inputs):
            raise Unclear
        found: dict[int, str] = {}
        for index, ref in enumerate(inputs):
            key = self.keys.get(self._feature(ref))
            own = f"{key}_bucketized" if self._maker(ref).op in ADDS else key
            if own in names:
                names.remove(found.setdefault(index, own))
        # A dataset or a queue gives a dictionary's tensors in the order of their keys.
        places = {i: self._feed_place(inputs[i]) for i in range(len(inputs)) if i not in found}
        if len(places) > 1 and math.inf in places.values():
            self.notes[f"Check which key is which in the cross {name!r}."] = None
        names.sort(key=lambda each: each.removesuffix("_bucketized"))
        found |= zip(sorted(places, key=places.__getitem__), names, strict=True)
        return [found[index] for index in range(len(inputs))]

    def _feed_place(self, ids: Ref) -> float:
        ref = self._feature(ids)
        if (node := self.graph.nodes[ref.node]).op == "DeserializeSparse":
            ref = node.inputs[0]
        return ref.output if self.graph.nodes[ref.node].op in _FEEDS else math.inf

    def _maker(self, ids: Ref) -> Node:
        """The op that makes some ids, before they are reshaped, filtered and filled."""
        while (node := self.graph.nodes[ids.node]).name.startswith(("dnn/", "linear/")):
            if node.op == "SparseFillEmptyRows":
                ids = node.inputs[1]
            elif node.op in _PASS_ALONG and not node.controls:
                ids = node.inputs[0]
            else:
                break
        return node

    def _feature(self, ids: Ref) -> Ref:
        """The tensor of `input_fn` that some ids are made from."""
        while (node := self.graph.nodes[ids.node]).name.startswith(("dnn/", "linear/")):
            if node.op in ("Bucketize", "Merge") or not node.inputs:
                break
            is_second = node.op.startswith(("LookupTableFind", "SparseFillEmptyRows"))
            ids = node.inputs[1 if is_second else 0]
        return model_input(self.graph, ids)[0]

    def _normalizer(self, steps: list[Node]) -> Code | None:
        formula = "x"
        for node in steps:
            if node.op in ("Identity", "Cast", "ExpandDims"):
                continue
            operand = formula if re.fullmatch(r"[\w.()]+", formula) else f"({formula})"
            if node.op in _METHODS:
                formula = f"{operand}.{node.op.lower()}()"
                continue
            if node.op not in _OPERATORS and node.op not in _CLAMPS:
                raise Unclear
            if node.inputs[0] == node.inputs[1] and node.op in _OPERATORS:
                formula = f"{operand} {_OPERATORS[node.op]} {operand}"
                continue
            is_first = source(self.graph, node).op == "Const"
            value = constant(self.graph, node, not is_first)
            if not isinstance(value, int | float) or not math.isfinite(value) or len(formula) > 999:
                raise Unclear
            if node.op in _CLAMPS:
                formula = f"{operand}.clamp({_CLAMPS[node.op]}={value})"
            else:
                operands = [operand, f"({value})" if value < 0 else str(value)]
                formula = f" {_OPERATORS[node.op]} ".join(operands[:: -1 if is_first else 1])
        return None if formula == "x" else Code(f"lambda x: {formula}")


def _is(*ops: str) -> Any:
    return lambda node: node.op in ops


def _text(value: Any) -> Any:
    """Bytes as a string, where they are one."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value
