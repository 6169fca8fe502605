"""A stand-in for a GPU. It computes on the CPU, marks the storages that would be on "cuda", and refuses what CUDA does.

It finds tensors on the wrong device, and work that a CUDA graph cannot hold. It says nothing of kernels or of speed.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _functorch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from pyrometer.inference.engine.tracer import Interceptor

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
MIXED = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! ({})"
WHERE = {"device": GPU, "is_cuda": True, "is_cpu": False}
PLACELESS = {"_parse_to", "shape", "ndim", "dtype", "dim", "size", "stride", "storage_offset", "as_strided", "expand"}
MOVES = {"to", "cpu", "cuda", "type_as"}
MAY_MIX = {"copy_", "__set__", "broadcast_tensors", "expand_as", "view_as", "_has_compatible_shallow_copy_type", "grad"}
INDEXING = {"__getitem__", "__setitem__", "index", "index_put", "index_put_"}
NO_CPU_SCALARS = {"cat", "stack", "einsum", "matmul", "gather", "index_select", "clamp", "lerp", "isclose", "equal"}
READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__"}
WAITING_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}


def storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value if not isinstance(item, int) for tensor in tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def asked_for(func, name, args, kwargs):
    """The device that a call names, if any."""
    if isinstance(func, torch._ops.OpOverload):  # a trace has recorded where the stand-in really computes
        return None
    if name in ("cpu", "cuda"):
        return name
    named = [each for each in args if name == "to" and isinstance(each, str | torch.device)]
    default = _device.CURRENT_DEVICE if func in _device._device_constructors() else None
    return named[0] if named else kwargs.get("device") or default


class Placement(TorchFunctionMode):
    """Follows each tensor's device. While `may_wait` is off, the host may not wait for the GPU or copy to it."""

    may_wait = True

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__.split(".")[0]
        name = getattr(func.__self__, "__name__", name) if name == "__get__" else name
        if name in PLACELESS:
            return func(*args, **kwargs)
        with DisableTorchFunction():
            given = tensors([*args, *kwargs.values()])
            held = [storage(each) for each in given]
        places = [hasattr(each, "on_gpu") for each in held]
        if name in WHERE and any(places):
            return WHERE[name]
        asked = asked_for(func, name, args, kwargs)
        if name in MOVES:
            args = [CPU if isinstance(each, str | torch.device) else each for each in args]
            func = Tensor.cpu if name == "cuda" else func
        if asked and (name not in MOVES or "device" in kwargs):
            kwargs["device"] = CPU
        gpu = torch.device(asked).type == "cuda" if asked else places[-1] if name in MOVES else any(places)
        moving = name in MOVES or name in ("tensor", "as_tensor", "new_tensor")
        crossing = moving and gpu != (places[0] if isinstance(args[0], Tensor) and name != "new_tensor" else False)
        if not moving and name not in MAY_MIX and any(places):
            self._require_one_device(name, given, places, kwargs)
        if gpu and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        masked = name in INDEXING and any(each.dtype == torch.bool for each in tensors(args[1]))
        if not self.may_wait and (crossing or masked or len(set(places)) > 1 or name in READS):
            raise RuntimeError(f"called a synchronizing CUDA operation ({name})")
        result = func(*args, **kwargs)
        result = result.clone() if crossing else result
        with DisableTorchFunction():
            for each in tensors(result) if gpu else ():
                if not any(storage(each) is old for old in held):  # a view stays where its base is
                    storage(each).on_gpu = True
        return result

    def _require_one_device(self, name, given, places, kwargs):
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name == "matmul" and not given[0].is_floating_point():
            raise RuntimeError('"addmm_cuda" not implemented for integers')
        strays = [each for each, there in zip(given, places, strict=True) if not there and not each.is_sparse]
        if name in INDEXING:
            strays = [each for each in strays if each.is_floating_point() and name != "__setitem__" and each.ndim]
            strays += [] if places[0] else given[:1]
        elif name not in NO_CPU_SCALARS and (places[0] or not (name.endswith("_") and not name.endswith("__"))):
            strays = [each for each in strays if each.ndim]
        if strays:
            raise RuntimeError(MIXED.format(name))


class Graph(Interceptor):
    """Like a CUDA graph, it runs the captured kernels again on the very same memory, and none of the Python."""

    def capture_begin(self, **_):
        self.kernels = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        assert self.kernels, "The CUDA Graph is empty"

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in WAITING_OPS or torch.Tag.nondeterministic_seeded in op.tags:
            raise RuntimeError(f"operation not permitted when stream is capturing ({op})")
        result = op(*args, **kwargs or {})
        if not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            self.kernels.append((op, args, kwargs or {}, [] if op._schema.is_mutable else tensors(result)))
        return result

    def replay(self):
        with DisableTorchFunction():
            for op, args, kwargs, outputs in self.kernels:
                for output, value in zip(outputs, tensors(op(*args, **kwargs)), strict=False):
                    output.copy_(value)


@contextmanager
def standin_gpu():
    """Inside, torch has one GPU. It draws from the CPU's generator."""
    placement, stream = Placement(), SimpleNamespace(wait_stream=lambda _: None)
    fakes = {
        "device_count": lambda: 1,
        "device": lambda _: nullcontext(),
        "manual_seed": lambda seed: None,
        "get_rng_state": lambda device: None,
        "set_rng_state": lambda state, device: None,
        "Stream": lambda *_: stream,
        "current_stream": lambda *_: stream,
        "stream": lambda _: nullcontext(),
        "CUDAGraph": Graph,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: setattr(placement, "may_wait", not mode),
    }
    with patch.multiple(torch.cuda, **fakes), patch("torch.backends.cudnn.is_acceptable", lambda _: False), placement:
        yield
