"""Imports that take seconds."""

import gc
import importlib
import sys
import threading

VALIDATORS = "ehrpipe.validation.gate"


def import_quickly(name: str) -> None:
    """Such an import makes a million objects that all live on: collecting among them is waste."""
    if name in sys.modules:
        importlib.import_module(name)  # waits, if another thread is still at it
        return
    collecting, interval = gc.isenabled(), sys.getswitchinterval()
    gc.disable()
    # Each call that a reading thread makes into Polars would else wait 5 ms for Python's lock.
    sys.setswitchinterval(min(interval, 1e-4))
    try:
        importlib.import_module(name)
    finally:
        sys.setswitchinterval(interval)
        gc.freeze()
        if collecting:
            gc.enable()


def preload_validators() -> None:
    """Beside the reading, which mostly runs without Python's lock."""
    if VALIDATORS not in sys.modules:
        threading.Thread(target=import_quickly, args=[VALIDATORS]).start()
