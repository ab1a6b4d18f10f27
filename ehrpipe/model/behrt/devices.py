"""Chooses the device, and holds what differs between the CPU and a GPU."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ehrpipe.config.model import ModelSettings
from ehrpipe.errors import UsageError
from ehrpipe.tensors.windows import WindowRule
from ehrpipe.threads import one_ahead

Item = TypeVar("Item")

_attention_backends = threading.RLock()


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


def window_rule(settings: ModelSettings, device: torch.device) -> WindowRule:
    """A GPU picks kernels and reuses memory by shape. A CPU would only pay for the padding."""
    return replace(settings.window, few_shapes=device.type != "cpu")


def full_batch_tokens(settings: ModelSettings, device: torch.device) -> int:
    """The slots of the largest batch that is made by default.

    A step launches the same kernels whatever its size, so a GPU needs a large batch to be busy.
    Memory grows with the model's width, and that of the attention mask with the window's length.
    """
    if device.type == "cpu":
        return 4096
    return 65_536 if settings.dimensions.width <= 128 and settings.max_length <= 512 else 32_768


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """cuDNN builds a plan for each new shape, and torch's other attention kernels need none.

    The backward pass follows the forward one's choice. The switch is the whole process's, so it is
    put back, under a lock: two threads that overlapped would leave it off.
    """
    if device.type == "cpu":
        yield
        return
    with _attention_backends:
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def mixed_precision(device: torch.device) -> torch.autocast:
    """bf16 on a GPU that has it in hardware, else float32."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, dtype=torch.bfloat16 if native else None, enabled=native)


def seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def prefetched(items: Iterable[Item], device: torch.device) -> Iterator[Item]:
    """For a GPU, a thread builds and pins the next item meanwhile. A CPU has no core to spare."""
    if device.type == "cpu":
        return iter(items)
    return one_ahead(_pinned_for(device, items) if device.type == "cuda" else items)


def _pinned_for(device: torch.device, items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        # A new thread starts on GPU 0, where each process under torchrun would take up memory.
        with torch.cuda.device(device):
            pinned = _pinned(item)
        yield pinned


def _pinned(item: Any) -> Any:
    """Tensors and batches are pinned, also inside tuples. Anything else stays as it is."""
    if isinstance(item, tuple):
        return getattr(item, "_make", tuple)(map(_pinned, item))
    return item.pin_memory() if hasattr(item, "pin_memory") else item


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
