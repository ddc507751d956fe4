"""A fake CUDA or MPS device, so that the script's branches for those run on a CPU.

Tensors stay on the CPU, and each storage records its simulated device. The fake device raises
where the real device would. It does not simulate kernels, speed, CUDA graphs or NCCL.
"""

import time
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
CROSS_DEVICE_OPERATIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
SYNCHRONIZING_OPERATIONS = {"item", "tolist", "__bool__", "__int__", "__float__", "__format__"}


def get_fake_device(tensor):
    return getattr(tensor.untyped_storage(), "fake_device", CPU)


def find_tensors(*values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def round_to_tf32(x):
    """Round to ten mantissa bits, with the gradient of the unrounded value."""
    rounded = ((x.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return x + (rounded - x.detach())


class FakeDeviceMode(TorchFunctionMode):
    def __init__(self, device_type, monkeypatch):
        super().__init__()
        self.device_type = device_type
        self.monkeypatch = monkeypatch
        self.device_count = 2 if device_type == "cuda" else 1
        self.current_index = 0
        self.error = None  # what every operation raises
        self.pending_devices = set()  # devices with unsynchronized operations
        self.pending_at_clock_reads = []
        self.used_devices = set()
        self.patch_torch()

    def patch_torch(self):
        patch, module = self.monkeypatch.setattr, getattr(torch, self.device_type)
        real_autocast = torch.autocast

        def autocast(device_type, dtype, enabled):
            return real_autocast("cpu", dtype, enabled=enabled and device_type == self.device_type)

        patch(torch, "autocast", autocast)
        patch(torch.cuda, "is_available", lambda: self.device_type == "cuda")
        patch(torch.backends.mps, "is_available", lambda: self.device_type == "mps")
        patch(torch.cuda, "is_bf16_supported", lambda including_emulation=True: True)
        patch(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch(
            torch.cuda,
            "set_device",
            lambda name: setattr(self, "current_index", self.resolve_device(name).index),
        )
        patch(torch.accelerator, "current_accelerator", lambda **_: torch.device(self.device_type))
        patch(torch.accelerator, "device_count", lambda: self.device_count)
        patch(torch.accelerator, "current_stream", lambda: SimpleNamespace(is_capturing=bool))
        patch(
            module,
            "synchronize",
            lambda: self.pending_devices.discard(self.resolve_device(self.device_type)),
        )

    def patch_clock(self, script):
        def perf_counter():
            self.pending_at_clock_reads.append(bool(self.pending_devices))
            return time.perf_counter()

        clock = SimpleNamespace(perf_counter=perf_counter, monotonic=time.monotonic)
        self.monkeypatch.setattr(script, "time", clock)

    def resolve_device(self, device):
        device = torch.device(device)
        if device.type in ("cpu", "meta"):
            return device
        index = self.current_index if device.index is None else device.index
        if device.type != self.device_type or index >= self.device_count:
            raise RuntimeError("invalid device ordinal")
        return torch.device(self.device_type, index)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self.get_attribute(func, args[0])
        if name in ("to", "cpu"):
            return self.move_tensor(args[0], *args[1:] if name == "to" else [CPU], **kwargs)
        if name in CROSS_DEVICE_OPERATIONS or name == "_parse_to":
            return func(*args, **kwargs)

        device = self.get_common_device(name, args, kwargs)
        if kwargs.get("device") is not None:
            device = self.resolve_device(kwargs["device"])
            kwargs["device"] = CPU if device.type == self.device_type else device
        if device.type != self.device_type:
            return func(*args, **kwargs)

        if name == "numpy":
            raise TypeError(f"can't convert {device} device type tensor to numpy")
        if kwargs.get("generator"):
            raise RuntimeError(f"Expected a '{self.device_type}' device type for generator")
        if func is F.linear and self.uses_tf32():
            args = (round_to_tf32(args[0]), round_to_tf32(args[1]), *args[2:])
        if name in SYNCHRONIZING_OPERATIONS:
            self.pending_devices.discard(device)
        return self.assign_device(func(*args, **kwargs), device)

    def uses_tf32(self):
        is_enabled = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return self.device_type == "cuda" and is_enabled and not torch.is_autocast_enabled("cpu")

    def get_attribute(self, func, tensor):
        name, device = func.__self__.__name__, get_fake_device(tensor)
        if device == CPU:
            return func(tensor)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{self.device_type}"
        return device if name == "device" else self.assign_device(func(tensor), device)

    def get_common_device(self, name, args, kwargs):
        """Operands must share a device, except for CPU scalars and indices."""
        operands = find_tensors(args, kwargs)
        if name in ("__getitem__", "__setitem__"):
            operands = [t for t in operands if t is args[0] or get_fake_device(t) != CPU]
        devices = {get_fake_device(t) for t in operands if t.dim() or get_fake_device(t) != CPU}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but got {devices}")
        return devices.pop() if devices else CPU

    def move_tensor(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        source = get_fake_device(tensor)
        target = self.resolve_device(device or source)
        moved = tensor.to(dtype or tensor.dtype, copy=copy or target != source)
        if target != CPU:
            return self.assign_device(moved, target)
        self.pending_devices.discard(source)
        return moved

    def assign_device(self, result, device):
        for tensor in find_tensors(result):
            if self.error:
                raise RuntimeError(self.error)
            if tensor.dtype == torch.float64 and self.device_type == "mps":
                raise TypeError("the MPS framework doesn't support float64")
            tensor.untyped_storage().fake_device = device
            self.pending_devices.add(device)
            self.used_devices.add(str(device))
        return result
