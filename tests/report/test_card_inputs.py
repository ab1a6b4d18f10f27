"""The card lists what every member reads, and nothing else as an input."""

import pytest

from ehrpipe.report import card
from ehrpipe.report.shared_card import training_card
from tests.report.summaries import decided


@pytest.mark.parametrize("has_linear_path", [True, False])
def test_without_its_embedding_sex_is_still_read_by_the_linear_path(has_linear_path):
    summary = decided()
    summary.model["settings"] |= {"sex_embedding": False, "whole_record": has_linear_path}
    assert ("sex" in card.entries(summary)["BEHRT"]) == has_linear_path


def test_a_block_that_is_no_input_is_said_to_be_none():
    blocks = {"race": {"code": ["RACE"], "input": False}, "dx": {"code": ["DX"], "input": True}}
    settings = {"source": {"events": blocks}, "preset": None}
    text = training_card(decided(), settings, {"rare": {}, "withheld": []})
    assert "- dx: DX\n- race is no input, and serves the task alone: RACE\n" in text
