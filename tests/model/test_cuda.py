import subprocess
import sys

import pytest
import torch

from tests.deliveries import ROOT, WITH_ONLY_TRAINING_LIBRARIES
from tests.model import gpu_checks


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("check", gpu_checks.ON_CUDA)
def test_on_a_gpu(tmp_path, check):
    check(tmp_path, "cuda")


@pytest.mark.slow
def test_the_gpu_command_runs_on_a_bare_image():
    script = WITH_ONLY_TRAINING_LIBRARIES + "from gpu import main\nmain()"
    # The benchmark's padded model takes a CPU most of a minute.
    options = ["--device=cpu", "--subjects=100", "--only", "tests", "training"]
    done = subprocess.run(
        [sys.executable, "-c", script, *options],
        cwd=ROOT / "benchmarks",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed: ") == len(gpu_checks.ON_ANY_DEVICE) + 1
