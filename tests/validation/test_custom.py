"""The user's own expectations, written as in a config file."""

import json
from datetime import datetime

import polars as pl
import pytest

from ehrpipe.config.settings import Expectation
from ehrpipe.config.yamltext import parse_yaml
from ehrpipe.errors import UsageError
from ehrpipe.validation.custom import run_expectation

ROWS = pl.DataFrame(
    {
        "code": ["007", "007", "DX//I10", "DX//I50"],
        "value": pl.Series([1.5, 5.3, None, 2.25], dtype=pl.Float32),
        "age": pl.Series([20, 40, 90, 90], dtype=pl.UInt8),
        "flag": [True, True, False, True],
        "start": [datetime(1650, 1, 1), *(datetime(2020, 1, day, 8, 30) for day in (1, 2, 3))],
        "end": [datetime(2020, 1, day, 12) for day in (1, 2, 3)] + [None],
    }
)
# The kind, less `expect_` | its kwargs | status, failed and total
CASES = """
column_values_to_be_between | column: value, max_value: 5.3 | pass 0 3
column_values_to_be_between | column: value, max_value: 5.3, strict_max: true | fail 1 3
column_values_to_be_between | column: age, min_value: 30, mostly: 0.75 | pass 1 4
column_values_to_be_between | column: start, min_value: 2020-01-01 | fail 1 4
column_values_to_be_between | column: end, min_value: 2020-01-01, max_value: 2020-01-03 | pass 0 3
column_values_to_be_between | column: end, max_value: 2020-01-03, strict_max: yes | fail 1 3
column_values_to_be_between | column: end, max_value: 2020-01-02 11:59 | fail 2 3
column_values_to_be_between | column: end, min_value: 2020-01-01T12:01, max_value: 2020-01-03 | fail 1 3
column_min_to_be_between | column: start, min_value: 1900-01-01 | fail 1 1
column_max_to_be_between | column: start, max_value: 2020-01-03 | pass 0 1
column_median_to_be_between | column: end, min_value: 2020-01-02, max_value: 2020-01-02 | pass 0 1
column_mean_to_be_between | column: age, min_value: 59.5, max_value: 60.5 | pass 0 1
column_mean_to_be_between | column: flag, min_value: 0.8 | fail 1 1
column_sum_to_be_between | column: age, min_value: 240, max_value: 240 | pass 0 1
column_stdev_to_be_between | column: value, max_value: 1 | fail 1 1
column_unique_value_count_to_be_between | column: end, min_value: 3, max_value: 3 | pass 0 1
column_proportion_of_unique_values_to_be_between | column: code, min_value: 0.8 | fail 1 1
column_proportion_of_non_null_values_to_be_between | column: end, min_value: 0.75 | pass 0 1
column_quantile_values_to_be_between | column: age, quantile_ranges: {quantiles: [0, 0.9], value_ranges: [[18, 30], [80, null]]} | pass 0 1
column_quantile_values_to_be_between | column: value, quantile_ranges: {quantiles: [0.5], value_ranges: [[3, 4]]} | fail 1 1
column_quantile_values_to_be_between | column: end, quantile_ranges: {quantiles: [0.5], value_ranges: [[2020-01-02, 2020-01-02]]} | pass 0 1
column_kl_divergence_to_be_less_than | column: code, threshold: 0.01, partition_object: {values: [007, DX//I10, DX//I50], weights: [0.5, 0.25, 0.25]} | pass 0 1
column_kl_divergence_to_be_less_than | column: age, threshold: 0.01, partition_object: {bins: [0, 50, 100], weights: [0.5, 0.5]} | pass 0 1
column_kl_divergence_to_be_less_than | column: value, threshold: 0.1, partition_object: {bins: [0, 3, 6], weights: [0.1, 0.8], tail_weights: [0.05, 0.05]} | fail 1 1
column_kl_divergence_to_be_less_than | column: age, threshold: 0.01, bucketize_data: false, partition_object: {values: [20, 40, 90], weights: [0.25, 0.25, 0.5]} | pass 0 1
column_kl_divergence_to_be_less_than | column: flag, threshold: 0.01, partition_object: {values: [true, false], weights: [0.75, 0.25]} | pass 0 1
column_values_to_be_in_set | column: code, value_set: [007] | fail 2 4
column_values_to_be_in_set | column: value, value_set: [1.5, 5.3, 2.25] | pass 0 3
column_values_to_be_in_set | column: flag, value_set: [true] | fail 1 4
column_values_to_not_be_in_set | column: start, value_set: [2020-01-02] | fail 1 4
column_distinct_values_to_equal_set | column: age, value_set: [20, 40, 90] | pass 0 1
column_distinct_values_to_contain_set | column: code, value_set: [7] | fail 1 1
column_distinct_values_to_be_in_set | column: age, value_set: [20, 40] | fail 1 1
column_most_common_value_to_be_in_set | column: code, value_set: [007] | pass 0 1
column_values_to_not_be_null | column: end | fail 1 4
column_values_to_be_null | column: end | fail 3 4
column_values_to_be_unique | column: code | fail 2 4
column_values_to_be_increasing | column: start, strictly: true | pass 0 4
column_values_to_be_decreasing | column: age | fail 2 4
column_values_to_be_of_type | column: age, type_: uint8 | pass 0 1
column_values_to_be_in_type_list | column: value, type_list: [float32, float64] | pass 0 1
column_value_lengths_to_equal | column: code, value: 3 | fail 2 4
column_value_lengths_to_be_between | column: code, max_value: 7 | pass 0 4
column_values_to_match_regex | column: code, regex: 007 | fail 2 4
column_values_to_match_regex_list | column: code, regex_list: [^0, ^DX], match_on: any | pass 0 4
column_values_to_match_like_pattern | column: code, like_pattern: DX//I_0% | fail 2 4
column_values_to_not_match_like_pattern_list | column: code, like_pattern_list: ["%50", "0.7"] | fail 1 4
column_value_z_scores_to_be_less_than | column: age, threshold: 1, double_sided: true | fail 1 4
column_values_to_not_be_outliers | column: age, method: std, multiplier: 3 | pass 0 4
column_pair_values_a_to_be_greater_than_b | column_A: end, column_B: start, ignore_row_if: either_value_is_missing | pass 0 3
column_pair_values_to_be_in_set | column_A: code, column_B: age, value_pairs_set: [[007, 20], [007, 40]] | fail 2 4
compound_columns_to_be_unique | column_list: [code, age] | pass 0 4
multicolumn_sum_to_equal | column_list: [age, flag], sum_total: 21 | fail 3 4
select_column_values_to_be_unique_within_record | column_list: [start, end] | pass 0 4
table_row_count_to_equal | value: 4 | pass 0 1
table_columns_to_match_set | column_set: [code, age], exact_match: false | pass 0 1
column_to_exist | column: weight | fail 1 1
column_values_to_be_unique | column: code, result_format: BOOLEAN_ONLY | fail 2 4
"""  # noqa: E501


def run(kind, kwargs, rows=ROWS):
    spec = Expectation("events", kind, parse_yaml(f"{{{kwargs}}}", "test"))
    return run_expectation(spec, 1, rows.lazy())


@pytest.mark.parametrize("case", CASES.strip().splitlines())
def test_an_expectation_means_what_its_writer_meant(case):
    kind, kwargs, expected = case.split(" | ")
    found = run(f"expect_{kind}", kwargs)
    check = found.check
    assert "{status} {failed} {total}".format(**check) == expected, check["detail"]
    assert "1650" not in json.dumps(found.result, allow_nan=False)


@pytest.mark.parametrize(
    ("kind", "kwargs", "message"),
    [
        ("expect_column_values_to_be_betwen", "column: age", "Did you mean"),
        ("ExpectColumnValuesToBeBetween", "column: agee", "no column"),
        ("ExpectColumnValuesToBeBetween", "column: age", "Correct its kwargs"),
        ("ExpectColumnValuesToBeBetween", "column: age, minimum: 3", "minimum"),
        ("ExpectColumnValuesToBeBetween", "column: age, min_value: 2020-01-01", "holds numbers"),
        ("ExpectColumnValuesToBeInSet", "column: age, value_set: [old]", "holds numbers"),
        ("ExpectColumnValuesToBeBetween", "column: end, min_value: 01/02/2020", "2020-12-31"),
        ("ExpectColumnValuesToBeBetween", "column: end, min_value: 2020", "2020-12-31"),
        ("ExpectColumnValuesToBeBetween", "column: age, min_value: {$PARAMETER: x}", "itself"),
        ("ExpectColumnValuesToBeNull", "column: age, row_condition: age > 3", "row_condition"),
    ],
)
def test_a_mistyped_expectation_is_refused_with_its_place(kind, kwargs, message):
    with pytest.raises(UsageError, match=f"expectations, entry 1: .*{message}"):
        run(kind, kwargs)


def test_an_expectation_that_cannot_run_says_why_and_quotes_no_cell():
    kwargs = "column: age, threshold: 1, partition_object: {bins: [0, 50, 99], weights: [0.5, 0.9]}"
    with pytest.raises(UsageError, match="entry 1: it cannot be run: Invalid partition_object"):
        run("expect_column_kl_divergence_to_be_less_than", kwargs)
    found = run("expect_column_mean_to_be_between", "column: code, min_value: 1")
    assert found.check["status"] == "error"
    assert "I50" not in json.dumps(vars(found))


def test_an_empty_table_has_a_size_but_no_mean():
    size = run("expect_table_row_count_to_be_between", "min_value: 1", ROWS.clear())
    mean = run("ExpectColumnMeanToBeBetween", "column: age, min_value: 1", ROWS.clear())
    assert (size.check["status"], mean.check["status"]) == ("fail", "not_applicable")
