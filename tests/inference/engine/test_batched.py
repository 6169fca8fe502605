"""Tiers, checks, noise and the cache."""

import os
import random
import subprocess
import sys

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer.inference.engine import Batched, Packed
from pyrometer.inference.engine.compiler import jit, pointwise

X = torch.randn(8, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x if x[0] > 0 else -x, "reads a latent's value"),
        (lambda x: x * x.tolist()[0], "reads a latent's value"),
        (lambda x: x * float(x.numpy()[0]), "reads a latent's value"),
        (lambda x: torch.tensor([x[0], x[1]]), "reads a latent's value"),
        (lambda x: x[x > 0].sum(), "shape of one of its tensors"),
        (lambda x: torch.conv1d(x[None, None], x[None, None, :2])[0, 0], "convolution kernel"),
    ],
)
def test_what_cannot_be_traced_runs_plainly_with_the_reason(fn, reason):
    batched = Batched(fn)
    torch.testing.assert_close(batched(X).value, torch.stack([fn(x) for x in X]))
    assert batched.tier == "plain"
    assert reason in batched.reason


def test_a_trace_that_is_silently_wrong_is_caught_by_the_check():
    batched = Batched(lambda x: x * random.random())
    batched(X)
    assert (batched.tier, batched.reason) == ("plain", "its trace gave other values than the model itself")


def test_wrong_machine_code_steps_down_to_the_trace(monkeypatch):
    monkeypatch.setitem(pointwise.POINTWISE, "exp", lambda x: x)
    batched = Batched(torch.exp)
    torch.testing.assert_close(batched(X).value, X.exp())
    assert batched.tier == "traced"


def test_a_failing_compiler_steps_down_to_the_trace(monkeypatch):
    def refuse(text):
        raise OSError("no executable memory")

    monkeypatch.setattr(jit, "load", refuse)
    batched = Batched(torch.exp)
    torch.testing.assert_close(batched(X).value, X.exp())
    assert (batched.tier, batched.reason) == ("traced", "compiling it failed (no executable memory)")


def test_without_executable_memory_even_cached_steps_run_traced(monkeypatch):
    def refuse():
        raise OSError("cannot allocate executable memory")

    problem, method = pmr.Problem(lambda: pyro.sample("a", dist.Normal(0.0, 1.0))), pmr.NUTS(draws=10, warmup=10)
    assert pmr.fit(problem, method).tier == "compiled"
    jit.load.cache_clear()
    monkeypatch.setattr(jit.llvm, "check_jit_execution", refuse)
    monkeypatch.delattr(jit.llvm, "create_mcjit_compiler")
    fit = pmr.fit(problem, method)
    assert (fit.tier, fit.reason) == ("traced", "compiling it failed (cannot allocate executable memory)")


@pytest.mark.parametrize("engine", ["auto", "traced"])
@pytest.mark.parametrize("fn", [lambda x: torch._standard_gamma_grad(x.exp(), X[0].exp()), lambda x: x.histc(4, -2, 2)])
def test_an_operation_that_vmap_cannot_batch_runs_without_a_warning(fn, engine, capfd):
    batched = Batched(fn, engine)
    torch.testing.assert_close(batched(X).value, torch.stack([fn(x) for x in X]))
    assert (batched.tier != "plain", capfd.readouterr().err) == (True, "")


def test_no_cpp_compiler_and_no_writable_cache_are_needed(tmp_path):
    script = "import pyrometer as p; f = p.fit('bimodal', 'mixture'); print(f.tier, f.diagnostics.ok)"
    (tmp_path / "file").touch()
    bare = {"PATH": "", "CXX": "/none", "CC": "/none", "PYROMETER_CACHE": str(tmp_path / "file" / "cache")}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | bare, capture_output=True, text=True)
    assert done.stdout.split() == ["compiled", "True"], done.stderr


def test_the_cache_is_shared_by_data_sets_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("PYROMETER_CACHE", str(tmp_path))
    for data in (X[0] + 11, X[1] + 12, X[2] + 13):
        jit.load.cache_clear()
        torch.testing.assert_close(Batched(lambda x, data=data: x * data + data[0])(X).value, X * data + data[0])
        [cached] = tmp_path.iterdir()
        assert data.numpy()[:1].tobytes() not in cached.read_bytes()
        cached.write_bytes(cached.read_bytes()[:100])


def test_sums_over_a_million_float32_rows_keep_their_precision():
    y = torch.full((1_000_000,), 0.1) + torch.arange(1_000_000) % 2
    total = Batched(lambda x: (y * x[0].float()).sum())(1 + 1e-9 * torch.arange(8.0).double()[:, None]).value
    assert total.diff() == pytest.approx([1e-9 * y.double().sum().item()] * 7, rel=0.05)


def test_a_chains_result_does_not_depend_on_the_others_or_on_threads(monkeypatch):
    monkeypatch.setattr(jit, "holds_eight", lambda: False)
    matrix = torch.randn(200_000, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    results, before = [], torch.get_num_threads()
    for threads, chains in ((1, 8), (2, 8), (1, 3)):
        torch.set_num_threads(threads)
        results.append(Batched(lambda x: (matrix @ x).sigmoid().sum())(X[:chains]).value[:3])
    torch.set_num_threads(before)
    assert results[0].tolist() == results[1].tolist() == results[2].tolist()


@pytest.mark.parametrize(
    "family",
    [
        torch.distributions.Normal(1.0, 2.0),
        torch.distributions.Uniform(1.0, 3.0),
        torch.distributions.Exponential(2.0),
        torch.distributions.Bernoulli(0.3),
        torch.distributions.Gamma(0.4, 2.0),
        torch.distributions.Beta(2.0, 5.0),
        torch.distributions.StudentT(9.0),
        torch.distributions.OneHotCategorical(torch.tensor([0.2, 0.8])),
    ],
)
def test_compiled_draws_have_their_distributions_moments(family):
    torch.manual_seed(0)
    batched = Batched(lambda _: family.sample((500,)))
    draws = batched(Packed.shared(X), chains=80).value.flatten(0, 1)
    assert batched.tier == "compiled"
    assert ((draws.mean(0) - family.mean).abs() < 4 * family.stddev / 200).all()
    assert ((draws.std(0) / family.stddev - 1).abs() < 0.04).all()


@pytest.mark.parametrize(
    "use",
    [
        lambda shared, x: shared.tril() @ x,
        lambda shared, x: shared.flatten()[(x.abs() * 1000).long() % 4900],
        lambda shared, x: torch.linalg.cholesky(shared @ shared.T + torch.eye(70)).cumsum(0) @ x,
        lambda shared, x: shared.sort().values.sin() @ x,
        lambda shared, x: shared.index_add(0, torch.tensor([3, 3]), x.expand(2, -1)).sin(),
        lambda shared, x: torch.cat([shared.flatten(), (shared * x).flatten(), (shared * x).T.flatten()]),
    ],
)
def test_large_results_that_all_chains_share_serve_every_use(use):
    shared, x = torch.randn(70, 70, dtype=torch.float64), torch.randn(16, 70, dtype=torch.float64)
    batched = Batched(lambda x, shared: use(shared.tanh(), x))
    torch.testing.assert_close(batched(x, Packed.shared(shared)).value, torch.stack([use(shared.tanh(), v) for v in x]))
    assert batched.tier == "compiled"


def test_huge_terms_that_cancel_do_not_cost_the_compiled_tier():
    for log_df in torch.linspace(20, 26, 60, dtype=torch.float64).reshape(20, 3):
        batched = Batched(lambda x: 60 * ((x.exp() / 2 + 0.5).lgamma() - (x.exp() / 2).lgamma()))
        batched(log_df)
        assert batched.tier == "compiled"
