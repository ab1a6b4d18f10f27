"""Training in several processes. Rank 0 runs the whole command, and the others only help it train.

Either the user starts `ehrpipe train` under torchrun, or the stage starts torchrun as its child.
torch is imported late, since every command asks whether it is under torchrun.
"""

import gc
import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from ehrpipe import errors
from ehrpipe.config.convert import from_tree, to_tree
from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.config.task import Task
from ehrpipe.errors import EhrpipeError, without_values
from ehrpipe.processes import LOOPBACK, tethered
from ehrpipe.progress import Meter
from ehrpipe.tensors.labels import Prepared

# Rank 0 may first wait for a lock or verify shards. If it dies, torchrun ends the followers.
PATIENCE = timedelta(hours=24)

_followers_waiting = ContextVar("followers_waiting", default=False)
_REPORT = "ehrpipe-report "  # NCCL and gloo write to the same pipe


@dataclass(frozen=True)
class World:
    """This process's place among those that train together. Only rank 0 writes."""

    rank: int = 0
    size: int = 1


@dataclass(frozen=True)
class TrainingSpec:
    """All that a process must know to take part in one training."""

    prepared: Prepared
    model: ModelSettings
    training: TrainingSettings
    checkpoints: Path
    task: Task | None = None  # whose outcomes may be read from pretrained heads
    start: Path | None = None  # the folder of the model whose weights it starts from
    pretrains: bool = False  # then `prepared` is the corpus

    def to_json(self) -> str:
        record = asdict(self) | {"task": self.task and to_tree(self.task)}
        return json.dumps(record, default=lambda path: str(path.absolute()))

    @classmethod
    def from_json(cls, text: str) -> "TrainingSpec":
        record = json.loads(text)
        prepared = {name: _tuples(value) for name, value in record["prepared"].items()}
        prepared |= {name: tuple(map(Path, prepared[name])) for name in ("shards", "labels")}
        prepared["vocabulary"] = Path(prepared["vocabulary"])
        return cls(
            Prepared(**prepared),
            ModelSettings(**record["model"]),
            TrainingSettings(**record["training"]),
            Path(record["checkpoints"]),
            record["task"] and from_tree(Task, record["task"], lambda _: "task"),
            record["start"] and Path(record["start"]),
            record["pretrains"],
        )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


# The ranks, and how rank 0 hands its training to the others.


def under_torchrun() -> bool:
    """A scheduler may set RANK for its own ends; only a launcher also says where to meet."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def is_follower() -> bool:
    return _world().rank > 0


def assignments() -> Iterator[tuple[TrainingSpec, World]]:
    """Each training that rank 0 hands out, until it dismisses its followers."""
    with _process_group():
        while message := _broadcast(""):
            yield TrainingSpec.from_json(message), _world()


@contextmanager
def leading() -> Iterator[None]:
    """Wraps rank 0's whole command. The followers are dismissed at its end."""
    if _world().size == 1:
        yield
        return
    with _process_group():
        _followers_waiting.set(True)
        try:
            yield
        finally:
            if _followers_waiting.get():
                _followers_waiting.set(False)
                _broadcast("")


@contextmanager
def with_followers(spec: TrainingSpec) -> Iterator[World]:
    """Hands the spec to any that wait for one. If the block fails, they are past dismissing."""
    if not _followers_waiting.get():
        yield World()
        return
    _followers_waiting.set(False)
    _broadcast(spec.to_json())
    yield _world()
    _followers_waiting.set(True)


def _world() -> World:
    if not under_torchrun():
        return World()
    return World(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


@contextmanager
def _process_group() -> Iterator[None]:
    import torch
    from torch import distributed

    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, timeout=PATIENCE)
    try:
        yield
    finally:
        gc.collect()  # a finished training can still hold the group, and so keep its threads alive
        distributed.destroy_process_group()


def _broadcast(text: str) -> str:
    """Rank 0's text, on every rank. broadcast_object_list would use pickle."""
    import torch
    from torch import distributed

    data = text.encode()
    size = torch.tensor(len(data))
    distributed.broadcast(size, src=0)
    if not size:
        return ""
    body = torch.frombuffer(bytearray(data.ljust(int(size))), dtype=torch.uint8)
    distributed.broadcast(body, src=0)
    return body.numpy().tobytes().decode()


# torchrun as a child of this process, and what its ranks report.


def run_under_torchrun(processes: int, module: str, *arguments: str) -> None:
    """Runs `python -m module` in each rank, which does its work in `reporting_to_parent`.

    torchrun turns every failure into exit code 1 and a traceback, so the ranks report theirs.
    """
    interface = socket.if_nameindex()[0][1]  # the loopback device comes first
    failures: list[dict[str, Any]] = []
    with tethered(
        f"{__name__}:_torchrun",
        *(str(processes), module, *arguments),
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
    torchrun(int(sys.argv[1]), *sys.argv[2:])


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


@contextmanager
def reporting_to_parent() -> Iterator[None]:
    # This process is ours alone. The parent's logging decides what is shown.
    logging.getLogger("ehrpipe").setLevel(logging.DEBUG)
    logging.getLogger("ehrpipe").addHandler(_LogToParent())

    try:
        yield
    except Exception as error:
        safe = without_values(error, "train")
        if isinstance(safe, OSError):
            file = safe.filename and str(safe.filename)
            _report(kind="OSError", arguments=[safe.errno, safe.strerror, file])
        elif isinstance(safe, EhrpipeError):
            _report(kind=type(safe).__name__, arguments=[str(safe)])
        raise safe from None
