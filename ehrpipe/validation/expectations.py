"""Runs Great Expectations so that no cell value reaches its results. Importing this is slow."""

import json
import logging
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import great_expectations as gx
import pandas as pd
from great_expectations.execution_engine import pandas_execution_engine
from great_expectations.expectations import Expectation

Result = dict[str, Any]

_COUNTS = ("element_count", "unexpected_count", "unexpected_percent", "missing_count")
ONE_AT_A_TIME = threading.Lock()  # a context holds one active batch


@cache
def _batch_definition() -> Any:
    logger = logging.getLogger("great_expectations")
    logger.propagate = False  # its tracebacks quote cells
    logger.addHandler(logging.NullHandler())
    # Or it hashes each frame twice, at more cost than the checks, for a fingerprint that we drop.
    pandas_execution_engine.HASH_THRESHOLD = 0
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}  # type: ignore[assignment]
    asset = context.data_sources.add_pandas("ehrpipe").add_dataframe_asset("rows")
    return asset.add_batch_definition_whole_dataframe("all")


def run_suite(
    name: str, expectations: Sequence[Expectation], frame: pd.DataFrame, *, name_rows: bool = False
) -> Result:
    """The suite's result in GX's own form, in the order given, less values, times and IDs.

    `name_rows` lists the index of failing rows, for frames that hold no patient data.
    """
    detail = {"result_format": "BASIC", "partial_unexpected_count": 0}
    for position, expectation in enumerate(expectations):
        expectation.meta = {"position": position}
    with ONE_AT_A_TIME:
        batch = _batch_definition().get_batch(batch_parameters={"dataframe": frame})
        suite = gx.ExpectationSuite(name, expectations=list(expectations))
        found = batch.validate(suite, result_format="COMPLETE" if name_rows else detail)
    result: Result = found.to_json_dict()
    result["results"].sort(key=lambda one: one["expectation_config"]["meta"]["position"])
    keep = (*_COUNTS, "unexpected_index_list") if name_rows else _COUNTS
    for one in result["results"]:
        info = one["exception_info"] or {}
        one["exception_info"] = {
            "raised_exception": bool(info.get("raised_exception", info)),
            "exception_traceback": None,
            "exception_message": None,
        }
        one["result"] = {key: one["result"][key] for key in keep if key in one["result"]}
        one["expectation_config"].pop("id", None)
    result["meta"] = {"great_expectations_version": gx.__version__}
    return result


def save_result(result: Result, folder: Path) -> None:
    (folder / "gx").mkdir(exist_ok=True)
    path = folder / "gx" / f"{result['suite_name']}.json"
    path.write_text(json.dumps(result, indent=1), encoding="utf-8")


def merged(results: Sequence[Result]) -> Result:
    """One suite's results on several partitions, as its result on all their rows."""
    whole: Result = json.loads(json.dumps(results[0]))
    for position, one in enumerate(whole["results"]):
        parts = [result["results"][position] for result in results]
        one["success"] = all(part["success"] for part in parts)
        counts = {
            key: sum(part["result"].get(key) or 0 for part in parts)
            for key in ("element_count", "unexpected_count", "missing_count")
        }
        percent = 100 * counts["unexpected_count"] / max(counts["element_count"], 1)
        one["result"] = counts | {"unexpected_percent": percent}
    passed, total = sum(one["success"] for one in whole["results"]), len(whole["results"])
    whole["success"] = passed == total
    whole["statistics"] = {
        "evaluated_expectations": total,
        "successful_expectations": passed,
        "unsuccessful_expectations": total - passed,
        "success_percent": 100 * passed / total,
    }
    return whole
