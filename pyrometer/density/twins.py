"""Tensors that are equal because they were computed alike: value numbering, over one run of a model.

Each step of a hidden Markov model looks up and normalises the same table again. If its first copy stands for them
all, the gradient goes back through that work once. The run itself is not changed.
"""

from collections.abc import Callable, Hashable
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ROOTS = {"arange", "tensor"}  # an enumerated site's support starts as an arange
_PURE = {"__getitem__", "view", "reshape", "expand", "squeeze", "unsqueeze", "transpose", "broadcast_tensors", "to"}
_PURE |= {"add", "sub", "__rsub__", "mul", "div", "sum", "exp", "log", "sigmoid", "softmax", "logsumexp", "long"}
_PURE |= _ROOTS
_PLAIN = {int, bool, NoneType, EllipsisType, torch.Size, torch.dtype, torch.device}


class _Twin(NamedTuple):
    """It holds until either is changed in place."""

    tensor: Tensor
    first: Tensor
    versions: tuple[int, int]


class _Unknown(Exception):
    pass


class Twins(TorchFunctionMode):
    """Follows what is computed from ranges and plain numbers, while gradients are on."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: dict[int, _Twin] = {}
        self._firsts: dict[Hashable, list[tuple[Tensor, int]]] = {}
        self._held: list[Tensor] = []  # which keeps their ids their own
        self._is_rooted = False

    def first(self, tensor: Tensor) -> Tensor:
        """The first tensor that was computed as this one was."""
        twin = self._twins.get(id(tensor))
        if twin is None or twin.first is tensor or twin.versions != (tensor._version, twin.first._version):
            return tensor
        return twin.first if twin.first.requires_grad == tensor.requires_grad else tensor

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        name = getattr(func, "__name__", "")
        if name in _PURE and torch.is_grad_enabled() and not (kwargs and kwargs.keys() & {"out", "requires_grad"}):
            self._is_rooted = name in _ROOTS
            try:
                key = func, self._key(args), *[(name, self._key(each)) for name, each in (kwargs or {}).items()]
            except (_Unknown, RuntimeError):  # a tensor from inference mode keeps no version
                return result
            if self._is_rooted:
                self._note(key, result if isinstance(result, tuple) else (result,))
        return result

    def _note(self, key: Hashable, results: tuple[Tensor, ...]) -> None:
        firsts = self._firsts.setdefault(key, [(each, each._version) for each in results])
        for each, (first, version) in zip(results, firsts, strict=True):
            self._twins.setdefault(id(each), _Twin(each, first, (each._version, version)))

    def _key(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind in _PLAIN or kind is float:
            return kind, value.hex() if kind is float else value
        if kind is tuple or kind is list:
            return kind, *map(self._key, value)
        if kind is slice:
            return kind, self._key((value.start, value.stop, value.step))
        if kind is not Tensor and kind is not torch.nn.Parameter:
            raise _Unknown
        self._is_rooted |= id(value) in self._twins
        self._held.append(first := self.first(value))
        return id(first), first._version
