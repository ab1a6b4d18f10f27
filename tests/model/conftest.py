import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """At these sizes threads only wait for each other, and for other test workers."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
