"""Runs a suite through a Great Expectations Checkpoint, and strips the result of cell values."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import great_expectations as gx
import pandas as pd
from ehrpipe.schemas.suites import Suite
from great_expectations.data_context import AbstractDataContext
from great_expectations.data_context.data_context.context_factory import project_manager
from great_expectations.datasource.fluent import PandasDatasource
from great_expectations.exceptions import DataContextRequiredError
from great_expectations.execution_engine import pandas_execution_engine

# A suite's validation result as JSON, in Great Expectations' own form.
Result = dict[str, Any]

_ALL_ROWS = "all rows"
_COUNTS = ("element_count", "unexpected_count", "unexpected_percent", "missing_count")
_WITHOUT_CELLS = {"result_format": "BASIC", "partial_unexpected_count": 0}
_ONE_AT_A_TIME = threading.Lock()  # the active context is global to the process


@contextmanager
def private_context() -> Iterator[AbstractDataContext]:
    """A context in memory. A program that uses Great Expectations itself gets its own back."""
    logger, silence = logging.getLogger("great_expectations"), logging.NullHandler()
    with _ONE_AT_A_TIME:
        try:
            theirs = project_manager.get_current_project()
        except DataContextRequiredError:
            theirs = None
        before = logger.propagate, pandas_execution_engine.HASH_THRESHOLD
        # Its tracebacks quote cells. And it would hash each frame twice, at more cost than the
        # checks, for a fingerprint that we drop.
        logger.propagate, pandas_execution_engine.HASH_THRESHOLD = False, 0
        logger.addHandler(silence)
        try:
            context = gx.get_context(mode="ephemeral")
            context.variables.progress_bars = {"globally": False}  # type: ignore[assignment]
            yield context
        finally:
            project_manager.set_project(theirs)
            logger.removeHandler(silence)
            logger.propagate, pandas_execution_engine.HASH_THRESHOLD = before


def run_checkpoint(suite: Suite, rows: pd.DataFrame, *, patient_data: bool = True) -> Result:
    """The results come in the suite's order, and are the same whenever the rows are.

    Of patient data only counts are kept. Of other rows, so are the index of those that fail and
    the message of an expectation that could not run.
    """
    # Great Expectations leaves circles of references, which hold its batch and, through a caught
    # exception, the variables of every caller. Those of a dozen partitions pile up to gigabytes.
    # So it runs in a thread with no callers of ours, on a view of the rows that is then emptied.
    lent = rows.copy(deep=False)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(_run, suite, lent, patient_data).result()
    for name in rows.columns:
        del lent[name]
    result["results"].sort(key=lambda one: one["expectation_config"]["meta"]["position"])
    for one in result["results"]:
        _strip(one, patient_data=patient_data)
    result["meta"] = {"great_expectations_version": gx.__version__}
    return result


def _run(suite: Suite, rows: pd.DataFrame, patient_data: bool) -> Result:
    numbered = [
        one.copy(update={"meta": (one.meta or {}) | {"position": position}})
        for position, one in enumerate(suite.expectations)
    ]
    with private_context() as context:
        # It joins the context last, since each change inside one writes all of it as YAML.
        source = PandasDatasource(name="ehrpipe")
        source.add_dataframe_asset(suite.name).add_batch_definition_whole_dataframe(_ALL_ROWS)
        asset = context.data_sources.add_pandas(source).get_asset(suite.name)
        definition = gx.ValidationDefinition(
            name=suite.name,
            data=asset.get_batch_definition(_ALL_ROWS),
            suite=context.suites.add(gx.ExpectationSuite(suite.name, expectations=numbered)),
        )
        checkpoint = gx.Checkpoint(
            name=suite.name,
            validation_definitions=[context.validation_definitions.add(definition)],
            result_format=_WITHOUT_CELLS if patient_data else "COMPLETE",
        )
        (found,) = checkpoint.run(batch_parameters={"dataframe": rows}).run_results.values()
        result: Result = found.to_json_dict()  # type: ignore[no-untyped-call]
    return result


def _strip(one: Result, *, patient_data: bool) -> None:
    # An error while computing a metric is filed under that metric's name.
    info = one["exception_info"] or {"raised_exception": False}
    error = info if "raised_exception" in info else next(iter(info.values()))
    one["exception_info"] = {
        "raised_exception": error["raised_exception"],
        "exception_traceback": None,
        "exception_message": None if patient_data else error.get("exception_message"),
    }
    keep = _COUNTS if patient_data else (*_COUNTS, "unexpected_index_list")
    one["result"] = {key: one["result"][key] for key in keep if key in one["result"]}
    one["expectation_config"].pop("id", None)
