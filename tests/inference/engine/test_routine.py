"""Steps in machine code: the same as their Python, on any number of threads, with sound random numbers."""

import subprocess
import sys
import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrometer as pmr
from pyrometer.diagnostics.convergence import mixing
from pyrometer.inference.engine import Batched, CachedKernel, Layout, Packed, Routine, routine
from pyrometer.inference.engine.control import repeated, subroutine, unless, until
from pyrometer.threads import share


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def branching(chains):
    """A step with every kind of flow, whose result does not depend on which chains share a group."""
    shrink = Batched(lambda s, by: {"x": torch.where(s["done"], s["x"], s["x"] * by), "done": s["x"].sum() < 1})
    stir = Batched(lambda s, y: {"x": s["x"].flip(0) + y.abs(), "done": s["x"].sum() < 0})
    halve = Batched(lambda y: y / 2 + y.flip(0) / 4)
    torch.manual_seed(0)
    x, y = torch.rand(2, chains, 5, dtype=torch.float64)
    state = Packed.of({"x": x, "done": torch.zeros(chains, dtype=torch.bool)}), Packed.of(y)
    given = tuple(Packed.shared(torch.tensor(each)) for each in (0.7, 3.0))
    shrink(state[0], given[0]), stir(*state), halve(state[1])
    settle = Batched(lambda s: {"x": s["x"], "done": s["done"]})
    settle(state[0])

    def shrunk(depth, s, by):
        def twice(s, by):
            first = shrunk(depth - 1, s, by)
            return unless(first, "done", first, lambda: shrunk(depth - 1, first, by))

        return subroutine(depth, twice if depth else lambda s, by: settle(shrink(s, by)), s, by)

    def step(state, given):
        [y] = repeated(given[1], lambda y: (halve(y),), state[1])
        [s] = until("done", lambda s: (shrink(s, given[0]),), stir(state[0], y))
        return shrunk(3, stir(s, y), given[0]), y

    return step, state, given, shrink.lanes


@pytest.mark.parametrize("chains", [1, 3, 8, 20])
def test_machine_code_gives_what_its_python_gives_to_the_last_bit(chains):
    step, state, given, lanes = branching(chains)
    native, python = Routine(step, lanes), Routine(step, 0)
    (wanted, wanted_history), (got, history) = (each(state, given, 7) for each in (python, native))
    assert native.is_native
    assert not python.is_native
    assert torch.equal(history, wanted_history)
    assert history[:, 0].ne(history[:, -1]).any()
    assert all(torch.equal(a.flat, b.flat) for a, b in zip(got, wanted, strict=True))


def test_a_call_that_needs_torch_runs_the_whole_as_python():
    x, odd = torch.rand(8, 3, dtype=torch.float64), Batched(lambda x: torch.special.i0(x) / 4)
    state = odd(x)
    steps = Routine(lambda state, _: (odd(*state),), odd.lanes)
    [last], _ = steps((state,), (), 1)
    assert not steps.is_native
    torch.testing.assert_close(last.value, torch.special.i0(torch.special.i0(x) / 4) / 4)


def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.randn_like(x[:3]), torch.rand_like(x[3:])])


def drawn(seed, chains=24, count=4000):
    kernel, start = CachedKernel(noise), Packed(Layout.of(torch.zeros(5)), torch.zeros(5, chains, dtype=torch.float64))
    steps = Routine(lambda state, _: (kernel(*state),), 8)
    torch.manual_seed(seed)
    halves = [steps((start,), (), count // 2)[1] for _ in range(2)]
    assert steps.is_native
    return torch.cat(halves, 1).numpy()


def test_random_numbers_have_their_distributions_and_are_independent():
    values = drawn(0)
    uniform = np.concatenate([stats.norm.cdf(values[..., :3]), values[..., 3:]], 2)
    assert min(stats.kstest(each.ravel(), "uniform").pvalue for each in uniform.transpose(2, 0, 1)) > 1e-4
    assert np.mean(np.abs(values[..., :3]) > 3) == pytest.approx(2 * stats.norm.sf(3), rel=0.15)
    assert len(np.unique(values)) == values.size
    for each in (uniform, np.abs(uniform - 0.5)):
        series = np.concatenate([each[:, 1:], each[:, :-1]], 2).transpose(0, 2, 1).reshape(-1, 3999)
        assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 5.3 / 3999**0.5


def test_a_seed_gives_the_same_numbers_on_any_number_of_threads(threads):
    results = []
    for count in (1, 2, 3):
        threads(count)
        results.append(drawn(1, count=20))
    assert all((each == results[0]).all() for each in results)
    assert (drawn(2, count=20) != results[0]).all()


def test_an_error_on_another_thread_comes_through(threads):
    threads(2)
    both = threading.Barrier(2)

    def work(thread, left):
        both.wait(10)
        if thread:
            raise KeyError(thread)

    with pytest.raises(KeyError):
        share(work, 2, 2)


def heavy():
    x = torch.linspace(-2, 2, 3000)
    with pyro.plate("terms", 2):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Bernoulli(logits=w[0] + w[1] * x).to_event(1), obs=(x + (9 * x).sin() > 0).float())


@pytest.mark.parametrize("method", ["nuts", "metropolis"])
def test_each_thread_gets_a_group_of_chains_and_a_seed_repeats(method, threads, monkeypatch):
    groups = set()
    monkeypatch.setattr(routine, "share", lambda work, jobs, count: groups.add(count) or share(work, jobs, count))
    threads(3)
    first, again = (pmr.fit(pmr.Problem(heavy), method) for _ in range(2))
    assert groups == {3}
    assert first.diagnostics.ok
    assert (first.draws["w"] == again.draws["w"]).all()


def test_many_threads_do_not_bring_in_nested_r_hat(threads):
    threads(8)
    fit = pmr.fit(pmr.Problem(heavy), "nuts")
    assert len(fit.draws["w"]) >= 32
    assert "superchains" not in fit.diagnostics.figures
    assert fit.diagnostics.figures["r_hat"] == pytest.approx(mixing(fit.draws).r_hat.max())


def test_a_thread_can_share_work_after_the_main_one_has_ended():
    program = """
import threading, torch
from pyrometer.threads import mapped
torch.set_num_threads(2)
threading.Thread(target=lambda: threading.main_thread().join() or print(mapped(abs, [-1, -2, -3]))).start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[1, 2, 3]\n"
