"""Models with a site a step: their siblings' stacked densities, and whole fits."""

from collections import Counter
from itertools import product

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine, sample

import pyrometer as pmr
from pyrometer.density import siblings
from pyrometer.density.joint import Joint, sample_sites
from pyrometer.density.space import WideSpace
from pyrometer.density.substitute import Substitute
from pyrometer.inference.engine.reuse import reusable
from pyrometer.inference.method import Context
from pyrometer.inference.target.density import Target

STEPS = 20
Y = torch.linspace(0.1, 0.9, STEPS, dtype=torch.float64).sin()
PAIR = torch.tensor([0.3, 0.7], dtype=torch.float64)
SQUARE = PAIR.outer(PAIR)
LIKELIHOODS = {
    "normal": lambda x, t: (dist.Normal(x * t, 0.5), Y[t]),
    "wider data": lambda x, t: (dist.Normal(x, x.exp()), Y[t] * PAIR),
    "log normal": lambda x, t: (dist.LogNormal(x * PAIR, 1 + t).to_event(1), Y[t] * PAIR),
    "half normal": lambda x, t: (dist.HalfNormal(x.exp() + t), Y[t]),
    "half cauchy": lambda x, t: (dist.HalfCauchy(x.exp() + t), Y[t]),
    "student": lambda x, t: (dist.StudentT(3 + x.exp(), x * t, 2.0), Y[t]),
    "cauchy": lambda x, t: (dist.Cauchy(x * t, 2.0), Y[t]),
    "laplace": lambda x, t: (dist.Laplace(x * t, 2.0), Y[t]),
    "logistic": lambda x, t: (dist.Logistic(x * t, 2.0), Y[t]),
    "gamma": lambda x, t: (dist.Gamma(x.exp(), 1.0 + t), Y[t]),
    "chi2": lambda x, t: (dist.Chi2(x.exp() + t), Y[t]),
    "exponential": lambda x, t: (dist.Exponential(x.exp() + t), Y[t]),
    "beta": lambda x, t: (dist.Beta(x.exp(), 1.0 + t), Y[t]),
    "dirichlet": lambda x, t: (dist.Dirichlet(PAIR * x.exp() + t), PAIR),
    "joint normal": lambda x, t: (dist.MultivariateNormal(x * SQUARE, SQUARE.diag().diag() + t * x**2), Y[t] * SQUARE),
    "bernoulli": lambda x, t: (dist.Bernoulli(logits=x * t), Y[t].round()),
    "far tail": lambda x, t: (dist.Bernoulli(torch.sigmoid(x + 50 + t)), Y[t].round()),
    "binomial": lambda x, t: (dist.Binomial(30 + t, logits=x * t), torch.tensor(t)),
    "categorical": lambda x, t: (dist.Categorical(logits=x * t * PAIR), torch.tensor(t % 2)),
    "softmax": lambda x, t: (dist.Categorical((x * t * PAIR).softmax(-1)), torch.tensor(t % 2)),
    "poisson": lambda x, t: (dist.Poisson(x.exp() + t), torch.tensor(t)),
    "negative binomial": lambda x, t: (dist.NegativeBinomial(x.exp(), logits=x * t), torch.tensor(t)),
    "masked": lambda x, t: (dist.Normal(x * t, 1.0).mask(Y[t] < 0.5), Y[t].where(Y[t] < 0.5, torch.nan)),
    "factor": lambda x, t: (dist.Unit(x * t * PAIR), torch.empty(2, 0)),
}


@pytest.fixture(autouse=True)
def unvalidated():
    """As in a fit."""
    with pyro.validation_enabled(False):
        yield


def hmm(y, rows=1, history=1):
    moves = sample("moves", dist.Dirichlet(torch.ones(2, 2, 2)).to_event(2))
    gap = sample("gap", dist.HalfNormal(3.0))
    states = [torch.tensor(0)] * 2
    with pyro.plate("rows", rows):
        for t in pyro.markov(range(len(y)), history=history):
            states.append(sample(f"state_{t}", dist.Categorical(moves[states[-history], states[-1]])))
            with poutine.mask(mask=~y[t].isnan()):
                sample(f"y_{t}", dist.Normal(gap * states[-1], 1.0), obs=y[t])


def walk(y):
    drift, level = sample("drift", dist.HalfNormal(1.0)), torch.tensor(0.0)
    for t in range(len(y)):
        level = sample(f"level_{t}", dist.Normal(level, drift))
        sample(f"y_{t}", dist.Normal(level, 0.5), obs=y[t])


def stacked_and_apart(space, monkeypatch):
    def density():
        flat = at.clone().requires_grad_()
        trace = space.trace(Substitute(space, flat))
        total = Joint(trace).summed()
        return max(map(len, siblings.families(sample_sites(trace)))), total, torch.autograd.grad(total, flat)

    at = space.anywhere()
    largest, *stacked = density()
    monkeypatch.setattr(siblings, "FEWEST_SIBLINGS", 10**6)
    alone, *apart = density()
    torch.testing.assert_close(stacked, apart, rtol=1e-12, atol=1e-12)
    assert stacked[0].isfinite()
    assert alone == 1
    return largest


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_siblings_have_the_same_density_stacked(name, monkeypatch):
    def model():
        x = sample("x", dist.Normal(0.0, 1.0))
        for t in range(STEPS):
            fn, value = LIKELIHOODS[name](x, t)
            sample(f"y_{t}", fn, obs=value)

    assert stacked_and_apart(WideSpace(model), monkeypatch) >= STEPS - 1  # exp + 1 is held as a split


def test_sites_that_differ_in_more_than_numbers_are_kept_apart(monkeypatch):
    class Shifted(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value - value.mean())

    def model():
        x = sample("x", dist.Normal(0.0, 1.0))
        for t in range(STEPS):
            sample(f"own_{t}", Shifted(x, 1.0), obs=Y[t])
            with poutine.scale(scale=1 + t % 2):
                sample(f"y_{t}", dist.Normal(x, 1.0), obs=Y[t])

    assert stacked_and_apart(WideSpace(model), monkeypatch) == STEPS // 2


@pytest.mark.parametrize(("rows", "history"), [(1, 1), (3, 1), (1, 2)])
def test_enumerated_siblings_have_the_same_density_stacked(rows, history, monkeypatch):
    y = torch.randn(2 * STEPS, rows, generator=torch.Generator().manual_seed(0)).double()
    y[5] = torch.nan
    space = WideSpace(hmm, y, rows, history)
    assert space.enumeration_fault() is None
    assert stacked_and_apart(space, monkeypatch) >= STEPS // 2


@pytest.mark.parametrize("change", [None, "the table", "a step's row", "the first row", "the support"])
def test_steps_share_their_work_unless_it_is_changed_in_place(change, monkeypatch):
    def model():
        moves = sample("moves", dist.Normal(0.0, 1.0).expand([2, 2]).to_event(2)) * 1
        state, means = torch.tensor(0), []
        for t in pyro.markov(range(STEPS)):
            if change == "the table" and t == 9:
                moves[0, 1] += 1
            state = sample(f"state_{t}", dist.Categorical(logits=moves[state] * 1))
            index = state * 1
            if change == "the support" and t == 9:
                index.clamp_(min=1)
            means.append(PAIR[index] * 1)
            if change == "a step's row" and t == 9:
                means[-1] += 1
            if change == "the first row" and t == 9:
                means[0] += 1
            sample(f"y_{t}", dist.Normal(means[-1], 1.0), obs=Y[t])

    stacked_and_apart(WideSpace(model), monkeypatch)


def test_a_site_a_step_costs_about_what_the_forward_algorithm_does():
    def parameters():
        moves = sample("moves", dist.Dirichlet(torch.ones(4, 4)).to_event(1))
        return moves, sample("means", dist.Normal(torch.zeros(4), 1.0).to_event(1))

    def by_sites(y):
        (moves, means), state = parameters(), 0
        for t in pyro.markov(range(len(y))):
            state = sample(f"state_{t}", dist.Categorical(moves[state]))
            sample(f"y_{t}", dist.Normal(means[state], 1.0), obs=y[t])

    def by_hand(y):
        moves, means = parameters()
        moves, emissions = moves.log(), dist.Normal(means, 1.0).log_prob(y[:, None])
        alpha = moves[0] + emissions[0]
        for emission in emissions[1:]:
            alpha = (alpha[:, None] + moves).logsumexp(0) + emission
        pyro.factor("y", alpha.logsumexp(0))

    at = torch.randn(8, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    sites, hand = (Target(WideSpace(model, Y.repeat(5)), Context()) for model in (by_sites, by_hand))
    torch.testing.assert_close(sites(at).flat, hand(at).flat)
    assert sites.evaluate.work < 1.3 * hand.evaluate.work


def test_a_chain_is_drawn_from_its_joint_posterior():
    y = torch.tensor([0.2, 1.9, 0.7, 1.1], dtype=torch.float64)
    target = Target(WideSpace(hmm, y), Context())
    torch.manual_seed(0)
    at, count, names = target.space.anywhere(), 20_000, [f"state_{t}" for t in range(4)]
    drawn = target.sites(at.expand(1, count, -1))
    found = Counter(zip(*(drawn[name].ravel().tolist() for name in names), strict=True))
    paths = list(product(range(2), repeat=4))
    givens = [dict(zip(names, torch.tensor(path)[:, None], strict=True)) for path in paths]
    exact = torch.stack([target.space.log_density(Substitute(target.space, at, given=g)) for g in givens]).softmax(0)
    for path, chance in zip(paths, exact.tolist(), strict=True):
        assert found[path] / count == pytest.approx(chance, abs=4 * (chance / count) ** 0.5)


@pytest.mark.parametrize("model", [walk, hmm])
def test_a_models_code_stops_growing(model):
    def size(steps):
        target = Target(WideSpace(model, torch.arange(steps).double().sin()), Context(), recentre=True)
        target.starts(8)
        return len(target.evaluate._program.ir_module.text)

    assert size(240) < 1.3 * size(60)


def test_a_long_loop_of_scalars_runs_in_float64(monkeypatch):
    monkeypatch.setattr("pyrometer.density.space._WIDENED_UP_TO", 10)
    assert WideSpace(walk, Y).widening == "mixed"
    assert WideSpace(lambda: sample("w", dist.Normal(torch.zeros(21), 1.0).to_event(1))).widening == "none"


@pytest.mark.parametrize("model", [walk, hmm])
def test_a_seed_gives_the_same_draws_whatever_the_cache_holds(model, tmp_path, monkeypatch):
    monkeypatch.setattr(reusable, "edition", lambda: "fixed")
    traces, trace = [], reusable.trace
    monkeypatch.setattr(reusable, "trace", lambda *args: traces.append(1) or trace(*args))

    def draws(y, folder):
        monkeypatch.setenv("PYROMETER_CACHE", str(tmp_path / folder))
        traces.clear()
        return pmr.fit(pmr.Problem(model, y), pmr.NUTS(draws=20, warmup=30), seed=3).draws, len(traces)

    y = torch.arange(40).double().sin() * 2
    (cold, traced), _, (warm, traced_again) = draws(y, "first"), draws(y.flip(0) + 1, "second"), draws(y, "second")
    assert (traced, traced_again) == (2, 0)
    for name, values in cold.items():
        np.testing.assert_array_equal(warm[name], values)
