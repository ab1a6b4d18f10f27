"""Training under torchrun. Rank 0 runs the whole command; the others only help it train.

torch is imported late, since every `ehrpipe train` asks these questions, cached or not.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from ehrpipe.model.behrt.spec import TrainingSpec, World

# Rank 0 may first wait for a lock or verify shards. If it dies, torchrun ends the followers.
PATIENCE = timedelta(hours=24)

_followers_waiting = ContextVar("followers_waiting", default=False)


def under_torchrun() -> bool:
    """A scheduler may set RANK for its own ends; only a launcher also says where to meet."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def is_follower() -> bool:
    return _world().rank > 0


def follow() -> None:
    """Wait for rank 0's spec and take part in it, or return once dismissed."""
    from ehrpipe.model.behrt.training import Trainer

    with _process_group():
        if message := _broadcast(""):
            Trainer(TrainingSpec.from_json(message)).fit(_world())


@contextmanager
def leading() -> Iterator[None]:
    """Wraps rank 0's whole command. Followers that were given no spec are dismissed at its end."""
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


def start_workers(spec: TrainingSpec) -> World:
    """Hand the spec to the followers, if any are waiting for one."""
    if not _followers_waiting.get():
        return World()
    _followers_waiting.set(False)
    _broadcast(spec.to_json())
    return _world()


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
