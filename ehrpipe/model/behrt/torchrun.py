"""Training under torchrun, in a child process.

Run as a module, this is what torchrun starts for each GPU.
"""

import json
import logging
import os
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ehrpipe import errors
from ehrpipe.errors import EhrpipeError, without_values
from ehrpipe.model.behrt.distributed import follow, is_follower, leading
from ehrpipe.model.behrt.spec import TrainingSpec
from ehrpipe.processes import LOOPBACK, tethered
from ehrpipe.progress import Meter

_REPORT = "ehrpipe-report "  # NCCL and gloo write to the same pipe


def train_under_torchrun(spec: TrainingSpec, folder: Path, processes: int) -> None:
    """Writes the model into `folder`. The caller keeps the lock and makes the record.

    torchrun turns every failure into exit code 1 and a traceback, so the ranks report theirs.
    """
    interface = socket.if_nameindex()[0][1]  # the loopback device comes first
    failures: list[dict[str, Any]] = []
    with tethered(
        f"{__name__}:_torchrun",
        *(str(processes), spec.to_json(), str(folder)),
        env=os.environ | {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface},
        stdout=subprocess.PIPE,
        stderr=None if os.environ.get("EHRPIPE_DEBUG") == "1" else subprocess.DEVNULL,
    ) as torchrun:
        for line in torchrun.stdout or ():
            if text := line.partition(_REPORT)[2]:
                report = json.loads(text)
                if "message" in report:
                    _log_again(**report)
                else:
                    failures.append(report)
        if torchrun.wait() != 0:
            raise _cause(failures)


def _log_again(logger: str, level: int, message: str, meter: dict[str, Any] | None) -> None:
    extra = {} if meter is None else {"meter": Meter(**meter)}
    logging.getLogger(logger).log(level, "%s", message, extra=extra)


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


class _LogToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        meter = getattr(record, "meter", None)
        _report(
            logger=record.name,
            level=record.levelno,
            message=record.getMessage(),
            meter=meter and asdict(meter),
        )


def _rank(spec_json: str, folder: str) -> None:
    from ehrpipe.model.behrt.networks import train

    # This process is ours alone. The parent's logging decides what is shown.
    logging.getLogger("ehrpipe").setLevel(logging.DEBUG)
    logging.getLogger("ehrpipe").addHandler(_LogToParent())

    try:
        if is_follower():
            follow()
        else:
            spec = TrainingSpec.from_json(spec_json)
            with leading():
                train(spec.prepared, spec.model, spec.training, Path(folder), spec.checkpoints)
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
