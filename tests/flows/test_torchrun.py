"""Several GPUs, stood in for by two CPU processes."""

import shutil
import socket

import pytest
import torch

from tests.deliveries import run
from tests.flows.cohorts import ENDLESS, as_options, summary_of
from tests.flows.processes import eventually

pytestmark = pytest.mark.slow

TWO = "--set=execution.gpus=2"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, good_delivery):
    out = tmp_path_factory.mktemp("prepared")
    run("prepare", good_delivery, out)
    return out


@pytest.fixture
def out(prepared, tmp_path):
    return shutil.copytree(prepared, tmp_path / "out")


def test_execution_gpus_trains_in_that_many_processes(machine, out):
    output = machine.finish("train", out, TWO)
    assert output.count("in 2 processes") == output.count("Epoch 1 of") == 1
    assert summary_of(out)["stages"]["train"] == "ran"
    assert (out / "predictions.parquet").is_file()


@pytest.mark.parametrize("command", ["train", "pretrain"])
def test_under_the_users_own_torchrun_no_second_one_is_started(machine, out, command):
    # This is torchrun itself, but kept from listening on every interface.
    launcher = (
        "from ehrpipe.model.behrt.distributed import torchrun; import sys; "
        "torchrun(2, *sys.argv[1:])"
    )
    interface = socket.if_nameindex()[0][1]
    arguments = ["-c", launcher, "ehrpipe", command, out, "--set=execution.gpus=3"]
    with machine.python(*arguments, GLOO_SOCKET_IFNAME=interface) as train:
        assert train.wait() == 0, train.output
    assert train.output.count("in 2 processes") == train.output.count("Report: ") == 1
    assert summary_of(out)["run"] == "000002"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_ranks_error_keeps_its_message_and_exit_code(machine, out):
    output = machine.finish("train", out, TWO, "--set=training.device=cuda", code=2)
    assert output.splitlines()[-1].startswith('error: training.device: is "cuda"')


def test_the_ranks_meet_on_loopback_and_end_when_the_command_is_killed(machine, out):
    with machine.ehrpipe("train", out, TWO, *as_options(ENDLESS)) as train:
        train.wait_for("Epoch 1 ")
        assert len(train.family()) == 4  # the command, torchrun and two ranks
        assert train.listening_on() == {"127.0.0.1"}
        train.process.kill()
        train.wait()
        eventually(lambda: not train.family(), "the ranks have ended")
