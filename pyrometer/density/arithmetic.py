"""How a model's numbers are computed, on every tier alike: in float64, and with probabilities' tails kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrometer.density.tails import SOURCES, Tails
from pyrometer.density.twins import Twins

Widening = Literal["none", "mixed", "all"]
_UNTOUCHED = {"get", "set", "size", "dim", "len", "numel", "requires_grad", "grad", "backward", "is_floating_point"}
_PLAIN = {int, float, bool, slice, type(None), torch.Size, torch.dtype}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
_PRODUCTS = {"matmul", "rmatmul", "mm", "mv", "bmm", "dot", "inner", "linear", "einsum", "tensordot"}
_BLANKS = {"zeros", "ones", "empty", "full", "float"}  # through which a latent could pass into float32
_NETWORKS = ("conv1d", "conv2d", "conv3d", "conv_transpose", "lstm", "gru", "rnn_", "attention")


class Arithmetic(TorchFunctionMode):
    """Runs a model as it is written, but for rounding.

    widening: which float32 tensors become float64. With "mixed", those that meet a float64 one, such as a latent.
        What the model computes from its data alone stays as it is, so that `dose == 0.1` still holds.
    absorbing: 0 × ∞ is 0, as in 0 × log 0.
    """

    def __init__(self, widening: Widening = "none", absorbing: bool = False, nudge: float = 0.0) -> None:
        super().__init__()
        self.widening, self.absorbing, self.tails = widening, absorbing, Tails(nudge)
        self.twins = Twins()  # which is entered only where it would pay

    @contextmanager
    def densities(self) -> Iterator[None]:
        """For `log_prob`, where constants are widened too: the square of a float32 scale can overflow."""
        before = self.widening
        self.widening = "none" if before == "none" else "all"
        try:
            with self:
                yield
        finally:
            self.widening = before

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, in_place, notable) = kwargs or {}, _named(getattr(func, "__name__", ""))
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        # Most calls need nothing, and a long loop makes thousands.
        if not (notable or self.absorbing) and self._are_plain(args) and not (kwargs and _dtypes(kwargs.values())):
            return func(*args, **kwargs)
        if in_place:
            if self.widening != "none" and args and getattr(args[0], "dtype", None) in (torch.float32, torch.float64):
                args = _cast(args, args[0].dtype, (torch.float32, torch.float64))
            return func(*args, **kwargs)
        if self.widening != "none" and "out" not in kwargs:
            args, kwargs = self._widened(name, args, kwargs)
        result = self.tails(name, func, args, kwargs) if name in Tails.names else func(*args, **kwargs)
        if self.widening == "all" and name in _BLANKS and getattr(result, "dtype", None) is torch.float32:
            return args[0] if name == "float" and args[0].is_floating_point() else result.double()
        if self.absorbing and name in ("mul", "rmul") and isinstance(result, Tensor) and result.is_floating_point():
            left, right = (torch.as_tensor(each, device=result.device).isnan() for each in args)
            return torch.where(result.isnan() & ~(left | right), 0, result)
        return result

    def _are_plain(self, args: Any) -> bool:
        """Whether none is in float32 or has a split."""
        for arg in args:
            if type(arg) in _PLAIN:
                continue
            if isinstance(arg, Tensor):
                if arg.dtype is torch.float32 or id(arg) in self.tails.splits:
                    return False
            elif not (isinstance(arg, (tuple, list)) and self._are_plain(arg)):
                return False
        return True

    def _widened(self, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        dtypes = _dtypes(args) | _dtypes(kwargs.values()) if kwargs else _dtypes(args)
        narrow = (
            dtypes - {torch.float64, torch.complex64, torch.complex128}
            if name in _PRODUCTS
            else dtypes & {torch.float32}
        )
        if not narrow or not (torch.float64 in dtypes or self.widening == "all"):
            return args, kwargs
        if self.widening == "mixed" and any(kind in name for kind in _NETWORKS):
            raise RuntimeError(f"{name} is much slower in float64")
        values = _cast(tuple(kwargs.values()), torch.float64, narrow)
        return _cast(args, torch.float64, narrow), dict(zip(kwargs, values, strict=True))


class Noted(Messenger):
    """Hands each site the arithmetic of its run, in which its density is then computed."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.arithmetic = arithmetic

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        site["infer"] = site["infer"] | {"arithmetic": self.arithmetic}


@cache
def _named(full: str) -> tuple[str, bool, bool]:
    """An operation's bare name, whether it works in place, and whether it matters even with no float32 and no split."""
    name = full.strip("_").removeprefix("special_")
    in_place = full in _IN_PLACE or (full.endswith("_") and not full.endswith("__"))
    return name, in_place, name in _BLANKS or name in SOURCES or name in _PRODUCTS or name in ("softmax", "clamp")


def _dtypes(values: Any) -> set[torch.dtype]:
    found = set()
    for value in values:
        if isinstance(value, Tensor):
            found.add(value.dtype)
        elif type(value) in (list, tuple):
            found |= _dtypes(value)
    return found


def _cast(value: Any, dtype: torch.dtype, sources: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in sources else value
    return type(value)(_cast(item, dtype, sources) for item in value) if type(value) in (list, tuple) else value
