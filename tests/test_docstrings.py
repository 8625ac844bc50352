"""Public names have complete docstrings, and the examples in docstrings print what they show."""

import doctest
import inspect
import re
from enum import Enum
from importlib import import_module
from pathlib import Path

import pytest
import torch

import torchport

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): (
        file.read_text(encoding="utf-8")
    )
    for package in (ROOT / "torchport", ROOT / "compat/torchport_compat")
    for file in sorted(package.rglob("*.py"))
}
MODULES = [name for name, source in SOURCES.items() if ">>> " in source]
# Stages of the translator and the exporter. Their `__all__` serves the next stage, not users.
STAGES = ("torchport.translation.", "torchport.export.", "torchport_compat.graph.")
PUBLIC = [n for n, source in SOURCES.items() if "__all__ =" in source and not n.startswith(STAGES)]
PUBLIC += ["torchport.metrics.losses"]  # all of its own names are public
# An example may use these without importing them, beside its own module's names.
IMPLIED = {"nn": torch.nn, "torch": torch, "torchport": torchport}


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    module = import_module(name)
    docstrings = doctest.DocTestFinder().find(module, globs=IMPLIED | vars(module))
    examples = [each for each in docstrings if each.examples]
    assert examples
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for example in examples:
        (tmp_path / example.name).mkdir()
        monkeypatch.chdir(tmp_path / example.name)
        runner.run(example, out=report.append)
    assert not runner.failures, "".join(report)


def described(value):
    """The names under Args and Attributes, also where "the arguments of `Other`" refers to more."""
    text = inspect.cleandoc(value.__doc__ or "")
    sections = re.findall(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", text, re.MULTILINE)
    labels = re.findall(r"^    (\S[^:\n]*):", "\n".join(sections), re.MULTILINE)
    names = set(re.findall(r"\w+", " ".join(labels)))
    for other in re.findall(r"arguments\s+of\s+`(\w+)`", text):
        package = import_module(".".join(value.__module__.split(".")[:2]))
        names |= described(getattr(package, other))
    return names


def lacking(value):
    text = value.__doc__ or ""
    if not text:
        return ["a docstring"]
    if inspect.isclass(value) and issubclass(value, BaseException | Enum):
        return []  # nobody calls these
    lacks = [] if ">>> " in text else ["an example"]
    if inspect.isclass(value) and issubclass(value, dict):
        return lacks  # which has no signature
    signature = inspect.signature(value)
    if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
        lacks += [] if re.search("Returns:|Yields:", text) else ["a result"]
    forwarded = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    parameters = [name for name, p in signature.parameters.items() if p.kind not in forwarded]
    known = described(value)
    return lacks + [name for name in parameters if name not in known and name[0] != "_"]


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_have_arguments_a_result_and_an_example(name):
    package, faults = import_module(name), {}
    own = [n for n, value in vars(package).items() if getattr(value, "__module__", None) == name]
    for member in getattr(package, "__all__", [n for n in own if not n.startswith("_")]):
        value = getattr(package, member)
        if inspect.isclass(value) or inspect.isfunction(value):
            faults[member] = lacking(value)
    faults = {member: lacks for member, lacks in faults.items() if lacks}
    assert not faults, faults


def test_a_bare_docstring_is_found_lacking():
    def scale(x, factor) -> float:
        """Multiply.

        Args:
            x: A number, which factor: multiplies.
        """

    assert lacking(scale) == ["an example", "a result", "factor"]
