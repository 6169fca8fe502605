import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from pyrometer.diagnostics.convergence import mixing
from pyrometer.errors import InputError
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.method import Context
from pyrometer.inference.problem import Problem
from pyrometer.inference.runner import run

Y = torch.tensor([0.2, 2.4, 1.7, -0.5, 3.1])


def fit(model, *args, seed=0, **settings):
    return run(Problem(model, *args), Gibbs(**settings), Context(seed=seed))


def assert_matches(draws, mean, sd):
    error = sd / np.sqrt(mixing({"x": draws}).ess_bulk.min())
    assert abs(draws.mean() - mean) < 4.5 * error
    assert abs(draws.std() - sd) < 4.5 * error


def mixture(y):
    shift = pyro.sample("shift", dist.Normal(1.0, 1.0))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(0.4))
        pyro.sample("y", dist.Normal(shift * z, 1.0), obs=y)


def shift_given(values):
    precision = 1 + values["z"].sum()
    return dist.Normal((1 + values["z"] @ Y) / precision, precision**-0.5)


@pytest.mark.parametrize("settings", [{}, {"kernel": "metropolis"}, {"conditionals": {"shift": shift_given}}])
def test_mixture_matches_quadrature(settings):
    grid = np.linspace(-5, 7, 1201)
    on, off = 0.4 * stats.norm.pdf(Y.numpy(), grid[:, None]), 0.6 * stats.norm.pdf(Y.numpy())
    weights = stats.norm.pdf(grid, 1) * (on + off).prod(1)
    mean, chance = np.average(grid, weights=weights), np.average(on / (on + off), 0, weights)[2]
    result = fit(mixture, Y, draws=300, warmup=100, **settings)
    assert_matches(result.draws["shift"], mean, np.average((grid - mean) ** 2, weights=weights) ** 0.5)
    assert_matches(result.draws["z"][..., 2], chance, (chance * (1 - chance)) ** 0.5)


def test_a_wrong_conditional_is_refused():
    with pytest.raises(InputError, match="'shift' is not the model's"):
        fit(mixture, Y, conditionals={"shift": lambda values: dist.Normal(values["z"].mean(), 1.0)})


def test_bounds_that_depend_on_a_discrete_site():
    def model():
        wide = pyro.sample("wide", dist.Bernoulli(0.5))
        pyro.sample("x", dist.Uniform(0.0, 1 + wide))

    result = fit(model, draws=300)
    assert_matches(result.draws["x"], 0.75, (5 / 6 - 0.75**2) ** 0.5)
    assert (result.draws["x"] <= 1 + result.draws["wide"]).all()


@pytest.mark.parametrize("learned", [False, True])
def test_counts_with_no_upper_bound(learned):
    def model():
        rate = pyro.sample("rate", dist.Gamma(6.0, 2.0)) if learned else 3.0
        pyro.sample("k", dist.Poisson(rate * torch.ones(2)).to_event(1))

    assert_matches(fit(model, draws=400, warmup=60).draws["k"][..., 1], 3, (4.5 if learned else 3) ** 0.5)


def test_tables_too_large_to_write_out():
    def model():
        z = pyro.sample("z", dist.Bernoulli(torch.full((30,), 0.5)).to_event(1))
        pyro.sample("y", dist.Normal(pyro.deterministic("total", z.sum()), 3.0), obs=torch.tensor(22.0))

    totals = np.arange(31)
    weights = stats.binom.pmf(totals, 30, 0.5) * stats.norm.pdf(22, totals, 3)
    mean = np.average(totals, weights=weights)
    draws = fit(model, draws=50, warmup=10, chains=32).draws["total"]
    assert_matches(draws, mean, np.average((totals - mean) ** 2, weights=weights) ** 0.5)


def copies(chance, noisy):
    a = pyro.sample("a", dist.Bernoulli(chance))
    b = pyro.sample("b", dist.Bernoulli(a))
    if noisy:
        pyro.sample("x", dist.Normal(b, 2.0))


@pytest.mark.parametrize(("chance", "noisy", "chains"), [(0.5, False, 32), (0.01, False, 1), (0.5, True, 1)])
def test_trapped_chains_are_never_ok(chance, noisy, chains):
    trapped = fit(copies, chance, noisy, block_size=1, draws=100, chains=chains)
    assert any("trap" in problem for problem in trapped.diagnostics.problems)


@pytest.mark.parametrize("noisy", [False, True])
def test_blocks_free_trapped_chains(noisy):
    result = fit(copies, 0.3, noisy, blocks=[["a", "b"]])
    assert result.diagnostics.ok
    assert_matches(result.draws["b"], 0.3, 0.21**0.5)


def test_seeds_repeat_and_chains_differ():
    first, again, other = (fit(copies, 0.5, False, draws=30, seed=seed).draws["a"] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any() and (first[0] != first[1]).any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blocks": ["z"]}, "lists of sites"),
        ({"blocks": [["zz"]]}, "Unknown discrete site 'zz'"),
        ({"conditionals": {"shif": shift_given}}, "Did you mean 'shift'"),
        ({"kernel": "slice"}, "Unknown kernel"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        fit(mixture, Y, **settings)
