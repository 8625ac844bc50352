"""The names of a function's locals. What is handed from line to line is `x`."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torchport.translation.code import names, templates
from torchport.translation.identifiers import Namespace, identifier, words
from torchport.translation.ir import Value
from torchport.translation.layers import Layer
from torchport.translation.writing.blocks import Row
from torchport.translation.writing.statements import (
    Function,
    Local,
    Member,
    Statement,
    members,
    reads,
    walk,
)

_PASSING_NAMES = ("x", "y", "z")
_COUNTER_NAMES = ("t", "i", "j", "k")
_TELLING = ("mask", "query", "key", "value")  # names that are worth more than `x`
_LONGEST_NAME = 24
_PASSED_OVER = {False: 1, True: 4}  # how many tensors may be set while `x` waits, if it is forked
# What TensorFlow calls nodes and scopes unasked.
_UNTOLD = frozenset(
    """add array assign batchnorm bias by cast cell clip concat cond const dims div exit expand
    floordiv fused gather identity lookup mat merge mul pack read real reshape self slice stack
    strided sub tensor tensordot tile transpose truediv unstack v2 v3 value while wrapper
    float int32 int64 to write case get indexed item list op variable""".split()  # noqa: SIM905
)
_VIEWS = frozenset({"Cast", "ExpandDims", "Reshape", "Squeeze", "Transpose"})
_FILLED = frozenset({"Const", "Fill", "MatrixBandPart"})
_BY_KIND = {
    "ArgMax": "best",
    "ConcatV2": "joined",
    "Fill": "initial",
    "ListGet": "item",
    "ListStack": "stacked",
    "Mean": "mean",
    "OneHot": "one_hot",
    "Range": "positions",
    "Sigmoid": "gate",
    "Softmax": "probabilities",
    "Split": "part",
    "SplitV": "part",
    "Sum": "total",
    "ZerosLike": "zeros",
}
_AXES = {2: ("length",), 3: ("length", "features"), 4: ("height", "width", "channels")}


@dataclass
class _Span:
    """From the statement that first sets a local to the last that needs it."""

    start: int
    end: int
    source: Statement | None = None
    reads: int = 0
    is_shortcut: bool = False  # whether it is read again by a sum


def name_locals(
    function: Function, reserved: Iterable[str], member_names: Mapping[Any, str]
) -> dict[Local, str]:
    """A name for each local. Two share one only if the first is dead when the second is set."""
    spans = {local: _Span(-1, -1) for local in function.parameters}
    _measure(function.body, spans, [0], [])
    used = {n for s in walk(function.body) for t in set(templates(s.value)) for n in names(t)}
    namespace = Namespace({*used, *reserved})
    given = {local: namespace.take(_describe(local, None, {})) for local in function.parameters}
    busy_until = {name: spans[local].end for local, name in given.items()}
    for name in (*_PASSING_NAMES, *_COUNTER_NAMES):
        if name not in namespace:
            busy_until[namespace.take(name)] = -1
    variants = defaultdict(list, {name: [name] for name in given.values()})
    tensors_before = _tensor_counts(spans)
    rows = (s for s in function.body if s.kind == "for" and type(s.value) is Member)
    carried = {local for row in rows for local in row.body[0].targets}
    for local, span in spans.items():
        if local in given:
            continue
        if span.end == span.start and span.source and len(span.source.targets) != 1:
            given[local] = "_"
            continue
        wanted = _describe(local, span.source, member_names)
        is_passed_on = (span.is_shortcut and span.reads == 2) or (
            tensors_before(span.end) - tensors_before(span.start + 1)
            <= _PASSED_OVER[span.reads > 1]
        )
        options = variants[wanted][-3:]
        if span.source and span.source.kind == "for" and not local.hint:
            options = [*_COUNTER_NAMES]
        elif _is_tensor(local) and not _has_own_name(local) and (is_passed_on or local in carried):
            is_soon_used = span.end <= span.start + 1
            names_left = (
                3 if wanted in ("hidden", "part") else 2 * (is_soon_used or wanted not in _TELLING)
            )
            options = [*_PASSING_NAMES[:names_left], *options]
        name = next((n for n in options if busy_until.get(n, span.start + 1) <= span.start), "")
        if not name:
            variants[wanted].append(name := namespace.take(wanted))
        given[local], busy_until[name] = name, max(span.end, span.start + 1)
    return given


def _measure(
    block: list[Statement], spans: dict[Local, _Span], clock: list[int], loops: list[Any]
) -> None:
    for statement in block:
        now = clock[0] = clock[0] + 1
        if statement.kind in ("for", "while"):
            loops = [*loops, (now, outside := set[Local]())]
        for local in statement.targets:
            spans.setdefault(local, _Span(now, now, statement))
        for local in (read := reads(statement)):
            spans[local].reads += 1
            spans[local].is_shortcut = spans[local].reads > 1 and "{} + {}" in templates(
                statement.value
            )
        for local in (*read, *statement.targets):
            spans[local].end = now
            for start, needed in loops:
                if spans[local].start <= start:
                    needed.add(local)
        _measure(statement.body, spans, clock, loops)
        _measure(statement.orelse, spans, clock, loops)
        if statement.kind in ("for", "while"):
            loops, clock[0] = loops[:-1], clock[0] + 1
            for local in outside:  # the next turn needs it again
                spans[local].end = clock[0]


def _tensor_counts(spans: Mapping[Local, _Span]) -> Any:
    """A function that gives how many tensors are set before a statement."""
    starts = Counter(span.start for local, span in spans.items() if _is_tensor(local))
    totals = [0]
    for now in range(max((span.end for span in spans.values()), default=0) + 2):
        totals.append(totals[-1] + starts[now])
    return totals.__getitem__


def _is_tensor(local: Local) -> bool:
    return local.value is not None and not local.value.host and local.value.dtype != "list"


def _has_own_name(local: Local) -> bool:
    is_carried = local.value is not None and local.value.kind == "Loop"
    return bool(local.hint or _label(local)) or is_carried


def _label(local: Local) -> str:
    value = local.value
    labels = value.op.attrs.get("labels") if value and value.kind == "Code" else None
    return labels[value.index] if value and labels else ""


def _describe(local: Local, source: Statement | None, member_names: Mapping[Any, str]) -> str:
    value = local.value
    if local.hint or _label(local) or value is None:
        return local.hint or _label(local)
    if value.dtype == "list":
        return "steps" if value.kind == "ListUnstack" else "items"
    if value.kind == "Loop":
        return _state_name(value)
    if value.kind == "Dim":
        x, axis = value.op.inputs[0], value.op.attrs["axis"]
        names = ("batch_size", *_AXES.get(x.rank or 0, ()))
        return names[axis] if x.kind == "Input" and 0 <= axis < len(names) else "size"
    if value.host:
        return "flag" if value.dtype == "bool" else "shape" if value.rank else "number"
    called = [x for x in members([source] if source else []) if type(x) is not Value]
    if called and len(value.op.outputs) == 1:
        name = member_names[called[-1]].rpartition(".")[2]
        if type(called[-1]) is Row or len(name) > _LONGEST_NAME:
            return "features"
        is_lookup = type(called[-1]) is Layer and "Embedding" in called[-1].constructor.template
        return "embedded" if is_lookup else name
    return value_name(value)


def _state_name(value: Value) -> str:
    if value.host:
        return "step"
    initial = value.op.inputs[value.index]
    return _label(Local(initial)) or ("done" if value.dtype == "bool" else "state")


def value_name(value: Value) -> str:
    """What the graph's author called a value, or else what it is."""
    for _ in range(_LONGEST_NAME):
        leaf = value.op.name.rpartition("/")[2]
        if not _is_untold(leaf, {*_UNTOLD, *words(value.kind)}) and value.dtype != "bool":
            return re.sub(r"_\d+$", "", identifier(leaf))
        if value.kind not in _VIEWS:
            break
        value = value.op.inputs[0]
    if value.dtype == "bool" or _is_masking(value):
        return "mask"
    if layers := value.op.attrs.get("layers"):
        scope = layers[0].scope.rpartition("/")[2]
        return "hidden" if _is_untold(scope, _UNTOLD) else identifier(scope)
    if value.kind in _BY_KIND:
        return _BY_KIND[value.kind]
    return "hidden" if value.is_float else "indices"


def _is_masking(value: Value, depth: int = 0) -> bool:
    """Whether it is made of nothing but flags, or of integers that have become floats."""
    if value.kind == "Cast":
        return not value.op.inputs[0].is_float and value.is_float
    parts = [x for x in value.op.inputs if x.is_float and x.kind not in _FILLED and not x.host]
    is_arithmetic = value.kind in (*_VIEWS, "Mul", "Sub", "StridedSlice") and depth < 4
    return is_arithmetic and bool(parts) and all(_is_masking(x, depth + 1) for x in parts)


def is_op_name(name: str) -> bool:
    """Whether it is what TensorFlow calls a node unasked."""
    return _is_untold(name, _UNTOLD)


def _is_untold(part: str, untold: Container[str]) -> bool:
    return all(word in untold or word.isdigit() for word in words(part))
