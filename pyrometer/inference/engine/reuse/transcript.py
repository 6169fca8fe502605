"""All that a function asks of torch in one run, short of its tensors' values."""

import marshal
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from types import BuiltinFunctionType, EllipsisType, FunctionType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from pyrometer.inference.engine.escapes import BACKWARD
from pyrometer.inference.engine.guards import may_be_caught
from pyrometer.inference.engine.tracer import Recorder, storage_key

_LITERALS = {int, float, bool, str, NoneType, EllipsisType}
_NAMED = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_QUERIES = {"shape", "dtype", "ndim", "device", "is_cpu", "requires_grad", "_version", "size", "dim", "numel"}
# These never raise for their values in floating point, so it does not matter who might catch them.
_HARMLESS = {"add", "radd", "sub", "rsub", "mul", "rmul", "neg", "pow", "exp", "log", "sqrt", "tanh", "sigmoid"}
_HARMLESS |= {"stack", "unbind", "reshape", "permute", "expand", "broadcast_tensors", "tensor", "as_tensor"}


class Opaque(Exception):
    """The function does something that its transcript does not show."""


class Transcript(TorchFunctionMode):
    """Two runs with the same `digest` made the same calls, with the same plain numbers, on tensors of the same layouts.

    So whatever Python did in between, they have the same trace, but for the values of its constants. `tensors` are
    all that the calls took or gave, in order of appearance. `is_opaque`: a call could not be written down.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.lines: list[Any] = []
        self.is_opaque = self.is_between_calls = False
        self._numbers: dict[int, int] = {}
        self._storages: dict[int, int] = {}

    def run(self, fn: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            self.lines.append(self._written(inputs))
        self.is_between_calls = True
        try:
            with self:
                result = fn(*inputs)
        finally:
            self.is_between_calls = False
        self.lines.append(self._numbers.get(id(result)))
        return result

    def digest(self) -> str:
        return sha256(marshal.dumps(self.lines, 2)).hexdigest()  # later versions also write which objects are shared

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, bare = _names(func)
        if bare in _QUERIES or self.is_opaque:
            return func(*args, **kwargs) if kwargs else func(*args)
        self.is_between_calls, self.is_opaque = False, True  # and so it stays, if the call raises
        result = func(*args, **kwargs) if kwargs else func(*args)
        self.is_between_calls, self.is_opaque = True, False
        try:
            with torch._C.DisableTorchFunction():
                self._note(func, name, bare, args, kwargs, result)
        except (Opaque, RuntimeError):  # a sparse tensor has no strides
            self.is_opaque = True
        return result

    def _note(self, func: Any, name: str, bare: str, args: Any, kwargs: Any, result: Any) -> None:
        if not name:
            raise Opaque
        if bare in ("tensor", "as_tensor") and args and isinstance(args[0], int | float | np.ndarray | np.generic):
            args = args[1:]  # data, which the result holds
        line = [name, self._written(args), torch.is_grad_enabled()]
        if kwargs:
            line.append(self._written(list(kwargs.items())))
        if func in BACKWARD:
            line.append([type(m).__name__ for m in _get_current_dispatch_mode_stack() if not isinstance(m, Recorder)])
        elif bare not in _HARMLESS and not (bare == "getitem" and type(args[1]) is int):
            line.append(may_be_caught(Transcript.run.__code__))
        for each in result if isinstance(result, tuple | list) else (result,):
            if isinstance(each, Tensor):
                line.append(self._numbers.get(id(each)) or self._met(each))
        self.lines.append(line)

    def _written(self, values: Sequence[Any]) -> list[Any]:
        """A tensor that has been met is written as its number, and a plain value in a tuple."""
        numbers = self._numbers
        return [numbers.get(id(each)) or ((each,) if type(each) in _LITERALS else self._other(each)) for each in values]

    def _other(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # which no call gave, so it is data
            storage = self._storages.setdefault(storage_key(value), len(self._storages))
            return [*self._met(value), storage, value.untyped_storage().nbytes(), value.is_leaf, str(value.device)]
        if isinstance(value, tuple | list):
            return [isinstance(value, tuple), self._written(value)]
        if isinstance(value, slice):
            return ["slice", self._written((value.start, value.stop, value.step))]
        if isinstance(value, (*_NAMED, np.number, np.bool_)):
            return repr(value) if isinstance(value, _NAMED) else [value.dtype.str, value.tobytes()]
        raise Opaque

    def _met(self, tensor: Tensor) -> tuple[Any, ...]:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            raise Opaque
        self.tensors.append(tensor)
        self._numbers[id(tensor)] = len(self.tensors)
        return *tensor.shape, *tensor.stride(), tensor.storage_offset(), _dtype(tensor.dtype), tensor.requires_grad


_dtype = cache(str)


@cache
def _names(func: Any) -> tuple[str, str]:
    """Its full name, which is empty unless it is torch's own; and its bare one."""
    owner = getattr(func, "__self__", None)
    if getattr(func, "__name__", "") in ("__get__", "__set__"):
        attribute = getattr(owner, "__name__", "")
        return attribute and f"{attribute}.{func.__name__}", attribute if func.__name__ == "__get__" else ""
    home = func.__module__ if isinstance(func, FunctionType | BuiltinFunctionType) else None
    home = home or getattr(getattr(func, "__objclass__", None), "__module__", "")
    if home.partition(".")[0] != "torch":
        return "", ""
    return f"{home}.{func.__qualname__}", func.__name__.strip("_") if func.__name__.endswith("__") else func.__name__
