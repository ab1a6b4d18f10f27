"""Great Expectations: the named suites, and the Checkpoint that runs one and keeps no cell value.

validation/tensor_checks.py lays the tensors out as rows. Each expectation on them names, in its
`meta`, the check of checks.yaml that it decides.
"""

import json
import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import great_expectations as gx
import great_expectations.expectations as gxe
import pandas as pd
from great_expectations.core import RunIdentifier
from great_expectations.core.expectation_validation_result import (
    ExpectationSuiteValidationResultSchema,
)
from great_expectations.data_context import AbstractDataContext
from great_expectations.data_context.data_context.context_factory import project_manager
from great_expectations.data_context.types.resource_identifiers import (
    ExpectationSuiteIdentifier,
    ValidationResultIdentifier,
)
from great_expectations.datasource.fluent import PandasDatasource
from great_expectations.exceptions import DataContextRequiredError
from great_expectations.execution_engine import pandas_execution_engine

from ehrpipe.tensors.shards import TOP_AGE
from ehrpipe.tensors.vocabulary import PAD
from ehrpipe.tensors.windows import TENSORS

# A suite's validation result as JSON, in Great Expectations' own form.
Result = dict[str, Any]

_ALL_ROWS = "all rows"
_COUNTS = ("element_count", "unexpected_count", "unexpected_percent", "missing_count")
_WITHOUT_CELLS = {"result_format": "BASIC", "partial_unexpected_count": 0}
_ONE_AT_A_TIME = threading.Lock()  # the active context is global to the process


@dataclass(frozen=True)
class Suite:
    """A `gx.ExpectationSuite` can only be made inside a context, so the checkpoint makes it."""

    name: str
    expectations: list[gxe.Expectation]

    @property
    def checks(self) -> list[str]:
        return [one.meta["check"] for one in self.expectations if one.meta]


def _between(check: str, column: str, low: int | None, high: int | None) -> gxe.Expectation:
    return gxe.ExpectColumnValuesToBeBetween(
        column=column, min_value=low, max_value=high, meta={"check": check}
    )


def _equal(check: str, *columns: str) -> gxe.Expectation:
    return gxe.ExpectMulticolumnValuesToBeEqual(
        column_list=list(columns), ignore_row_if="never", meta={"check": check}
    )


def tokens(vocabulary_size: int) -> Suite:
    """A row per stored token."""
    return Suite(
        "tokens",
        [
            _between("monotone_visit_ids", "visit_id_step", 0, 1),
            _between("ids_in_range", "codes", 0, vocabulary_size - 1),
            _between("ids_in_range", "ages", 0, TOP_AGE),
            gxe.ExpectColumnValuesToNotBeInSet(
                column="codes", value_set=[PAD], meta={"check": "no_real_pad_id"}
            ),
        ],
    )


def windows(max_length: int) -> Suite:
    """A row per window that the model is given."""
    aligned = [
        _equal("aligned_lengths", *(f"{name}_length" for name in tensors))
        for tensors in (TENSORS["token"], TENSORS["visit"], TENSORS["trait"])
    ]
    return Suite(
        "windows",
        [
            *aligned,
            _between("aligned_lengths", "attention_mask_length", 1, max_length),
            _equal("mask_sum", "mask_sum", "token_count"),
            # Visit 0 and padding share the ID 0, so only the mask can say that a token is real.
            _between("visit_zero_is_real", "first_visit_id", 0, 0),
            _between("visit_zero_is_real", "first_mask", 1, 1),
        ],
    )


def real_slots(vocabulary_size: int) -> Suite:
    """A row per slot whose mask is 1: it is a token, and no padding comes before it."""
    unbroken = _between("mask_ones_then_zeros", "previous_mask", 1, 1)
    return Suite("real_slots", [*tokens(vocabulary_size).expectations, unbroken])


def padding() -> Suite:
    """A row per slot whose mask is not 1."""
    mask, *tensors = TENSORS["token"]
    return Suite(
        "padding",
        [
            _between("mask_ones_then_zeros", mask, 0, 0),
            _equal("padding_values", "pad_value", *tensors),
        ],
    )


def delivery() -> Suite:
    """A row per check, with its `share` of failures and its two thresholds."""
    return Suite(
        "delivery",
        [
            gxe.ExpectColumnPairValuesAToBeGreaterThanB(
                column_A=limit, column_B="share", or_equal=True
            )
            for limit in ("warn_above", "fail_above")
        ],
    )


@contextmanager
def _private_context() -> Iterator[AbstractDataContext]:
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
    with _private_context() as context:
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


def build_data_docs(results: Iterable[Path], folder: Path) -> None:
    """From stored results, which hold no cell value."""
    with _private_context() as context:
        run = RunIdentifier(run_name="ehrpipe")
        for path in results:
            document = json.loads(path.read_bytes())
            name = document["suite_name"]
            document["meta"] |= {"run_id": run.to_json_dict(), "expectation_suite_name": name}
            key = ValidationResultIdentifier(ExpectationSuiteIdentifier(name), run, "all-rows")
            result = ExpectationSuiteValidationResultSchema().load(document)
            context.validation_results_store.set(key, result)
        backend = {"class_name": "TupleFilesystemStoreBackend", "base_directory": str(folder)}
        site = {
            "class_name": "SiteBuilder",
            "show_how_to_buttons": False,
            "store_backend": backend,
            "site_index_builder": {"class_name": "DefaultSiteIndexBuilder"},
        }
        context.add_data_docs_site("ehrpipe", site)  # type: ignore[arg-type]
        context.build_data_docs(["ehrpipe"])
