"""Programs call the flows with positional arguments, so a new parameter must come last."""

import inspect

import pytest
from ehrpipe.flows import pipelines

PROCESSING = "data out preset config task overrides accept_drift"
READING = "preset config overrides wait_seconds accept_drift"
LIMITS = "min_auc max_auc_drop min_observed_expected max_observed_expected min_events"
FIRST = {
    "validate": f"{PROCESSING} data_docs wait_seconds",
    "prepare": f"{PROCESSING} data_docs wait_seconds",
    "run": f"{PROCESSING} data_docs wait_seconds",
    "pipeline": f"{PROCESSING} wait_seconds train_deployment train_timeout_hours "
    "worker_silence_minutes",
    "train": "out run overrides wait_seconds",
    "score": f"data model to latest_only embeddings {READING}",
    "worklist": "data model folder as_of top reasons outcome horizon preset config overrides "
    "accept_drift wait_seconds",
    "evaluate": f"data model out from_date {READING}",
    "recalibrate": f"data model to from_date {READING}",
    "monitor": f"data model out from_date {LIMITS} {READING}",
}


@pytest.mark.parametrize("flow", FIRST)
def test_the_parameters_of_a_flow_keep_their_places(flow):
    names = FIRST[flow].split()
    assert list(inspect.signature(getattr(pipelines, flow).fn).parameters)[: len(names)] == names
