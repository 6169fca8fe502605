"""Probabilities held as a whole part and a small rest, so that `1 - p` keeps its digits.

Φ(9) rounds to 1, and `1 - cdf` then to 0. Held as 1 and -1.1e-19, it loses nothing to sums and multiples with plain
numbers, which is all that torch's cdfs and their users do with it. A split is computed only if something reads it.
"""

from collections.abc import Callable, Sequence
from math import sqrt
from typing import Any

import torch
from torch import Tensor

Parts = tuple[Tensor, Tensor]
_VIEWS = {"expand", "expand_as", "getitem", "reshape", "view", "squeeze", "unsqueeze", "contiguous", "clone", "double"}


class Split:
    """`parts()` sum to `tensor`.

    Every positive latent is an exp, so its split is `weak`: it is read only by 1 - exp, and as 1 + exp by a quotient.
    """

    __slots__ = ("known", "make", "tensor", "version", "weak")

    def __init__(self, tensor: Tensor, make: Callable[[], Parts], weak: bool) -> None:
        self.tensor, self.version, self.make, self.weak = tensor, tensor._version, make, weak
        self.known: Parts | None = None

    def parts(self) -> Parts:
        self.known = self.known or self.make()
        return self.known


def least_probability(dtype: torch.dtype) -> float:
    """What stands for 0 under a logarithm. Its reciprocal, times a count, is still finite."""
    return 1e-300 if dtype == torch.float64 else 1e-30


def _sign(x: Tensor) -> Tensor:
    return 2 * (x > 0).to(x.dtype) - 1


def _symmetric(lower_tail: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Parts]:
    """For a cdf with F(x) = 1 - F(-x)."""
    return lambda x: ((1 + _sign(x)) / 2, -_sign(x) * lower_tail(-_sign(x) * x))


def _switched(test: Tensor, whole: float, rest: Tensor, otherwise: Tensor) -> Parts:
    return whole * test.to(rest.dtype), torch.where(test, rest, otherwise)


def _shares(shares: Tensor, dim: int) -> Parts:
    """The greatest share is 1 less the others."""
    return _switched(shares > 0.5, 1, -torch.where(shares > 0.5, 0, shares).sum(dim, keepdim=True), shares)


SOURCES: dict[str, Callable[..., Parts]] = {
    "sigmoid": _symmetric(torch.sigmoid),
    "expit": _symmetric(torch.sigmoid),
    "ndtr": _symmetric(lambda x: torch.erfc(-x / sqrt(2)) / 2),
    "erf": lambda x: (_sign(x), -_sign(x) * torch.erfc(_sign(x) * x)),
    "gammainc": lambda a, x: _switched(x > a, 1, -torch.igammac(a, x), torch.igamma(a, x)),
    "expm1": lambda x: _switched(x < -1, -1, x.exp(), x.expm1()),
    "exp": lambda x: _switched(x.abs() < 0.5, 1, x.expm1(), x.exp()),
}


class Tails:
    """Follows splits through one run of a model."""

    names = frozenset(
        {*SOURCES, *_VIEWS, "broadcast_tensors", "neg", "mul", "rmul", "div", "truediv", "clamp", "log1p", "logit"}
        | {"add", "radd", "sub", "rsub", "rdiv", "rtruediv", "reciprocal", "where", "softmax", "stack"}
    )

    def __init__(self, nudge: float = 0.0) -> None:
        self.splits: dict[int, Split] = {}
        self.bare: list[Tensor] = []  # the probabilities that came with no split
        self.nudge = nudge  # is added to their complements, to see whether their rounding matters

    def of(self, value: Any) -> Split | None:
        split = self.splits.get(id(value))
        return split if split and split.version == value._version else None

    def keep(self, tensor: Tensor, parts: Callable[[], Parts], weak: bool = False) -> Tensor:
        self.splits[id(tensor)] = Split(tensor, parts, weak)
        return tensor

    def __call__(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """`func(*args, **kwargs)`, whose `name` is among `names`."""
        if name == "clamp" and _guards_a_probability(args, kwargs):
            return self._probability(args[0])
        result = func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # whose tensors keep no version
            return result
        if name == "softmax" and type(dim := kwargs.get("dim", [*args, None][1])) is int:
            return self.keep(result, lambda: _shares(result, dim))
        if kwargs:
            return result
        if name == "where":
            return self._chosen(result, *args) if len(args) == 3 else result
        if name == "stack":
            return self._stacked(result, *args)
        if name in SOURCES:
            return self._source(name, args, result)
        if name == "broadcast_tensors":
            for each, given in zip(result, args, strict=True):
                self._through(self.of(given), each, lambda part, shape=each.shape: part.expand(shape))
            return result
        first, second = self.of(args[0]), self.of(args[1]) if len(args) > 1 else None
        if not (first or second):
            return result
        if name in _VIEWS or name == "neg":
            return self._through(first, result, lambda part: func(part, *args[1:]))
        if name in ("rdiv", "rtruediv", "reciprocal"):
            return self._quotient([*args, 1][1], first, result)
        if name in ("div", "truediv") and second and second.weak:
            return self._quotient(args[0], second, result)
        if name in ("mul", "rmul", "div", "truediv"):
            if first and not first.weak:
                return self._through(first, result, lambda part: func(part, args[1]))
            scales = second and not second.weak and "mul" in name
            return self._through(second, result, lambda part: args[0] * part) if scales else result
        if name in ("log1p", "logit"):
            return self._logarithm(name, first, result) if first and len(args) == 1 else result
        return result if name == "clamp" else self._sum(name, func, args, result)

    def _source(self, name: str, args: Any, result: Tensor) -> Tensor:
        if not all(isinstance(arg, Tensor) and arg.is_floating_point() for arg in args):
            return result
        versions = [arg._version for arg in args]

        def parts() -> Parts:
            intact = versions == [arg._version for arg in args]
            return SOURCES[name](*args) if intact else (torch.zeros_like(result), result)

        if name == "ndtr":  # torch's own is (1 + erf) / 2
            result = torch.add(*parts())
        return self.keep(result, parts, weak=name == "exp")

    def _through(self, split: Split | None, result: Any, linear: Callable[..., Tensor]) -> Any:
        if split is None or result is split.tensor:
            return result
        return self.keep(result, lambda: (linear(split.parts()[0]), linear(split.parts()[1])), split.weak)

    def _sum(self, name: str, func: Callable[..., Any], args: Any, result: Tensor) -> Tensor:
        first, second = self.of(args[0]), self.of(args[1])
        if first and second and not (first.weak or second.weak):
            whole, rest = map(func, first.parts(), second.parts())
        elif first and isinstance(args[1], int | float) and (not first.weak or (name == "rsub" and args[1] == 1)):
            whole, rest = func(first.parts()[0], args[1]), func(first.parts()[1], 0)
        elif first and name in ("add", "radd") and isinstance(args[1], int | float) and args[1] == 1:
            return self.keep(result, lambda: (torch.ones_like(result), args[0]), weak=True)
        else:
            return result
        return self.keep(whole + rest, lambda: (whole, rest))

    def _quotient(self, top: Any, bottom: Split | None, result: Tensor) -> Tensor:
        """A sigmoid written out, as 1 / (1 + exp) or exp / (1 + exp): its complement is (bottom - top) / bottom."""
        if bottom is None or not bottom.weak:
            return result

        def parts() -> Parts:
            whole, rest = bottom.parts()
            beyond = torch.where(rest == top, 0, rest - top)  # or two huge gradients would cancel
            left = torch.where((whole - top).abs() < beyond.abs(), (whole - top) + rest, beyond + whole)
            return _switched((result - 1).abs() < 0.5, 1, -left / bottom.tensor, result)

        return self.keep(result, parts)

    def _chosen(self, result: Tensor, test: Tensor, *branches: Any) -> Tensor:
        splits = [split if split and not split.weak else None for split in map(self.of, branches)]

        def parts() -> Parts:
            yes, no = (split.parts() if split else (each, 0.0) for split, each in zip(splits, branches, strict=True))
            return torch.where(test, yes[0], no[0]).to(result.dtype), torch.where(test, yes[1], no[1])

        return self.keep(result, parts) if any(splits) else result

    def _stacked(self, result: Tensor, tensors: Sequence[Tensor], *dim: int) -> Tensor:
        splits = [split for each in tensors if (split := self.of(each))]
        if len(splits) < len(tensors):
            return result

        def parts() -> Parts:
            wholes, rests = zip(*(split.parts() for split in splits), strict=True)
            return torch.stack(wholes, *dim), torch.stack(rests, *dim)

        return self.keep(result, parts, any(split.weak for split in splits))

    def _logarithm(self, name: str, split: Split, result: Tensor) -> Tensor:
        if split.weak:
            return result
        whole, rest = split.parts()
        if name == "logit":
            return (whole + rest).log() - ((1 - whole) - rest).log()
        rounded = (1 + whole) + rest
        lost = torch.where((whole == 0) & (rest.abs() < 0.5), (rest - (rounded - 1)) / rounded, 0)
        return rounded.log() + lost.detach()

    def _probability(self, chance: Tensor) -> Tensor:
        """Torch keeps a probability an epsilon from 0 and 1, which makes every rarer event equally likely."""
        limits, least, split = torch.finfo(chance.dtype), least_probability(chance.dtype), self.of(chance)
        self.bare += [] if split else [chance]
        nudge = self.nudge  # holding `self` would make a cycle of all the run's tensors

        def parts() -> Parts:
            left = (1 - split.parts()[0]) - split.parts()[1] if split else (1 - chance) + nudge
            return _switched(chance > 0.5, 1, -left.clamp(min=least), chance.clamp(min=least))

        # A constant ceiling would stay in compiled code, which computes in float64.
        below_one = chance.clamp(min=least, max=1) - (chance >= 1).to(chance.dtype) * (limits.eps / 2)
        return below_one if torch.is_inference_mode_enabled() else self.keep(below_one, parts)


def _guards_a_probability(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is the clamp of torch's `clamp_probs`, or of its sigmoid transform."""
    low, high = kwargs.get("min"), kwargs.get("max")
    if not (len(args) == 1 and type(low) is float and type(high) is float and args[0].is_floating_point()):
        return False
    return any(
        high == 1 - limits.eps and low in (limits.eps, limits.tiny)
        for limits in map(torch.finfo, (torch.float32, torch.float64))
    )
