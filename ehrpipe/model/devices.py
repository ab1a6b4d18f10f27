"""Chooses the device, and holds what differs between the CPU and a GPU."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from ehrpipe.errors import UsageError
from ehrpipe.threads import one_ahead

Item = TypeVar("Item")


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError(
            'training.device: is "cuda", but torch finds no GPU. '
            "Install a CUDA build of torch and its driver, or set training.device=cpu."
        )
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise UsageError(
            f"torchrun started more processes than this machine's {torch.cuda.device_count()} "
            "GPUs. Lower --nproc-per-node."
        )
    return torch.device("cuda", index)


def mixed_precision(device: torch.device) -> torch.autocast:
    """bf16 on a GPU that has it in hardware, else float32."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, dtype=torch.bfloat16 if native else None, enabled=native)


def seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def prefetched(items: Iterable[Item], device: torch.device) -> Iterator[Item]:
    """For a GPU, a thread builds the next item meanwhile. A CPU has no core to spare for that."""
    return iter(items) if device.type == "cpu" else one_ahead(items)


@contextmanager
def advice_when_out_of_memory(batch_tokens: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # The CPU's allocator raises a plain RuntimeError.
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise UsageError(
            f"training.batch_tokens: the device ran out of memory at {batch_tokens} tokens a step. "
            f"Set training.batch_tokens={max(batch_tokens // 2, 1)}, or lower model.max_length "
            "or model.size."
        ) from None
