"""The examples in docstrings run, and print what they show."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest
import torch

import torchport

ROOT = Path(__file__).parents[1]
MODULES = [
    ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
    for package in (ROOT / "torchport", ROOT / "compat/torchport_compat")
    for file in sorted(package.rglob("*.py"))
    if ">>> " in file.read_text(encoding="utf-8")
]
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
