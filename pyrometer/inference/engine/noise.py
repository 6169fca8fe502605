"""Randomness as an input: every draw is made from two streams, one normal and one uniform.

A function run under `Noise` is pure, so it can be traced, and its tiers can be compared on the same draws.
"""

from collections.abc import Callable, Collection, Sequence
from math import pi, prod
from typing import Any

import torch
from torch import Tensor

from pyrometer.inference.engine.compiler.random import drawn
from pyrometer.inference.engine.counts import count
from pyrometer.inference.engine.schemas import materialised, schema_of
from pyrometer.inference.engine.seeding import marked, own_state
from pyrometer.inference.engine.tracer import Interceptor, repeating

_BLOCK = 1 << 14  # random numbers are drawn this many at a time, to spread the cost of the call
_GAMMA_TRIES = 6  # each is accepted at least 95% of the time, so all six fail once in 60 million


class Noise(Interceptor):
    """Serves draws from the given streams. Without streams it draws afresh, and only counts.

    Draws are numbered as they come. Those in `seeded` are the same at every run, and are left to torch.
    """

    def __init__(self, streams: Sequence[Tensor] = (), seeded: Collection[int] = ()) -> None:
        super().__init__()
        self.streams, self.seeded = streams, seeded
        self.counts, self.draws = [0, 0], 0

    def normal(self, like: Tensor) -> Tensor:
        return self._take(0, torch.randn, like).to(like.dtype)

    def uniform(self, like: Tensor) -> Tensor:
        """In float64, since rounding to float32 could give exactly 1."""
        return self._take(1, torch.rand, like)

    def _take(self, stream: int, draw: Callable[..., Tensor], like: Tensor) -> Tensor:
        start = self.counts[stream]
        self.counts[stream] += prod(like.shape)
        if not self.streams:
            return draw(like.shape, dtype=torch.float64, device=like.device)
        return self.streams[stream][start : self.counts[stream]].reshape(like.shape).clone()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not schema_of(op).is_random:
            return op(*materialised(op, args), **kwargs)
        self.draws += 1
        if self._is_seeded(op, args, kwargs):
            with repeating():
                return op(*args, **kwargs)
        name, ordered = op.overloadpacket.__name__, schema_of(op).ordered(args, kwargs)
        if name in ("rand", "randn"):
            options = {key: kwargs.get(key) for key in ("dtype", "device")}
            ordered = [torch.empty(args[0], **options)]
        value = self._draw(name, *ordered)
        if value is None:
            return op(*args, **kwargs)
        return args[0].copy_(value) if name.endswith("_") else value

    def _is_seeded(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        return self.draws in self.seeded

    def _draw(self, name: str, first: Any, second: Any = None, third: Any = None, *_: Any) -> Tensor | None:
        match name:
            case "randn" | "randn_like":
                return self.normal(first)
            case "rand" | "rand_like":
                return self.uniform(first).to(first.dtype)
            case "normal_":
                return second + third * self.normal(first)
            case "normal" if isinstance(first, Tensor) and isinstance(second, Tensor):
                return first + second * self.normal(first + second)
            case "uniform_":
                return second + (third - second) * self.uniform(first)
            case "exponential_":
                return -torch.log1p(-self.uniform(first)) / second
            case "cauchy_":
                return second + third * torch.tan(pi * (self.uniform(first) - 0.5))
            case "bernoulli" | "bernoulli_":
                chance = second if isinstance(second, Tensor | float) else first
                return (self.uniform(first) < chance).to(first.dtype)
            case "multinomial" if second == 1 or third:  # the first of independent exponential clocks to ring
                rates = first[..., None, :].expand(*first.shape[:-1], second, -1)
                return (rates / -torch.log1p(-self.uniform(rates))).argmax(-1)
            case "poisson" | "binomial":
                return count(self.uniform(first.new_empty(())), first, second if name == "binomial" else None)
            case "_standard_gamma":
                return self._log_gamma(first).exp().to(first.dtype).clamp(min=torch.finfo(first.dtype).tiny)
            case "_sample_dirichlet":
                limits = torch.finfo(first.dtype)
                return self._log_gamma(first).softmax(-1).to(first.dtype).clamp(limits.tiny, 1 - limits.eps)
        return None

    def _log_gamma(self, shape: Tensor) -> Tensor:
        """The log of a Gamma(shape, 1) draw, by Marsaglia and Tsang (2000) with a fixed number of tries."""
        d = shape + 2 / 3
        accepted = torch.ones_like(d)
        for _ in range(_GAMMA_TRIES):
            x = self.normal(d)
            v = (1 + x / (9 * d).sqrt()) ** 3
            accepted = torch.where(self.uniform(d).log() < x * x / 2 + d * (1 - v + v.log()), v, accepted)
        return (d * accepted).log() + self.uniform(d).log() / shape


class _Prototype(Noise):
    """Notes the generator's state at each draw that is not from the global stream."""

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[int, bytes] = {}

    def _is_seeded(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        generator = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)), None)
        if state := own_state(generator):
            self.states[self.draws] = state
        return bool(state)


def surveyed(run: Callable[[], object]) -> tuple[list[int], set[int]]:
    """How much of each stream `run` takes, and which of its draws start from the same state at every run."""
    with marked(), _Prototype() as first:
        run()
    if not first.states:
        return first.counts, set()
    with marked(), _Prototype() as second:
        run()
    seeded = {number for number, state in first.states.items() if second.states.get(number) == state}
    with marked(), Noise(seeded=seeded) as counter:
        run()
    return counter.counts, seeded


class Block:
    """Both streams for a number of calls, each shaped (calls, count, chains)."""

    def __init__(self, normal: Tensor, uniform: Tensor) -> None:
        self.normal, self.uniform, self.numbers = normal, uniform, iter(range(len(normal)))


class Supply:
    """The streams for each call of a function that takes `counts` normal and uniform draws a chain.

    For a compiled function, which is `native`, long streams are made in machine code too.
    """

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts, self.mirrored, self.native = counts, False, False
        self.blocks: dict[int, Block] = {}

    def take(self, chains: int, device: torch.device) -> tuple[Tensor, Tensor]:
        block, number = self.next(chains, device)
        return block.normal[number], block.uniform[number]

    def next(self, chains: int, device: torch.device) -> tuple[Block, int]:
        """A block, and the number of its first unused call."""
        number = next(self.blocks[chains].numbers, None) if chains in self.blocks else None
        if number is None:
            calls = min(256, 1 + _BLOCK // (chains * sum(self.counts)))
            shapes = [(calls, count, chains) for count in self.counts]
            if self.native and chains * sum(self.counts) > _BLOCK:
                normal, uniform = (
                    flat.view(shape) for flat, shape in zip(drawn(*map(prod, shapes)), shapes, strict=True)
                )
            else:  # normal draws are four times cheaper in float32, whose resolution is ample for them
                normal = torch.randn(shapes[0], dtype=torch.float32, device=device).double()
                uniform = torch.rand(shapes[1], dtype=torch.float64, device=device)
            if self.mirrored:
                normal[..., 1::2], uniform[..., 1::2] = -normal[..., ::2], 1 - uniform[..., ::2]
            self.blocks[chains] = Block(normal, uniform)
            number = next(self.blocks[chains].numbers)
        return self.blocks[chains], number
