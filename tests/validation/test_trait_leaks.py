from types import SimpleNamespace

import numpy as np
import polars as pl

from ehrpipe.tables.fit_vocabulary import tally
from ehrpipe.validation.checks import Measure
from ehrpipe.validation.leaks import TRAIT_KEY, leaking_traits, trait_levels, trait_usage


def test_a_trait_leaks_by_its_presence_or_by_its_value():
    random, died = np.random.default_rng(0), np.arange(200) % 4 == 0
    nothing, everyone = np.full(200, np.nan), np.ones(200, bool)
    traits = {  # who has it, and its value
        "SMOKER": (random.random(200) < 0.3, nothing),
        "AUTOPSY": (died, nothing),
        "HEIGHT": (everyone, random.normal(size=200) + 0.5 * died),
        "DAYS_FOLLOWED": (everyone, random.normal(size=200) - 3.0 * died),
    }
    has, values = (np.column_stack(part) for part in zip(*traits.values(), strict=True))
    shard = SimpleNamespace(
        sex=np.zeros(200),
        trait_offsets=np.append(0, has.sum(axis=1).cumsum()),
        trait_codes=has.nonzero()[1],
        trait_values=values[has],
    )
    labels = pl.DataFrame({"subject_index": np.arange(200, dtype=np.int32), "event": died * 1})
    labels = labels.with_columns(subject_id="subject_index", duration_days=30.0, is_case=died)
    halves = [trait_usage(trait_levels(shard), half, [30]) for half in (labels[:100], labels[100:])]
    usage = tally(halves, *TRAIT_KEY)
    found = leaking_traits(usage, [labels], list(traits))
    assert found == Measure("telling_trait", 2, 4, "AUTOPSY, DAYS_FOLLOWED")
    assert leaking_traits(usage, [labels[:20]], list(traits)).total == 0
