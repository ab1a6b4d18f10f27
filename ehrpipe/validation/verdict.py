"""Great Expectations holds each measured share against its thresholds."""

from collections.abc import Sequence
from pathlib import Path

from ehrpipe.config.settings import ValidationSettings
from ehrpipe.validation import gx_host
from ehrpipe.validation.checks import Check, Measure, as_check, limits
from ehrpipe.validation.gx_results import Result, save_result


def _run_on_shares(shares: Sequence[tuple[float, ...]], names: Sequence[str]) -> Result:
    import pandas as pd

    from ehrpipe.schemas import suites
    from ehrpipe.schemas.checkpoints import run_checkpoint

    rows = pd.DataFrame(shares, columns=["share", "warn_above", "fail_above"], index=names)
    return run_checkpoint(suites.delivery(), rows, patient_data=False)


def apply_thresholds(
    measures: Sequence[Measure], settings: ValidationSettings, folder: Path
) -> list[Check]:
    shares = [(m.failed / max(m.total, 1), *limits(m, settings)) for m in measures]
    result = gx_host.call(_run_on_shares, shares, [measure.name for measure in measures])
    save_result(result, folder)
    warned, failed = (set(one["result"]["unexpected_index_list"]) for one in result["results"])
    return [
        as_check(m, "fail" if m.name in failed else "warn" if m.name in warned else "pass")
        | dict(zip(("warn_above", "fail_above"), limits(m, settings), strict=True))
        for m in measures
    ]
