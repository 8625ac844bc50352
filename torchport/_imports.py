"""Importing torch and Lightning without the garbage collector's help."""

import gc
import sys
from importlib import import_module
from types import ModuleType


def import_heavy(name: str) -> ModuleType:
    """Import a module. Collecting meanwhile would take a sixth of the time, and find nothing."""
    if name in sys.modules or not gc.isenabled():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        if not gc.get_freeze_count():
            # This makes the new objects old, without two passes over them on their way there.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
