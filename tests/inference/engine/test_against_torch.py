"""The compiler against torch at extreme values, in value and gradient: each rule alone, and random programs."""

import os
from itertools import product

import pytest
import torch

from pyrometer.inference.engine.compiler import Compiled, listed
from pyrometer.inference.engine.compiler.pointwise import POINTWISE
from pyrometer.inference.engine.compiler.rules import RULES
from pyrometer.inference.engine.graph import ACCUMULATE, REPEAT
from pyrometer.inference.engine.tracer import trace
from tests.inference.engine.programs import (
    EDGES,
    ELEMENTWISE,
    LARGEST,
    OPERATIONS,
    STRUCTURED,
    WITHOUT_RULES,
    Rounding,
    extreme_points,
    random_program,
    with_gradient,
)

ORDINARY = 0.1 + 0.8 * torch.rand(2, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PROGRAMS = int(os.environ.get("PYROMETER_PROGRAMS", "120"))


def every_pair(values):
    pairs = torch.tensor(list(product(values, values)), dtype=torch.float64)
    return pairs[torch.arange(24 * 36) % len(pairs)].reshape(24, 6, 6, 2).movedim(-1, 1)


def traced(fn):
    return trace(lambda pair: flat(fn, [pair.reshape(2, 6, 6)])[0], [ORDINARY.flatten()], [True])


def compiled(fn):
    """With no tier to step down to."""
    ir_module = listed(traced(fn), 8)
    assert set(ir_module.left_to_torch) <= WITHOUT_RULES
    return Compiled(ir_module)


def flat(fn, points):
    return torch.stack([torch.cat([field.flatten() for field in fn(point).values()]) for point in points])


def close(got, wanted, rtol):
    return torch.isclose(got, wanted, rtol=rtol, atol=1e-320, equal_nan=True)


def assert_matches(operation, points, rounded):
    """Equal to nine digits, and in being NaN or infinite. If `rounded`, only where rounding leaves that many."""
    fn = with_gradient(operation)
    got, wanted = compiled(fn)([points.flatten(1).T.contiguous()], len(points)).T, flat(fn, points)
    wrong = ~close(got, wanted, 1e-9)
    for seed in range(6 if rounded else 0):
        if wrong.any():
            with Rounding(seed):
                wrong &= close(flat(fn, points), wanted, 1e-10)
    assert not wrong.any(), [
        (
            chain,
            place,
            points[chain].flatten(1)[:, place % 36].tolist(),
            got[chain, place].item(),
            wanted[chain, place].item(),
        )
        for chain, place in wrong.nonzero()[:5].tolist()
    ]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_rule_matches_torch_at_every_pair_of_edges(name):
    assert_matches(ELEMENTWISE[name], every_pair([*EDGES, LARGEST]), rounded=False)


@pytest.mark.parametrize("name", STRUCTURED)
def test_any_other_rule_matches_torch_at_extreme_values(name):
    assert_matches(STRUCTURED[name], torch.cat([extreme_points(0), extreme_points(1), every_pair(EDGES)]), rounded=True)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_matches_torch_at_extreme_values(seed):
    steps, program = random_program(seed)
    print(steps)
    assert_matches(program, extreme_points(seed), rounded=True)


def test_the_operations_use_every_rule():
    used = set()
    for operation in OPERATIONS.values():
        graph = traced(with_gradient(operation))
        used |= {call.name.replace("bitwise", "logical") for call in graph.calls}
    used |= {ACCUMULATE, REPEAT}  # which only rolling makes: see test_loops
    assert used >= {*RULES, *POINTWISE}, {*RULES, *POINTWISE} - used
