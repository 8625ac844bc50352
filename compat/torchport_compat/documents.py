"""YAML, JSON and TOML documents, read safely and within bounds."""

import json
import re
import tomllib
from collections import Counter
from typing import Any

import yaml

from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath, read_text
from torchport_compat.paths import as_path

MAX_DEPTH = 50
MAX_NODES = 500_000  # counted with aliases expanded

_MERGE_TAG = "tag:yaml.org,2002:merge"
_OCTAL = re.compile(r"[-+]?0[0_]*[1-7][\d_]+")  # 007 is 7 in either base


class Loader(yaml.SafeLoader):
    """A safe loader that bounds nesting and aliases, refuses repeated keys and reads `1e-3`."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._nodes = 0
        self._expanded_sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark  # type: ignore[no-untyped-call]
        is_alias = self.check_event(yaml.AliasEvent)
        before = self._nodes
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _problem(f"nesting is over the limit of {MAX_DEPTH} levels", mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._nodes += 1
            self._expanded_sizes[id(node)] = self._nodes - before
            _refuse_repeated_keys(node)
            _keep_to_base_ten(node)
        elif id(node) in self._expanded_sizes:
            self._nodes += self._expanded_sizes[id(node)]
        else:
            raise _problem("an alias refers to the value that contains it", mark)
        if self._nodes > MAX_NODES:
            raise _problem(f"the document expands past the limit of {MAX_NODES:,} values", mark)
        return node


# YAML 1.1 wants both a dot and a signed exponent, and would read `1e-3` as text.
Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def parse_yaml(text: str, source: object, *, loader: type[Loader] = Loader) -> Any:
    """Parse one YAML document. An error names `source` and the line."""
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{source}:{mark.line + 1}" if mark else source
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise ConfigError(f"{where}: {problem}. Correct the YAML there.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{source} is not valid YAML: {error}") from error


def read_settings(path: StrPath) -> dict[str, Any]:
    """Read a mapping from a `.toml` or `.json` file, or from YAML under any other suffix."""
    text = read_text(path)
    suffix = as_path(path).suffix.lower()
    if suffix in (".toml", ".json"):
        try:
            settings = (
                tomllib.loads(text)
                if suffix == ".toml"
                else json.loads(text, object_pairs_hook=_without_repeats)
            )
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid {suffix[1:].upper()}: {error}") from error
    else:
        settings = parse_yaml(text, path)
    if settings is None:
        return {}
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold keys and values, not a {type(settings).__name__}.")
    return settings


def _refuse_repeated_keys(node: yaml.Node | None) -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE_TAG:
            if key.value in seen:
                raise _problem(f"the key {key.value!r} is given twice", key.start_mark)
            seen.add(key.value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


def _keep_to_base_ten(node: yaml.Node | None) -> None:
    """YAML 1.1 reads `2:4` as 124 and `010` as 8. Version 1.2 reads text, and 10."""
    if not (isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float"))):
        return
    if ":" in node.value:
        node.tag = "tag:yaml.org,2002:str"
    elif _OCTAL.fullmatch(node.value):
        remedy = "Drop the zero, or put it in quotes if it is text"
        raise _problem(f"{node.value} would be read in base 8. {remedy}", node.start_mark)


def _problem(message: str, mark: yaml.Mark) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)
