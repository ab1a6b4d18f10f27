"""The card gives each member's weight and what it reads, and lists nothing else as an input."""

import pytest

from ehrpipe.report import card
from ehrpipe.report.card import training_card
from tests.report.summaries import decided, horizon, page, trained


@pytest.mark.parametrize("has_embedding", [True, False])
def test_behrt_is_described_as_the_network_alone(has_embedding):
    summary = decided()
    summary.model["settings"] |= {"sex_embedding": has_embedding}
    text = card.entries(summary)["BEHRT"]
    assert ("sex" in text) == has_embedding and "linear" not in text


def test_the_card_and_the_comparisons_give_every_members_weight():
    found = horizon(30, behrt="better", linear="worse", boosted="better")
    summary = trained(found | {"members": found["baselines"], "baselines": []})
    summary.model.update(
        in_use=["behrt", "linear"], weights={"behrt": 0.25, "linear": 0.75, "boosted": 0}
    )
    sections = page(summary).sections
    assert "BEHRT 25%, the linear model 75% and the boosted trees 0%." in sections["model-card"]
    assert "Against BEHRT alone (its weight is 25%)" in sections["performance"]
    assert "Against the boosted trees alone (its weight is 0%)" in sections["performance"]


def test_a_block_that_is_no_input_is_said_to_be_none():
    blocks = {"race": {"code": ["RACE"], "input": False}, "dx": {"code": ["DX"], "input": True}}
    settings = {"source": {"events": blocks}, "preset": None}
    text = training_card(decided(), settings, {"rare": {}, "withheld": []})
    assert "- dx: DX\n- race is no input, and serves the task alone: RACE\n" in text
