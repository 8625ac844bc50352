"""Rules about where code lives that import-linter cannot state."""

import ast
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]

INTERNALS = (
    "compat/torchport_compat/torch_utils/torch_internals.py",
    "torchport/metrics/torchmetrics_internals.py",
    "torchport/migrate/record_outputs.py",
    "torchport/runtime/lightning_internals.py",
    "torchport/runtime/xla/",
)
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields", "_make", "_field_defaults"}
# Private in name only: torch and Python document these.
DOCUMENTED = {"_exit", "_apply", "_load_from_state_dict", "_save_to_state_dict"}


def nodes_in(*folders):
    for folder in folders:
        for file in sorted((ROOT / folder).rglob("*.py")):
            for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                yield file.relative_to(ROOT).as_posix(), node


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_name(node):
    """The private name that this node gives to something of ours, if any."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(getattr(node, "ctx", None), ast.Store):
        is_own = isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls")
        return node.attr if is_own else getattr(node, "id", None)
    return None


def used_names(node):
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.Import):
        return [part for alias in node.names for part in alias.name.split(".")]
    if isinstance(node, ast.ImportFrom) and not node.module.startswith("torchport"):
        return [*node.module.split("."), *(alias.name for alias in node.names)]
    return []


def is_from_a_library(node, imported):
    """Whether this is an import, or an attribute of something that a library gave its name."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Import | ast.ImportFrom) or getattr(node, "id", None) in imported


def test_other_libraries_private_names_are_used_in_one_place_each():
    source = [each for each in nodes_in("torchport", "compat") if not each[0].startswith(INTERNALS)]
    ours = {defined_name(node) for _, node in source}
    libraries = {
        alias.asname or alias.name.partition(".")[0]
        for _, node in source
        if isinstance(node, ast.Import | ast.ImportFrom) and "torchport" not in ast.unparse(node)
        for alias in node.names
    }
    assert not [
        f"{file}:{node.lineno} {name}"
        for file, node in source
        for name in used_names(node)
        if is_private(name)
        and name not in NAMED_TUPLE_METHODS | DOCUMENTED
        and not name.startswith("_foreach_")
        and (name not in ours or is_from_a_library(node, libraries))
    ]


def test_no_test_imports_another():
    assert not [
        f"{file}:{node.lineno}"
        for file, node in nodes_in("tests")
        if isinstance(node, ast.Import | ast.ImportFrom)
        and re.search(r"\btest_", ast.unparse(node))
    ]


def test_the_manual_shows_the_layers_that_the_linter_holds():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    held = [set(layer.replace("torchport.", "").split(" | ")) for layer in layers]
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (`.*?) \|", page.partition("## Shared helpers")[0], re.MULTILINE)
    assert [set(re.findall(r"`(?:torchport\.)?(\w+)`", cell)) for cell in cells] == held

    parts = {path.stem for path in (ROOT / "torchport").glob("[a-z]*") if path.suffix != ".typed"}
    assert parts <= set().union(*held)
