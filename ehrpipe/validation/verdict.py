"""Great Expectations holds each measured share against its thresholds."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ehrpipe.config.settings import ValidationSettings
from ehrpipe.schemas import suites
from ehrpipe.schemas.checkpoints import run_checkpoint
from ehrpipe.validation.checks import Check, Measure, as_check, limits
from ehrpipe.validation.gx_results import save_result


def apply_thresholds(
    measures: Sequence[Measure], settings: ValidationSettings, folder: Path
) -> list[Check]:
    shares = pd.DataFrame(
        [(m.failed / max(m.total, 1), *limits(m, settings)) for m in measures],
        columns=["share", "warn_above", "fail_above"],
        index=[measure.name for measure in measures],
    )
    result = run_checkpoint(suites.delivery(), shares, patient_data=False)
    save_result(result, folder)
    warned, failed = (set(one["result"]["unexpected_index_list"]) for one in result["results"])
    return [
        as_check(m, "fail" if m.name in failed else "warn" if m.name in warned else "pass")
        | dict(zip(("warn_above", "fail_above"), limits(m, settings), strict=True))
        for m in measures
    ]
