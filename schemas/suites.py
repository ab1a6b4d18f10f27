"""Great Expectations: the named suites, and how one is run so that it keeps no cell value.

validation/tensor_checks.py lays the tensors out as rows. Each expectation on them names, in its
`meta`, the check of checks.yaml that it decides.

Import Great Expectations through this file, and late. Its modules import each other in circles, so
two threads that import it by themselves can both fail.
"""

import json
import logging
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from ehrpipe.schemas.lean_import import lean_import

from ehrpipe.tensors.shards import TOP_AGE
from ehrpipe.tensors.vocabulary import PAD
from ehrpipe.tensors.windows import TENSORS

with lean_import():
    import great_expectations as gx
    import great_expectations.expectations as gxe
    from great_expectations.core import RunIdentifier
    from great_expectations.core.expectation_validation_result import (
        ExpectationSuiteValidationResultSchema,
    )
    from great_expectations.data_context.data_context.context_factory import project_manager
    from great_expectations.data_context.types.resource_identifiers import (
        ExpectationSuiteIdentifier,
        ValidationResultIdentifier,
    )
    from great_expectations.exceptions import (
        DataContextRequiredError,
        InvalidExpectationConfigurationError,
    )
    from great_expectations.execution_engine import PandasExecutionEngine
    from great_expectations.util import camel_to_snake, convert_to_json_serializable
    from great_expectations.validator.validation_graph import ValidationGraph

# A suite's validation result as JSON, in Great Expectations' own form.
Result = dict[str, Any]

BAD_ARGUMENTS = (ValueError, TypeError, InvalidExpectationConfigurationError)

_COUNTS = ("element_count", "unexpected_count", "unexpected_percent", "missing_count")
# The metrics that gather the cells that fail. No result keeps those, so they are not worked out.
_CELLS = (".unexpected_values", ".unexpected_index_query")
_ONE_AT_A_TIME = threading.Lock()  # the engine has one active batch, and the logger is global
_ENGINE: Any = PandasExecutionEngine(caching=False)


class _Needs(NamedTuple):
    expectation: gxe.Expectation
    written: Result  # its configuration
    metrics: dict[str, Any]  # their IDs, by the names that it knows them by


@dataclass(frozen=True)
class Suite:
    """Of patient data only counts are kept. Of other rows, so are the index of those that fail and
    the message of an expectation that could not run."""

    name: str
    expectations: list[gxe.Expectation]
    on_patient_data: bool = True

    @property
    def checks(self) -> list[str]:
        return [one.meta["check"] for one in self.expectations if one.meta]

    def run(self, rows: pd.DataFrame) -> Result:
        """As a Checkpoint would, less its context and stores, which cost more than the tests."""
        with _ONE_AT_A_TIME, _unlogged():
            _ENGINE.load_batch_data("rows", rows)
            try:
                graph, needs = self._plan
                metrics, aborted = graph.resolve(self._settings, show_progress_bars=False)
                causes = [one["exception_info"].exception_message for one in aborted.values()]
                results = [self._judged(need, metrics, causes) for need in needs]
            finally:
                _ENGINE.batch_manager.batch_data_cache.clear()
        return suite_result(self.name, results)

    @property
    def _settings(self) -> dict[str, Any]:
        without_cells = {"result_format": "BASIC", "partial_unexpected_count": 0}
        return {"result_format": without_cells if self.on_patient_data else "COMPLETE"}

    @cached_property
    def _plan(self) -> tuple[ValidationGraph, list[_Needs]]:
        """What must be counted. Working that out takes longer than counting a patient's rows."""
        graph, needs = ValidationGraph(_ENGINE), []
        for one in self.expectations:
            metrics = one.get_validation_dependencies(_ENGINE, self._settings).metric_configurations
            for name, metric in metrics.items():
                if not name.endswith(_CELLS):
                    graph.build_metric_dependency_graph(metric, self._settings)
            ids = {name: metric.id for name, metric in metrics.items()}
            needs.append(_Needs(one, one.configuration.to_json_dict(), ids))
        return graph, needs

    def _judged(self, needs: _Needs, metrics: dict[Any, Any], causes: list[str]) -> Result:
        success, found, error = False, Result(), None
        try:
            own: dict[str, Any] = {
                name: [] if name.endswith(_CELLS) else metrics[key]
                for name, key in needs.metrics.items()
            }
            # The method by which every expectation turns its metrics into a verdict.
            judged: Any = needs.expectation._validate(own, self._settings, _ENGINE)
            success, found = bool(judged["success"]), judged.get("result") or {}
        except Exception as raised:
            error = causes[0] if causes else str(raised)
        keep = _COUNTS if self.on_patient_data else (*_COUNTS, "unexpected_index_list")
        return {
            "success": success,
            "expectation_config": needs.written,
            "result": {
                key: convert_to_json_serializable(found[key]) for key in keep if key in found
            },
            "meta": {},
            "exception_info": {
                "raised_exception": error is not None,
                "exception_traceback": None,
                "exception_message": None if self.on_patient_data else error,
            },
        }


def suite_result(name: str, results: list[Result]) -> Result:
    passed = sum(one["success"] for one in results)
    return {
        "success": passed == len(results),
        "results": results,
        "suite_name": name,
        "suite_parameters": {},
        "statistics": {
            "evaluated_expectations": len(results),
            "successful_expectations": passed,
            "unsuccessful_expectations": len(results) - passed,
            "success_percent": 100 * passed / len(results),
        },
        "meta": {"great_expectations_version": gx.__version__},
    }


@contextmanager
def _unlogged() -> Iterator[None]:
    """Its tracebacks quote cells."""
    logger, silence = logging.getLogger("great_expectations"), logging.NullHandler()
    before, logger.propagate = logger.propagate, False
    logger.addHandler(silence)
    try:
        yield
    finally:
        logger.removeHandler(silence)
        logger.propagate = before


def _between(check: str, column: str, low: int | None, high: int | None) -> gxe.Expectation:
    return gxe.ExpectColumnValuesToBeBetween(
        column=column, min_value=low, max_value=high, meta={"check": check}
    )


def _equal(check: str, *columns: str) -> gxe.Expectation:
    return gxe.ExpectMulticolumnValuesToBeEqual(
        column_list=list(columns), ignore_row_if="never", meta={"check": check}
    )


@cache
def kinds() -> dict[str, Any]:
    """The classes of the expectations on one table, by their names in snake case."""
    return {
        camel_to_snake(name): getattr(gxe, name)
        for name in dir(gxe)
        if re.match("Expect(Column|Table|Compound|Multicolumn|Select)", name)
        and not name.endswith("OtherTable")
    }


@cache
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


@cache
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


@cache
def real_slots(vocabulary_size: int) -> Suite:
    """A row per slot whose mask is 1: it is a token, and no padding comes before it."""
    unbroken = _between("mask_ones_then_zeros", "previous_mask", 1, 1)
    return Suite("real_slots", [*tokens(vocabulary_size).expectations, unbroken])


@cache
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


@cache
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
        on_patient_data=False,
    )


@contextmanager
def _private_context() -> Iterator[Any]:
    """A context in memory. A program that uses Great Expectations itself gets its own back."""
    try:
        theirs = project_manager.get_current_project()
    except DataContextRequiredError:
        theirs = None
    try:
        yield gx.get_context(mode="ephemeral")
    finally:
        project_manager.set_project(theirs)


def build_data_docs(results: Iterable[Path], folder: Path) -> None:
    """From stored results, which hold no cell value."""
    with _ONE_AT_A_TIME, _unlogged(), _private_context() as context:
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
        context.add_data_docs_site("ehrpipe", site)
        context.build_data_docs(["ehrpipe"])
