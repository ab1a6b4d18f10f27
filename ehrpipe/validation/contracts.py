"""Holds frames against their Pandera models in schemas/frames.py.

Pandera is imported late, since that takes most of a second and a cached run needs none of it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.errors import EhrpipeError
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.validation.checks import Measure


def _violations(name: str, frame: pl.DataFrame) -> str:
    from ehrpipe.schemas.frames import MODELS
    from ehrpipe.schemas.violations import violations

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


def shard_frames(shard: Shard, vocabulary: Vocabulary) -> dict[str, pl.DataFrame]:
    """The arrays that no token row shows, for their models. An unknown ID gets no name."""

    def named(ids: NDArray[Any], names: tuple[str, ...]) -> pl.Series:
        by_id = pl.Series([*names, None], dtype=pl.Enum(names))
        return by_id.gather(np.where((ids >= 0) & (ids < len(names)), ids, len(names)))

    def numbers(array: NDArray[Any]) -> pl.Series:
        return pl.Series(np.ascontiguousarray(array), nan_to_null=True)

    visits = {
        "gap_days": numbers(shard.gap_days),
        "stay_days": numbers(shard.stay_days),
        "kind": named(shard.visit_kinds, vocabulary.visit_kinds),
    }
    traits = {
        "trait": named(shard.trait_codes, vocabulary.traits),
        "value": numbers(shard.trait_values),
    }
    return {"shard_visits": pl.DataFrame(visits), "shard_traits": pl.DataFrame(traits)}
