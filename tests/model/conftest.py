import pytest
import torch

from ehrpipe.config.model import ModelSettings


def pytest_make_parametrize_id(val):
    return f"{val.encoder}-{val.pooling}" if isinstance(val, ModelSettings) else None


@pytest.fixture(autouse=True)
def one_thread():
    """At these sizes threads only wait for each other, and for other test workers."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
