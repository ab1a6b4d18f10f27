"""Imports that take seconds."""

import gc
import importlib
import sys
import threading

_VALIDATORS = "ehrpipe.validation.gate"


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


class _StatsOnDemand:
    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module("scipy.stats"), name)


def import_validators() -> None:
    """Great Expectations imports scipy.stats, a quarter of its time, for three expectations."""
    scipy, stand_in = vars(importlib.import_module("scipy")), _StatsOnDemand()
    scipy.setdefault("stats", stand_in)
    try:
        import_quickly(_VALIDATORS)
    finally:
        if scipy.get("stats") is stand_in:
            del scipy["stats"]


def preload_validators() -> None:
    """Beside the reading, which mostly runs without Python's lock."""
    if _VALIDATORS not in sys.modules:
        threading.Thread(target=import_validators).start()
