"""Writing calls as Python. Text from a graph only ever becomes a literal."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchport_compat.errors import printable

_WIDTH, _INDENT = 100, "    "
_SHARED, _SHARED_NAME = "fc.shared_embedding_columns", "shared_embedding_collection_name"
_IMPORTS = {
    "math.": "import math\n",
    "torch.": "import torch\n",
    "torchport.": "import torchport",
    "fc.": "from torchport import feature_column as fc",
    "optim.": "from torchport import optim",
}


class Code(str):
    """Source of our own, as opposed to text from the graph."""


class Call(NamedTuple):
    function: str
    args: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()


def call(function: str, *args: Any, **options: Any) -> Call:
    """Options that are None are left out."""
    return Call(function, args, tuple((k, v) for k, v in options.items() if v is not None))


def write_module(estimator: Call, notes: Sequence[str]) -> str:
    """A module whose `make_estimator()` makes the estimator."""
    options = dict(estimator.options)
    model_dir = options["model_dir"]
    options["model_dir"] = Code("model_dir")
    options |= {name: _in_groups(options[name]) for name in options if name.endswith("_columns")}
    made = estimator._replace(options=(*options.items(), ("config", Code("config"))))
    own = " ".join(_own_source(made))
    lines = ['"""The canned estimator of a TensorFlow run, as far as its graph shows it."""', ""]
    lines += [line for prefix, line in _IMPORTS.items() if prefix in own]
    lines += ["", *(f"# TODO: {printable(note)}" for note in notes), ""]
    lines.append(f"def make_estimator(model_dir={_written(model_dir)}, config=None):")
    lines.append(f"{_INDENT}return {_written(made, 1, len('return '))}")
    return "\n".join(lines) + "\n"


def _in_groups(columns: list[Any]) -> list[Any]:
    """Columns that share a table are made by one call."""
    groups: dict[object, list[Any]] = {}
    for index, column in enumerate(columns):
        is_shared = isinstance(column, Call) and column.function == _SHARED
        groups.setdefault(dict(column.options)[_SHARED_NAME] if is_shared else index, []).append(
            column
        )
    return [
        Call(f"*{_SHARED}", ([c.args[0] for c in group], *group[0].args[1:]), group[0].options)
        if isinstance(key, str)
        else group[0]
        for key, group in groups.items()
    ]


def _own_source(value: Any) -> Iterator[str]:
    if isinstance(value, Call):
        yield value.function
        value = [*value.args, *(item for _, item in value.options)]
    if isinstance(value, Code):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _own_source(item)


def _written(value: Any, depth: int | None = None, used: int = 0) -> str:
    """On one line if it fits, or if no depth is given."""
    if isinstance(value, Code):
        return str(value)
    if isinstance(value, Call):
        opening, closing = f"{value.function}(", ")"
        items = [("", arg) for arg in value.args] + [(f"{k}=", v) for k, v in value.options]
    elif isinstance(value, list):
        opening, closing, items = "[", "]", [("", item) for item in value]
    elif isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    else:
        text = repr(value)
        return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text
    line = opening + ", ".join(label + _written(item) for label, item in items) + closing
    if depth is None or len(_INDENT) * depth + used + len(line) < _WIDTH:
        return line
    outer, inner = _INDENT * depth, _INDENT * (depth + 1)
    if all(isinstance(item, int | float) and not label for label, item in items):
        body = textwrap.fill(line[len(opening) : -1] + ",", _WIDTH - len(inner))
        return f"{opening}\n{textwrap.indent(body, inner)}\n{outer}{closing}"
    rows = (f"{inner}{label}{_written(item, depth + 1, len(label))},\n" for label, item in items)
    return f"{opening}\n{''.join(rows)}{outer}{closing}"
