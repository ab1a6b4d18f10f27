"""Child processes that cannot outlive this one, and training under torchrun in one of them.

Run as a module, this is what torchrun starts for each GPU.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ehrpipe import errors
from ehrpipe.errors import EhrpipeError

if TYPE_CHECKING:
    from ehrpipe.model.job import Job
    from ehrpipe.stages.builder import Say

LOOPBACK = "127.0.0.1"

_GRACE_SECONDS = 20  # from being asked to stop to being killed
_REPORT = "ehrpipe-report "  # NCCL and gloo write to the same pipe


@contextmanager
def tethered(function: str, *arguments: str, **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Calls `module:function` in a new process, which ends with the block or with this process.

    It has a session of its own, so Ctrl-C reaches only us, and we stop our children in order.
    """
    start = f"from ehrpipe.stages.launch import _tether; _tether({function!r})"
    command = [sys.executable, "-P", "-c", start, *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, text=True, start_new_session=True, **options
    ) as child:
        try:
            yield child
        finally:
            child.terminate()
            try:
                child.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)


def _tether(function: str) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)  # nothing is written: this returns when the system closes the parent's end
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    module, _, name = function.partition(":")
    getattr(import_module(module), name)()


def under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def train_under_torchrun(job: "Job", folder: Path, processes: int, say: "Say") -> None:
    """Writes the bundle into `folder`. The caller keeps the lock and makes the record.

    torchrun turns every failure into exit code 1 and a traceback, so the ranks report theirs.
    """
    interface = socket.if_nameindex()[0][1]  # the loopback device comes first
    failures: list[dict[str, Any]] = []
    with tethered(
        f"{__name__}:_torchrun",
        *(str(processes), job.to_json(), str(folder)),
        env=os.environ | {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface},
        stdout=subprocess.PIPE,
        stderr=None if os.environ.get("EHRPIPE_DEBUG") == "1" else subprocess.DEVNULL,
    ) as torchrun:
        for line in torchrun.stdout or ():
            if text := line.partition(_REPORT)[2]:
                report = json.loads(text)
                if "progress" in report:
                    say(report["progress"])
                else:
                    failures.append(report)
        if torchrun.wait() != 0:
            raise _cause(failures)


def _cause(failures: list[dict[str, Any]]) -> Exception:
    """When one rank fails the others lose their peer, which looks like a bug and is not one."""
    for failure in failures:
        if failure["kind"] == "OSError":
            return OSError(*failure["arguments"])
        if failure["kind"] != EhrpipeError.__name__:
            error: Exception = getattr(errors, failure["kind"])(*failure["arguments"])
            return error
    return EhrpipeError(
        "train: a process under torchrun ended early. If the system killed it for its memory, "
        "lower training.batch_tokens or execution.gpus. The same command carries on from the last "
        "checkpoint." + "".join(f"\n{failure['arguments'][0]}" for failure in failures[:1])
    )


def _torchrun() -> None:
    torchrun(int(sys.argv[1]), __name__, *sys.argv[2:])


def torchrun(processes: int, module: str, *arguments: str) -> None:
    from torch.distributed import TCPStore, run

    # torchrun's own store would listen on every interface. It shares one that is already there.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    meeting = [f"--master-addr={LOOPBACK}", f"--local-addr={LOOPBACK}"]
    meeting.append(f"--master-port={store.port}")
    run.main([f"--nproc-per-node={processes}", *meeting, "-m", module, *arguments])


def _report(**report: Any) -> None:
    with suppress(BrokenPipeError):  # the parent is gone, and the tether is ending us
        os.write(1, f"{_REPORT}{json.dumps(report)}\n".encode())


def _rank(job_json: str, folder: str) -> None:
    from ehrpipe.model.distributed import follow, is_follower, leading
    from ehrpipe.model.job import Job
    from ehrpipe.model.training import train
    from ehrpipe.stages.builder import without_values

    def say(line: str) -> None:
        _report(progress=line)

    try:
        if is_follower():
            follow()
        else:
            job = Job.from_json(job_json)
            with leading():
                train(job.prepared, job.model, job.training, Path(folder), job.checkpoints, say)
    except Exception as error:
        safe = without_values(error, "train")
        if isinstance(safe, OSError):
            file = safe.filename and str(safe.filename)
            _report(kind="OSError", arguments=[safe.errno, safe.strerror, file])
        elif isinstance(safe, EhrpipeError):
            _report(kind=type(safe).__name__, arguments=[str(safe)])
        raise safe from None


if __name__ == "__main__":
    _rank(*sys.argv[1:])
