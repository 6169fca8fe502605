"""Replayed runs of calls, and functions that are read back from the disk."""

from collections import Counter

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer.inference.engine import Batched, CachedKernel, CallTape, Packed, cached_kernel, call_tape
from pyrometer.inference.engine.compiler import ir_module
from pyrometer.inference.mcmc import sgld
from pyrometer.inference.mcmc.metric import DENSE_UP_TO
from pyrometer.inference.mcmc.metropolis import Walk
from pyrometer.inference.mcmc.trajectory import begin, drift, kick, merge
from pyrometer.inference.target import lbfgs
from tests import zoo


def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x) + torch.rand_like(x)


def wander(wrap, chains=8, engine="auto"):
    """Many steps, so that noise is drawn again, the first of them with one `Packed` as both arguments."""
    torch.manual_seed(0)
    noisy, mixed = Batched(jitter, engine), Batched(lambda x, y: (x - y / 3).erfinv().nan_to_num(0.1) + y.sin())
    step = wrap(lambda x, y: mixed(noisy(noisy(x)), y))
    states = [Packed.of(torch.randn(chains, 40, dtype=torch.float64))] * 2
    for _ in range(60):
        states.append(step(*states[-2:]))
    return torch.stack([state.value for state in states])


@pytest.mark.parametrize(("chains", "engine"), [(8, "auto"), (1, "auto"), (3, "auto"), (16, "auto"), (8, "traced")])
def test_a_tape_gives_its_functions_results_to_the_last_bit(chains, engine):
    assert torch.equal(wander(CallTape, chains, engine), wander(lambda fn: fn, chains, engine))


def test_a_tape_runs_its_python_once_and_again_for_other_shapes():
    double, runs = Batched(lambda x: 2 * x), []
    twice = CallTape(lambda x: runs.append(1) or double(double(x)))
    for chains in (8, 8, 8, 16):
        x = torch.randn(chains, 3, dtype=torch.float64)
        assert torch.equal(twice(Packed.of(x)).value, 4 * x)
    assert len(runs) == 2


@pytest.mark.parametrize("method", [pmr.NUTS(draws=50), pmr.Metropolis(draws=50)], ids=lambda method: method.name)
def test_draws_do_not_depend_on_the_cache_or_on_replay(method, tmp_path, monkeypatch):
    monkeypatch.setenv("PYROMETER_CACHE", str(tmp_path))
    cold, warm = (pmr.fit(zoo.centred_schools().problem, method).draws for _ in range(2))
    monkeypatch.setattr(call_tape, "_LIGHT", 0)
    direct = pmr.fit(zoo.centred_schools().problem, method).draws
    assert all((cold[site] == warm[site]).all() and (cold[site] == direct[site]).all() for site in cold)


def test_a_fixed_function_is_traced_once_for_each_shape_and_edition(tmp_path, monkeypatch):
    monkeypatch.setenv("PYROMETER_CACHE", str(tmp_path))
    lowered, lower = [], ir_module.lower
    monkeypatch.setattr(ir_module, "lower", lambda *args: lowered.append(1) or lower(*args))
    counts = []
    for edition, size in [("a", 3), ("a", 3), ("a", 4), ("b", 3), ("", 3), ("", 3)]:
        monkeypatch.setattr(cached_kernel, "_edition", lambda edition=edition: edition)
        assert CachedKernel(jitter)(torch.zeros(8, size, dtype=torch.float64)).value.shape == (8, size)
        counts.append(len(lowered))
    assert counts == [1, 1, 2, 3, 4, 5]


def test_source_that_changed_after_it_was_imported_is_no_edition(monkeypatch):
    monkeypatch.setattr(cached_kernel, "_IMPORTED", 0)
    assert not cached_kernel._edition.__wrapped__()


def test_source_that_cannot_be_read_is_no_edition(tmp_path, monkeypatch):
    monkeypatch.setattr(cached_kernel, "__file__", str(tmp_path / "engine" / "cached_kernel.py"))
    assert not cached_kernel._edition.__wrapped__()
    (tmp_path / ".#nuts.py").symlink_to("nowhere")
    assert not cached_kernel._edition.__wrapped__()


@pytest.mark.parametrize("size", [5, DENSE_UP_TO + 1], ids=["dense", "low rank"])
@pytest.mark.parametrize(
    ("method", "steps"),
    [
        (pmr.NUTS, {begin, drift, kick, merge}),
        (pmr.Metropolis, {Walk._propose, Walk._decide}),
        (pmr.SGLD, {sgld._advance, lbfgs._advance}),
    ],
    ids=["nuts", "metropolis", "sgld"],
)
def test_compiled_steps_give_what_their_python_gives(method, steps, size, monkeypatch):
    """A `Batched` stays compiled only if they do. By the fourth call the chains differ, and L-BFGS has a memory."""
    calls, tiers, call = Counter(), {}, CachedKernel.__call__

    def comparing(step, *args):
        calls[step.fn] += 1
        if calls[step.fn] == 4:
            again = Batched(step.fn)
            again(*args)
            tiers[step.fn] = again.tier
        return call(step, *args)

    monkeypatch.setattr(CachedKernel, "__call__", comparing)
    monkeypatch.setattr(call_tape, "_LIGHT", 0)
    prior = dist.Gumbel(0.0, torch.linspace(0.1, 3, size)).to_event(1)
    pmr.fit(pmr.Problem(lambda: pyro.sample("x", prior)), method(draws=20, warmup=20))
    assert steps <= tiers.keys()
    assert set(tiers.values()) == {"compiled"}
