"""Holds frames against their Pandera models in schemas/frames.py.

Pandera is imported late, since that takes most of a second and a cached run needs none of it.
"""

from collections.abc import Mapping

import polars as pl

from ehrpipe.errors import EhrpipeError
from ehrpipe.validation.checks import Measure


def _violations(name: str, frame: pl.DataFrame) -> str:
    from ehrpipe.schemas.frames import MODELS, violations

    if name not in MODELS:
        return "schemas/frames.py has no model of it"
    return ", ".join(violations(MODELS[name], frame))


def check_contracts(frames: Mapping[str, pl.DataFrame]) -> list[Measure]:
    """For the frames of a partition, which the gate reports on."""
    broken = {name: _violations(name, frame) for name, frame in frames.items()}
    return [
        Measure(f"contract:{name}", int(bool(why)), int(bool(why or len(frames[name]))), why)
        for name, why in broken.items()
    ]


def validated(name: str, frame: pl.DataFrame) -> pl.DataFrame:
    """For a frame that never passes the gate. If it is broken, the stage stops."""
    if why := _violations(name, frame):
        raise EhrpipeError(
            f'The frame "{name}" breaks its contract: {why}. This is a fault in ehrpipe and not '
            "in the data. Please report it."
        )
    return frame
