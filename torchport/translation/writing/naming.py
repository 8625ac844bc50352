"""The names of a function's locals. What is handed from line to line is `x`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torchport.translation.code import leaves, names, templates
from torchport.translation.identifiers import Namespace, identifier, words
from torchport.translation.ir import Value
from torchport.translation.writing.statements import (
    Function,
    Local,
    Member,
    Statement,
    reads,
    walk,
)

_PASSING_NAMES = ("x", "y", "z")
_COUNTER_NAMES = ("t", "i", "j", "k")
# What TensorFlow calls nodes and scopes unasked.
_UNTOLD = frozenset(
    """add assign batchnorm bias cast concat cond exit expand dims fused gather identity mat merge
    mul v2 v3 pack reshape sub strided slice tensor tensordot
    transpose truediv div real while""".split()  # noqa: SIM905
)
_BY_KIND = {
    "ListNew": "items",
    "ListUnstack": "steps",
    "Loop": "state",
    "Mean": "mean",
    "Softmax": "probabilities",
    "ConcatV2": "joined",
    "Fill": "initial",
    "Split": "part",
}


@dataclass
class _Span:
    """From the statement that first sets a local to the last that needs it."""

    start: int
    end: int
    source: Statement | None = None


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
    variants: dict[str, list[str]] = defaultdict(list)
    tensors_before = _tensor_counts(spans)
    for local, span in spans.items():
        if local in given:
            continue
        if span.end == span.start and span.source and len(span.source.targets) != 1:
            given[local] = "_"
            continue
        wanted = _describe(local, span.source, member_names)
        is_passed_on = tensors_before(span.end) - tensors_before(span.start + 1) <= 1
        options = variants[wanted][-3:]
        if span.source and span.source.kind == "for":
            options = [*_COUNTER_NAMES]
        elif _is_tensor(local) and not _has_own_name(local, span) and is_passed_on:
            options = [*_PASSING_NAMES, *options]
        name = next((n for n in options if busy_until.get(n, span.start + 1) <= span.start), None)
        if name is None:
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
        for local in (*reads(statement), *statement.targets):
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


def _has_own_name(local: Local, span: _Span) -> bool:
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
    if value.kind == "Loop" and (value.dtype == "list" or value.host):
        return "step" if value.host else "items"
    if value.kind == "Dim":
        return "batch_size" if value.op.attrs["axis"] == 0 else "size"
    if value.host:
        return "flag" if value.dtype == "bool" else "shape" if value.rank else "number"
    if value.dtype == "list" or value.kind == "Loop":
        return _BY_KIND.get(value.kind, "items")
    called = (leaf.target for leaf in leaves(source and source.value) if type(leaf) is Member)
    layer = next((target for target in called if type(target) is not Value), None)
    if layer is not None and len(value.op.outputs) == 1:
        return member_names[layer].rpartition(".")[2]
    return value_name(value)


def value_name(value: Value) -> str:
    """What the graph's author called a value, or else what it is."""
    *scopes, leaf = value.op.name.split("/")
    own = {*_UNTOLD, *words(value.kind)}
    if not _is_untold(leaf, own):
        return identifier(leaf)
    if value.kind in _BY_KIND:
        return _BY_KIND[value.kind]
    told = next((scope for scope in reversed(scopes) if not _is_untold(scope, own)), None)
    return identifier(told) if told else "hidden"


def _is_untold(part: str, untold: set[str]) -> bool:
    return all(word in untold or re.fullmatch(r"\d+", word) for word in words(part))
