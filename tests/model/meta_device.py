"""torch's `meta` device as a stand-in for a GPU. Its tensors have shapes and no values.

An operation whose shape depends on values, such as `nonzero`, fails there by itself.
"""

from contextlib import contextmanager
from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")
aten = torch.ops.aten


class StandInGpu(TorchDispatchMode):
    """Refuses an operation on two devices, and counts the times that the host waits for a value."""

    def __init__(self):
        super().__init__()
        self.read_backs = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return operation(*args, **kwargs)
        if operation is aten._local_scalar_dense.default:
            self.read_backs += 1
            return 1
        if operation in (aten._to_copy.default, aten.to.dtype_layout, aten.to.device):
            target = args[1] if operation is aten.to.device else kwargs.get("device", META)
            if target.type == "cpu":
                self.read_backs += 1
                return torch.ones(args[0].shape, dtype=args[0].dtype)
        is_upload = operation is aten.copy_.default and args[0].is_meta
        # CUDA takes a host tensor of no dimensions as a plain number.
        on_host = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
        assert is_upload or not on_host, f"{operation} was given a tensor that is on the host"
        return operation(*args, **kwargs)


@contextmanager
def stand_in_gpu():
    """Every device that the product chooses is `meta`, and torch takes it for one like CUDA."""
    autocast, is_autocast_enabled = torch.autocast, torch.is_autocast_enabled
    with pytest.MonkeyPatch.context() as patch, StandInGpu() as gpu:
        for module in ("ehrpipe.model.behrt.survival", "ehrpipe.model.behrt.predictor"):
            patch.setattr(f"{module}.choose_device", lambda _: META)
        # `meta` has no autocast. tests/model/gpu_checks.py tries bf16.
        patch.setattr(torch, "autocast", lambda _, **options: autocast("cpu", **options))
        patch.setattr(torch, "is_autocast_enabled", lambda *_: is_autocast_enabled("cpu"))
        patch.setattr(
            import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda _: None
        )
        patch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: True)
        patch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda _: True)
        yield gpu
