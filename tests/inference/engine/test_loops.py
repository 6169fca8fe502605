"""A rolled loop gives what the unrolled one and torch give, and its code does not grow with its length."""

import os
from collections.abc import Callable

import pytest
import torch
from torch import Tensor

from pyrometer.inference.engine import Batched
from pyrometer.inference.engine.compiler import Compiled, ir_module, listed
from pyrometer.inference.engine.graph import Graph
from pyrometer.inference.engine.tracer import trace
from tests.inference.engine.recursions import LOOPS, generated

Loop = Callable[[Tensor, Tensor], Tensor]


def series(length: int) -> Tensor:
    return torch.randn(length, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def points(chains: int = 8) -> Tensor:
    return torch.randn(12, chains, dtype=torch.float64, generator=torch.Generator().manual_seed(2)) / 2


def with_gradient(loop: Loop, y: Tensor) -> Callable[[Tensor], Tensor]:
    def both(x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        values = loop(x, y).flatten()
        [gradient] = torch.autograd.grad(values.sin().sum(), x)
        return torch.cat([values, gradient]).detach()

    return both


def traced(loop: Loop, length: int) -> Graph:
    return trace(with_gradient(loop, series(length)), [points()[:, 0].contiguous()], [True])


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("chains", [1, 8])
def test_rolled_is_unrolled_is_torch(loop: Loop, chains: int, monkeypatch: pytest.MonkeyPatch) -> None:
    graph, at = traced(loop, 70), points(chains)
    rolled = listed(graph, chains)
    wanted = torch.stack([with_gradient(loop, series(70))(x) for x in at.T], 1)
    torch.testing.assert_close(Compiled(rolled)([at], chains), wanted, rtol=1e-9, atol=1e-10)
    if chains == 1:
        monkeypatch.setattr(ir_module, "rolled", lambda graph, barred: graph)
        unrolled = listed(graph, chains)
        assert len(unrolled.text) > len(rolled.text)
        torch.testing.assert_close(Compiled(unrolled)([at], chains), wanted, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PYROMETER_LOOPS", 20))))
def test_a_random_loop_is_torchs(seed: int) -> None:
    loop, at = generated(seed), points(2)
    wanted = torch.stack([with_gradient(loop, series(40))(x) for x in at.T], 1)
    torch.testing.assert_close(Compiled(listed(traced(loop, 40), 2))([at], 2), wanted, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("loop", LOOPS)
def test_code_stops_growing(loop: Loop) -> None:
    short, long = (listed(traced(loop, length), 8) for length in (120, 480))
    assert len(long.text) < 2 * len(short.text)
    assert not long.left_to_torch


def test_a_spent_value_gives_up_its_place() -> None:
    def relaxed(length: int) -> Graph:
        y = series(length)

        def run(x: Tensor) -> Tensor:
            for each in y:
                x = (x * each).cos() + x.flip(0) / 2
            return x

        return trace(run, [points()[:, 0].contiguous()], [True])

    assert listed(relaxed(400), 8).arena_size == listed(relaxed(100), 8).arena_size


def test_work_counts_every_step() -> None:
    short, long = (listed(traced(LOOPS[0], length), 8).work for length in (200, 400))
    assert long / short == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("odd", [lambda x: torch.special.i0(x), lambda x: ((x * 4).long() * 3).double() / 9])
def test_a_step_that_cannot_roll_still_compiles(odd: Callable[[Tensor], Tensor]) -> None:
    y = series(50)

    def run(x: Tensor) -> Tensor:
        for each in y:
            x = odd((x * each).cos()).sin() + x / 2
        return x

    batched = Batched(run)
    got = batched(points().T).value
    assert batched.tier == "compiled"
    torch.testing.assert_close(got, torch.stack([run(x) for x in points().T]))
