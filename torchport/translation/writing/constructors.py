"""The calls that make members, taken apart so that what differs among blocks can be an argument."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.identifiers import Namespace, words
from torchport.translation.ir import Value
from torchport.translation.layers import Layer
from torchport.translation.lowering.operands import torch_dtype
from torchport.translation.writing.source import name

_POSITIONAL = {
    r"nn\.Conv": ("in_channels", "out_channels", "kernel_size"),
    r"nn\.Dense": ("in_features", "out_features"),
    r"nn\.\w+Cell": ("input_size", "units"),
    r"torch\.nn\.ZeroPad": ("padding",),
    r"nn\.\w+Pool": ("pool_size",),
    r"nn\.BatchNorm[23]d|torch\.nn\.PReLU": ("in_channels",),
    r"torch\.nn\.GroupNorm": ("groups", "channels"),
    r"torch\.nn\.Embedding": ("vocabulary_size", "features"),
    r"(torch\.)?nn\.\w+Norm": ("features",),
    r"torch\.nn\.Dropout": ("rate",),
}
# The keywords that a lift leaves out where they have these values.
_DEFAULTS: dict[str, dict[str, Any]] = {
    r"nn\.Conv\d": {"stride": 1, "padding": "valid", "dilation": 1, "groups": 1},
    r"nn\.ConvTranspose": {"stride": 1, "dilation": 1},
    r"nn\.BatchNorm": {"momentum": 0.99, "epsilon": 1e-3},
}
_KINDS = {
    "transpose": "deconv",
    "conv": "conv",
    "norm": "norm",
    "pool": "pool",
    "pad": "pad",
    "cell": "cell",
}
_SIZE = re.compile(r"(channels|features|units|groups|input_size|^size)\d*$")


@dataclass(frozen=True)
class Call:
    """A call of a class, with a label for each argument. An argument may be another call."""

    function: str
    positional: Mapping[str, Any]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.positional, **self.keywords}

    def code(self) -> Code:
        """The expression, without the keywords that have their defaults."""

        def written(item: Any) -> Any:
            return item.code() if isinstance(item, Call) else item

        keywords = {
            key: written(item)
            for key, item in self.keywords.items()
            if key not in self.defaults or self.defaults[key] != item
        }
        return call(self.function, *map(written, self.positional.values()), **keywords)


@dataclass(frozen=True)
class Parameter:
    """An argument of a block's constructor, with its value in each instance."""

    name: str
    values: tuple[Any, ...]
    is_positional: bool
    default: Any = None

    def annotation(self) -> Code:
        kinds = dict.fromkeys(map(_type_name, (*self.values, self.default or self.values[0])))
        return code(" | ".join(sorted(kinds)))


def constructor(member: Layer | Value) -> Call:
    """What makes a layer, or the tensor of a variable."""
    if isinstance(member, Layer):
        return _parsed(member.constructor)  # type: ignore[no-any-return]
    options = {} if member.dtype == "float32" else {"dtype": torch_dtype(member.dtype)}
    return _parsed(call("torch.zeros", *(member.shape or [()]), **options))  # type: ignore[no-any-return]


def kind_of(member: Layer | Value) -> str:
    """One word for what a member is, such as "conv" or "norm"."""
    if isinstance(member, Value):
        return "weight"
    title = member.constructor.template.partition("(")[0].rpartition(".")[2].lower()
    kinds = (kind for part, kind in _KINDS.items() if part in title)
    return next(kinds, title or "layer")


def structure(item: Any) -> Any:
    """What must be equal in two calls for one class to make both."""
    if not isinstance(item, Call):
        return None if _is_number(item) else repr(item)
    fixed = {k: structure(x) for k, x in item.arguments.items() if k not in item.defaults}
    return item.function, *fixed.items()


def parametrize(
    rows: Sequence[Sequence[Call]], names: Sequence[str]
) -> tuple[list[Parameter], list[Call]]:
    """A block's parameters, and the calls that make its members from them.

    Args:
        rows: For each instance, the call that makes each member.
        names: The members' names.
    """
    members = [_aligned(calls) for calls in zip(*rows, strict=True)]
    columns = [
        (member, owner, label, values)
        for member, calls in zip(names, members, strict=True)
        for owner, label, values in _columns(calls)
    ]
    last_output = next((v for _, _, k, v in reversed(columns) if k.startswith("out_")), None)
    inner_outputs = {v for _, _, k, v in columns if k.startswith("out_") and len(set(v)) > 1}
    has_outputs = bool(inner_outputs - {columns[0][3]}) if columns else False
    inner_outputs -= {last_output}
    namespace, parameters = Namespace(), dict[Any, Parameter]()
    for member, owner, label, values in columns:
        if len(set(values)) == 1 or _key(label, values) in parameters:
            continue
        is_inner = label.startswith("out_") and values != last_output
        place = "hidden" if is_inner and len(inner_outputs) == 1 else member
        is_taken = is_inner or label in namespace
        wanted = f"{place}_{label.removeprefix('out_').removeprefix('in_')}" if is_taken else label
        wanted = wanted if has_outputs else wanted.removeprefix("in_")
        parameters[_key(label, values)] = Parameter(
            namespace.take(wanted), values, label in owner.positional, owner.defaults.get(label)
        )

    def filled(calls: Sequence[Call]) -> Call:
        def argument(label: str) -> Any:
            values = tuple(_hashable(x.arguments[label]) for x in calls)
            if isinstance(values[0], Call):
                return filled(values)
            is_varied = _may_vary(calls[0], label) and len(set(values)) > 1
            if is_varied:
                return name(parameters[_key(label, values)].name)
            return calls[0].arguments[label]

        first = calls[0]
        positional, keywords = (
            {k: argument(k) for k in x} for x in (first.positional, first.keywords)
        )
        return replace(first, positional=positional, keywords=keywords)

    ordered = sorted(
        parameters.values(), key=lambda p: (not p.is_positional, p.default is not None)
    )
    return ordered, [filled(calls) for calls in members]


def block_call(title: str, parameters: Sequence[Parameter], instance: int) -> Call:
    """What makes one instance of a block."""
    return Call(
        title,
        {p.name: p.values[instance] for p in parameters if p.is_positional},
        {p.name: p.values[instance] for p in parameters if not p.is_positional},
        {p.name: p.default for p in parameters if p.default is not None},
    )


def _parsed(item: Any) -> Any:
    if type(item) is not Code or (parts := _parts(item.template)) is None:
        return item
    function, labels, count, defaults = parts
    arguments = list(zip(labels, map(_parsed, item.args), strict=True))
    return Call(function, dict(arguments[:count]), defaults | dict(arguments[count:]), defaults)


@cache
def _parts(template: str) -> tuple[str, list[str], int, dict[str, Any]] | None:
    """A call's function, its arguments' labels, how many are positional, and its defaults."""
    if not (found := re.fullmatch(r"([\w.]+)\(((?:(?:\w+=)?\{\}(?:, )?)*)\)", template)):
        return None
    function, keywords = found[1], re.findall(r"(?:(\w+)=)?\{\}", found[2])
    count = keywords.count("")
    known = next((v for key, v in _POSITIONAL.items() if re.match(key, function)), ())
    labels = [*known, *(f"size{n + 1}" for n in range(count))][:count] + keywords[count:]
    defaults = next((v for key, v in _DEFAULTS.items() if re.match(key, function)), {})
    return function, labels, count, defaults


def _aligned(calls: Sequence[Call]) -> Sequence[Call]:
    """A window of one pixel needs no padding, so it can take that of the wider ones."""
    pointwise = [(x.positional.get("kernel_size"), x.keywords.get("padding")) for x in calls]
    others = {padding for size, padding in pointwise if (size, padding) != (1, "valid")}
    if others != {"same"} or not calls[0].function.startswith("nn.Conv"):
        return calls
    return [replace(x, keywords={**x.keywords, "padding": "same"}) for x in calls]


def _columns(calls: Sequence[Call]) -> Iterator[tuple[Call, str, tuple[Any, ...]]]:
    """Each argument that may differ, with its value in each call."""
    for label, first in calls[0].arguments.items():
        values = tuple(_hashable(x.arguments[label]) for x in calls)
        if isinstance(first, Call):
            yield from _columns(values)
        elif _may_vary(calls[0], label):
            yield calls[0], label, values


def _may_vary(made: Call, label: str) -> bool:
    return label in made.defaults or _is_number(made.arguments[label]) or "." not in made.function


def _key(label: str, values: tuple[Any, ...]) -> Any:
    """Equal sizes are one parameter. A stride that happens to equal a size is another."""
    return "size" if _SIZE.search(label) else words(label)[-1], values


def _hashable(item: Any) -> Any:
    return tuple(item) if type(item) is list else item


def _is_number(item: Any) -> bool:
    parts = item if type(item) in (tuple, list) else [item]
    return all(type(part) in (int, float) for part in parts)


def _type_name(item: Any) -> str:
    return "tuple[int, ...]" if type(item) is tuple else type(item).__name__
