"""A recipe's text as plain values that remember the line on which they are written."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import yaml

from torchport_compat.documents import Loader, parse_yaml
from torchport_compat.errors import ConfigError, suggest

_FENCE = re.compile(r"(---|\+\+\+)\s*")
_LEADING_COMMENTS = re.compile(r"(?>\s*+<!--.*?-->)++", re.DOTALL)
_MODIFIER_LINE = re.compile(r"\s*+(-\s++)?![\w.]+Modifier\b")
_STANDARD_TAG = "tag:yaml.org,2002:"
_LOOSE_ALIAS_TAG = "alias without an anchor"
_BELONG = "Modifiers belong in the front matter, between two `---` lines at the top of the file."


class Text(str):
    """A string, and the `file:line` on which it is written."""

    where = "recipe"


class Entry(dict[Any, Any]):
    """A mapping, its `!Tag` if it has one, and where it and each of its keys are written."""

    def __init__(self, where: str, tag: str | None = None) -> None:
        super().__init__()
        self.where = where
        self.tag = tag
        self.places: dict[Any, str] = {}


class Document(NamedTuple):
    """A parsed recipe. `faults` wait to be reported together with any unsupported modifiers."""

    root: Any
    faults: list[str]


class _NodeLoader(Loader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if not isinstance(event, yaml.AliasEvent) or event.anchor in self.anchors:
            return super().compose_node(parent, index)
        alias = self.get_event()  # type: ignore[no-untyped-call]
        return yaml.ScalarNode(_LOOSE_ALIAS_TAG, alias.anchor, alias.start_mark)

    def construct_document(self, node: yaml.Node) -> yaml.Node:
        return node


def parse_document(text: str, source: str, overrides: Mapping[str, object]) -> Document:
    """Parse YAML, or the front matter of Markdown, putting `overrides` in place of variables."""
    root = parse_yaml(_front_matter(text, source), source, loader=_NodeLoader)
    if root is None:
        raise ConfigError(f"{source} holds no recipe: it is empty. Add a list of `modifiers`.")
    reader = _Reader(source)
    for name, value in overrides.items():
        reader.override(root, name, value.tolist() if hasattr(value, "tolist") else value)  # NumPy
    return Document(reader.read(root), list(reader.faults))


def abridged(value: Any) -> str:
    """`value` for a message. Variables that use each other can make one of any size."""
    if isinstance(value, dict):
        return "{...}"
    if isinstance(value, list):
        items = ("..." if isinstance(item, list) else abridged(item) for item in value[:5])
        return f"[{', '.join(items)}{', ...' if len(value) > 5 else ''}]"
    if isinstance(value, int) and value.bit_length() > 256:
        return "a number that large"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _front_matter(text: str, source: str) -> str:
    """The YAML in `text`, still on its own lines."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    if comments := _LEADING_COMMENTS.match(text):
        text = "\n" * comments.group().count("\n") + text[comments.end() :]
    lines = text.split("\n")
    fences = [number for number, line in enumerate(lines) if _FENCE.fullmatch(line)]
    is_markdown = source.lower().endswith((".md", ".markdown"))
    if len(fences) < 2:
        if is_markdown:
            raise ConfigError(f"{source}:1: there is no front matter. {_BELONG}")
        return text
    first, last = fences[:2]
    has_modifiers = any("!" in line or "modifiers" in line for line in lines[first:last])
    is_example = False
    for number, line in enumerate(lines):
        is_example ^= line.lstrip().startswith(("```", "~~~"))
        is_ignored = first < number < last or (is_example and has_modifiers)
        if not is_ignored and _MODIFIER_LINE.match(line):
            place = "below" if number > last else "above"
            raise ConfigError(
                f"{source}:{number + 1}: this modifier is {place} the front matter. {_BELONG}"
            )
    return "\n" * (first + 1) + "\n".join(lines[first + 1 : last])


class _Reader:
    def __init__(self, source: str) -> None:
        self._source = source
        self._constructor = yaml.constructor.SafeConstructor()
        self.faults: dict[str, None] = {}
        self._overrides: dict[yaml.Node, object] = {}

    def override(self, root: yaml.Node, name: str, value: object) -> None:
        """Replace the variable `name`, or failing that the key `name` of every modifier."""
        scopes = [root, *(node for node in _children(root) if _is_stage(node))]
        modifiers = [
            item
            for scope in scopes
            for node in (scope, *_children(scope))
            for item in _children(node)
            if not item.tag.startswith(_STANDARD_TAG) or isinstance(node, yaml.SequenceNode)
        ]
        for holders in (scopes, modifiers):
            if [holder for holder in holders if self._replace(holder, name, value)]:
                return
        known = {str(key.value) for holder in scopes + modifiers for key, _ in _pairs(holder)}
        raise ConfigError(
            f"{self._source} has no variable {name!r} to override.{suggest(name, known)}"
        )

    def read(self, node: yaml.Node) -> Any:
        if node in self._overrides:
            return self._overrides[node]
        where = self._where(node)
        if node.tag == _LOOSE_ALIAS_TAG:
            fault = f"{where}: the alias *{node.value} has no anchor above it."
            self.faults[f"{fault} Define `{node.value}: &{node.value} ...` first."] = None
            return None
        tag = None if node.tag.startswith(_STANDARD_TAG) else node.tag.lstrip("!")
        if tag is None and node.tag not in self._constructor.yaml_constructors:
            raise ConfigError(f"{where}: the tag {node.tag!r} is not allowed. Remove it.")
        try:
            if isinstance(node, yaml.MappingNode):
                return self._read_mapping(node, Entry(where, tag))
            if tag is not None and node.value:
                raise ConfigError(f"{where}: !{tag} must be followed by indented keys and values.")
            if tag is not None:
                return Entry(where, tag)
            if isinstance(node, yaml.SequenceNode):
                return [self.read(item) for item in node.value]
            if node.tag.endswith(":str") or ":" in node.value:
                text = Text(node.value)
                text.where = where
                return text
            return self._constructor.construct_object(node)
        except ConfigError:
            raise
        except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
            raise ConfigError(f"{where}: this is not a valid YAML value. Correct it.") from error

    def _read_mapping(self, node: yaml.MappingNode, entry: Entry) -> Entry:
        self._constructor.flatten_mapping(node)
        for key_node, value_node in node.value:
            key = self.read(key_node)
            if not isinstance(key, str | int | float):
                raise ConfigError(f"{self._where(key_node)}: a key must be a name. Correct it.")
            entry[key] = self.read(value_node)
            entry.places[key] = self._where(key_node)
        return entry

    def _replace(self, holder: yaml.Node, name: str, value: object) -> bool:
        for index, (key, node) in enumerate(_pairs(holder)):
            if key.value == name:
                # An anchor's aliases follow it, but an alias leaves its anchor alone.
                if node.start_mark.index < key.start_mark.index:
                    node = yaml.ScalarNode(key.tag, "", key.start_mark)
                    holder.value[index] = (key, node)
                self._overrides[node] = value
                return True
        return False

    def _where(self, node: yaml.Node) -> str:
        return f"{self._source}:{node.start_mark.line + 1}"


def _pairs(node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
    return node.value if isinstance(node, yaml.MappingNode) else []


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return [value for _, value in _pairs(node)]


def _is_stage(node: yaml.Node) -> bool:
    return any("modifiers" in key.value for key, _ in _pairs(node))
