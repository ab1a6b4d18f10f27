"""Chooses the device, and holds what differs between the CPU and a GPU."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ehrpipe.config.model import ModelSettings
from ehrpipe.errors import UsageError
from ehrpipe.tensors.batch import Inputs, send
from ehrpipe.tensors.windows import WindowRule
from ehrpipe.threads import one_ahead

logger = logging.getLogger(__name__)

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
    width = settings.dimensions.width
    slots = 65_536 if width <= 128 and settings.max_length <= 512 else 32_768
    return slots // 2 if settings.encoder == "steps" else slots  # a step is several tokens


def without_cudnn_attention(device: torch.device) -> AbstractContextManager[None]:
    """cuDNN builds a plan for each new shape, and torch's other attention kernels need none."""
    is_needless = device.type == "cpu" or torch.compiler.is_compiling()  # `_compiled` has done it
    return nullcontext() if is_needless else _cudnn_attention_off()


@contextmanager
def _cudnn_attention_off() -> Iterator[None]:
    """The backward pass follows the forward one's choice. The switch is the whole process's, so it
    is put back, under a lock: two threads that overlapped would leave it off."""
    with _attention_backends:
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def mixed_precision(device: torch.device) -> torch.autocast:
    """On a GPU. On a CPU it would slow the many small operations down."""
    native = device.type == "cuda" and has_bf16(device)
    return torch.autocast(device.type, dtype=torch.bfloat16 if native else None, enabled=native)


def cpu_products_in_bf16(vectors: Tensor, *, wanted: bool) -> AbstractContextManager[Any]:
    """For training, where it makes large products four times as fast. Scoring is in float32."""
    is_faster = wanted and vectors.is_cpu and has_bf16(vectors.device)
    return torch.autocast("cpu") if is_faster else nullcontext()


def compiled(loss: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """On a GPU a small network's time goes in launching kernels, which compiling fuses.

    Judging takes few batches, so it is not worth compiling again.
    """
    return _compiled(loss) if device.type == "cuda" and torch.is_grad_enabled() else loss


@cache
def _compiled(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An image may lack Triton, or the C compiler that it needs."""
    from torch._dynamo.exc import TorchDynamoException

    in_use = torch.compile(loss)

    def call(*arguments: Any) -> Tensor:
        nonlocal in_use
        try:
            with _cudnn_attention_off():
                return in_use(*arguments)
        except TorchDynamoException:
            logger.info("torch.compile does not work here, so training goes on without it")
            in_use = loss
            return loss(*arguments)

    return call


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
    return _each_tensor(item, lambda tensor: tensor.pin_memory())


def moved(item: Item, device: torch.device) -> Item:
    return cast(Item, _each_tensor(item, lambda tensor: send(tensor, device)))


def _each_tensor(item: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Also those in batches and tuples. Anything else stays as it is."""
    if isinstance(item, tuple):
        return getattr(item, "_make", tuple)(_each_tensor(part, change) for part in item)
    if isinstance(item, Inputs):
        return item.map(change)
    return change(item) if isinstance(item, Tensor) else item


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
