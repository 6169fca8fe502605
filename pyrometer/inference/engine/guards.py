"""Operations that raise for some values, as operations that a trace can hold.

Compiled code cannot raise for one chain, and on a GPU a failed check ends the process. So the check is recorded as
arithmetic, the operation is given harmless values wherever it fails, and that chain's whole result becomes NaN.
"""

import dis
import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

_FROM_ZERO = {"gather", "scatter", "scatter_add", "scatter_reduce"}
_FROM_ZERO |= {"index_select", "index_add", "index_copy", "index_reduce"}
_NLL = {"nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
_ITERATIVE = {"_linalg_eigh", "_linalg_svd", "linalg_lstsq", "linalg_pinv", "linalg_matrix_exp"}
GUARDED = _FROM_ZERO | _NLL | _DIVISIONS | _ITERATIVE | {"index", "index_put", "index_fill", "take", "put"}
GUARDED |= {"embedding", "embedding_dense_backward", "binary_cross_entropy"}
# Their handlers only clean up, explain, or give NaN.
_RERAISING = {"torch", "pyro", "opt_einsum", "pyrometer", "contextlib"}


class Guards:
    """The checks of one trace. Its methods run while the trace is recording."""

    def __init__(self, tracks: Callable[[Tensor], bool], identify: Callable[[Tensor], Any]) -> None:
        self.tracks, self.identify = tracks, identify
        self.faults: list[Tensor] = []
        self.checked: dict[Any, Tensor] = {}

    def forbid(self, wrong: Tensor) -> None:
        self.faults.append(wrong.any())

    def applied(self, output: Tensor) -> Tensor:
        return output.masked_fill(torch.stack(self.faults).any(), torch.nan) if self.faults else output

    def within(self, value: Tensor, low: int, high: int) -> Tensor:
        """`value`, which must lie in [low, high], and has been moved there if it does not."""
        if not self.tracks(value):
            return value
        key = (self.identify(value), low, high)  # a gradient uses its indices again
        if key not in self.checked:
            safe = (value.where(value == value, low) if value.is_floating_point() else value).clamp(low, high)
            self.forbid(safe != value)
            self.checked[key] = safe
        return self.checked[key]

    def harmless(self, name: str, args: dict[str, Any]) -> dict[str, Any]:
        """Replacements for some of an operation's arguments, by their names in its schema."""
        x = next(iter(args.values()))
        if name in _FROM_ZERO or name == "index_fill":
            size = x.shape[args["dim"]] if x.ndim else 1
            if name == "index_fill":  # under vmap, a negative index would fill the chain before
                return {"index": self.within(args["index"], -size, size - 1) % max(size, 1)}
            return {"index": self.within(args["index"], 0, size - 1)}
        if name in ("index", "index_put"):
            return {"indices": self._indices(x, args["indices"])}
        if name in ("take", "put"):
            return {"index": self.within(args["index"], -x.numel(), x.numel() - 1)}
        if name.startswith("embedding"):
            return {"indices": self.within(args["indices"], 0, (args.get("num_weights") or len(x)) - 1)}
        if name in _NLL and self.tracks(args["target"]):
            ignored, classes = args["target"] == args["ignore_index"], args["self"].shape[min(1, args["self"].ndim - 1)]
            target = self.within(args["target"].masked_fill(ignored, 0), 0, classes - 1)
            return {"target": target.masked_fill(ignored, args["ignore_index"])}
        if name == "binary_cross_entropy":
            return {key: self.within(args[key], 0, 1) for key in ("self", "target")}
        if name in _ITERATIVE:  # on NaN or infinity these raise, or never end
            return {key: self._finite(arg) for key, arg in args.items() if isinstance(arg, Tensor) and arg.ndim > 1}
        if name in _DIVISIONS and _is_integer_division(name, args) and self.tracks(args["other"]):
            zero = args["other"] == 0
            self.forbid(zero)
            return {"other": args["other"].masked_fill(zero, 1)}
        return {}

    def _indices(self, x: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
        safe, dim = [], 0
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                dim += index.ndim
            else:
                index = index if index is None else self.within(index, -x.shape[dim], x.shape[dim] - 1)
                dim += 1
            safe.append(index)
        return safe

    def _finite(self, x: Tensor) -> Tensor:
        if not self.tracks(x):
            return x
        wrong = ~(x.abs() < torch.inf)
        self.forbid(wrong)
        return x.masked_fill(wrong, 0)


def _is_integer_division(name: str, args: dict[str, Any]) -> bool:
    if not isinstance(args["other"], Tensor) or (name == "div" and not args.get("rounding_mode")):
        return False
    return not torch.result_type(args["self"], args["other"]).is_floating_point


def may_be_caught(outermost: CodeType) -> bool:
    """Whether a function between here and `outermost` could handle an exception raised now, and go on."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not outermost:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _RERAISING and _handles(frame.f_code):
            return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=256)
def _handles(code: CodeType) -> bool:
    """Whether it has a `try` or a `suppress`. Every `with` is a handler too, which begins in a way of its own."""
    if "suppress" in code.co_names:
        return True
    steps = pairwise(each.opname for each in dis.get_instructions(code)) if code.co_exceptiontable else ()
    return any(first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START" for first, second in steps)
