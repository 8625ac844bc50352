"""Lazy imports leave the garbage collector as they found it."""

import gc
import sys

import pytest

from torchport._imports import import_heavy


def test_the_collector_is_paused_only_during_the_import(tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("import gc\nwas_enabled = gc.isenabled()\n")
    monkeypatch.syspath_prepend(tmp_path)
    frozen = gc.get_freeze_count()
    assert not import_heavy("heavy").was_enabled
    del sys.modules["heavy"]
    assert gc.isenabled()
    assert bool(gc.get_freeze_count()) == bool(frozen)


def test_a_failed_import_turns_the_collector_back_on():
    with pytest.raises(ModuleNotFoundError):
        import_heavy("torchport.absent")
    assert gc.isenabled()
