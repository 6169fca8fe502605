"""Functions that are read back from the disk."""

from collections import Counter

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer.inference.engine import Batched, CachedKernel, cached_kernel, routine
from pyrometer.inference.engine.compiler import ir_module
from pyrometer.inference.mcmc import sgld
from pyrometer.inference.mcmc.kernel import tune
from pyrometer.inference.mcmc.metric import DENSE_UP_TO
from pyrometer.inference.mcmc.metropolis import Walk
from pyrometer.inference.mcmc.trajectory import begin, drift, finish, kick, merge, merge_within
from pyrometer.inference.target import lbfgs
from tests import zoo


def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x) + torch.rand_like(x)


@pytest.mark.parametrize("method", [pmr.NUTS(draws=50), pmr.Metropolis(draws=50)], ids=lambda method: method.name)
def test_draws_do_not_depend_on_the_cache(method, tmp_path, monkeypatch):
    monkeypatch.setenv("PYROMETER_CACHE", str(tmp_path))
    cold, warm = (pmr.fit(zoo.centred_schools().problem, method).draws for _ in range(2))
    assert all((cold[site] == warm[site]).all() for site in cold)


def test_a_fixed_function_is_traced_once_for_each_shape_and_edition(tmp_path, monkeypatch):
    monkeypatch.setenv("PYROMETER_CACHE", str(tmp_path))
    lowered, lower = [], ir_module.lower
    monkeypatch.setattr(ir_module, "lower", lambda *args: lowered.append(1) or lower(*args))
    counts = []
    for edition, size in [("a", 3), ("a", 3), ("a", 4), ("b", 3), ("", 3), ("", 3)]:
        monkeypatch.setattr(cached_kernel, "edition", lambda edition=edition: edition)
        assert CachedKernel(jitter)(torch.zeros(8, size, dtype=torch.float64)).value.shape == (8, size)
        counts.append(len(lowered))
    assert counts == [1, 1, 2, 3, 4, 5]


def test_source_that_changed_after_it_was_imported_is_no_edition(monkeypatch):
    monkeypatch.setattr(cached_kernel, "_IMPORTED", 0)
    assert not cached_kernel.edition.__wrapped__()


def test_source_that_cannot_be_read_is_no_edition(tmp_path, monkeypatch):
    monkeypatch.setattr(cached_kernel, "__file__", str(tmp_path / "engine" / "cached_kernel.py"))
    assert not cached_kernel.edition.__wrapped__()
    (tmp_path / ".#nuts.py").symlink_to("nowhere")
    assert not cached_kernel.edition.__wrapped__()


@pytest.mark.parametrize("size", [5, DENSE_UP_TO + 1], ids=["dense", "low rank"])
@pytest.mark.parametrize(
    ("method", "steps"),
    [
        (pmr.NUTS, {begin, drift, finish, kick, merge, merge_within, tune}),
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
    monkeypatch.setattr(routine, "_Native", lambda *_: None)
    prior = dist.Gumbel(0.0, torch.linspace(0.1, 3, size)).to_event(1)
    pmr.fit(pmr.Problem(lambda: pyro.sample("x", prior)), method(draws=20, warmup=20))
    assert steps <= tiers.keys()
    assert set(tiers.values()) == {"compiled"}
