"""Importing the parts that need torch and Tianshou, without the garbage collector's cost."""

import gc
import importlib
import sys
from types import ModuleType


def import_part(name: str, *, own_process: bool = False) -> ModuleType:
    """Those imports make half a million objects and little garbage, and looking through them takes over a second.

    They go straight to the oldest generation. In a process of our own they stay frozen, so that its exit skips them.
    """
    name = f"tianshou_ext.{name}"
    if name in sys.modules or not gc.isenabled() or gc.get_freeze_count():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        if not own_process:
            gc.unfreeze()
        gc.enable()
