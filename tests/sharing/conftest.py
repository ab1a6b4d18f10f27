import pytest

import ehrpipe

LINEAR = {"model.kind": "linear", "evaluation.baselines": False}


@pytest.fixture(scope="session")
def out(simulated, tmp_path_factory):
    """A linear model of the simulated cohort. Copy the folder before changing it."""
    folder = tmp_path_factory.mktemp("sharing") / "out"
    ehrpipe.run(simulated, folder, settings=LINEAR)
    return folder


@pytest.fixture(scope="session")
def model_zip(out):
    ehrpipe.export_model(out, out.with_name("model.zip"))
    return out.with_name("model.zip")
