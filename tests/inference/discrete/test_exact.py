import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyrometer as pmr
from pyrometer.data.records import pack, unpack
from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.discrete.exact import Exact
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.method import Context
from pyrometer.inference.problem import Problem
from pyrometer.inference.runner import run

Y = torch.tensor([0.3, 1.9, -0.4, 1.1])
MOVES = torch.tensor([[0.8, 0.2, 0.0], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]])


def plated():
    regime = pyro.sample("regime", dist.Bernoulli(0.3))
    with pyro.plate("rows", 4):
        z = pyro.sample("z", dist.Bernoulli(0.2 + 0.5 * regime))
        pyro.sample("y", dist.Normal(2 * z, 1.0), obs=Y)


def markov():
    z = torch.tensor(0)
    for t, y in enumerate(Y):
        z = pyro.sample(f"z{t}", dist.Categorical(MOVES[z]))
        pyro.sample(f"y{t}", dist.Normal(z.float(), 1.0), obs=y)


def branching():
    a = pyro.sample("a", dist.Bernoulli(0.4))
    b = pyro.sample("b", dist.Categorical(MOVES[2] if a else MOVES[1]))
    pyro.sample("y", dist.Normal([0.0, 1.0, 3.0][b], 1.0), obs=Y[1])


def grouped():
    with pyro.plate("groups", 4):
        z = pyro.sample("z", dist.Categorical(MOVES[1]))
    with pyro.plate("rows", 4):
        pyro.sample("y", dist.Normal(z[[1, 1, 3, 0]].float(), 1.0), obs=Y)


def summed():
    z = pyro.sample("z", dist.Bernoulli(torch.full((4,), 0.3)).to_event(1))
    with pyro.plate("rows", 4):
        pyro.sample("y", dist.Normal(z + z.sum() / 2, 1.0), obs=Y)


def written_in_place():
    means = torch.zeros(4)
    for i in range(2):
        means[i] = pyro.sample(f"z{i}", dist.Binomial(3, torch.tensor(0.4)))
    with poutine.scale(scale=0.5), poutine.mask(mask=Y > 0):
        pyro.sample("y", dist.Normal(means, 1.0), obs=Y)


def one_hot():
    with pyro.plate("rows", 2):
        z = pyro.sample("z", dist.OneHotCategorical(MOVES[1]))
        pyro.sample("y", dist.Normal(z @ MOVES[:, :2], 0.5).to_event(1), obs=Y.reshape(2, 2))


def brute_force(model):
    """Each site's mean and sd, and the log evidence, from every joint value in turn."""
    options = {}
    for name, site in poutine.trace(model).get_trace().nodes.items():
        if site["type"] == "sample" and not site["is_observed"] and name not in ("rows", "groups"):
            family = getattr(site["fn"], "base_dist", site["fn"])
            support = family.enumerate_support(expand=False).reshape(-1, *family.event_shape)
            picks = itertools.product(support, repeat=family.batch_shape.numel())
            options[name] = [torch.stack(pick).reshape(site["value"].shape) for pick in picks]
    states = [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]
    weights = np.exp([poutine.trace(poutine.condition(model, s)).get_trace().log_prob_sum() for s in states])
    moments = {}
    for name in options:
        values = np.array([state[name].numpy() for state in states], float)
        mean = np.average(values, 0, weights)
        moments[name] = mean, np.sqrt(np.average((values - mean) ** 2, 0, weights))
    return moments, np.log(weights.sum())


@pytest.mark.parametrize("model", [plated, markov, branching, grouped, summed, written_in_place, one_hot])
def test_exact_and_gibbs_match_brute_force(model):
    moments, log_evidence = brute_force(model)
    exact = run(Problem(model), Exact(), Context())
    gibbs = run(Problem(model), Gibbs(block_size=1, draws=60, chains=128), Context())
    assert exact.diagnostics.figures["log_evidence"] == pytest.approx(log_evidence, abs=1e-4)
    for name, (mean, sd) in moments.items():
        np.testing.assert_allclose(exact.posterior.moments(name), (mean, sd), atol=1e-3 if model is markov else 1e-5)
        for fit, ess in ((exact, 4000), (gibbs, gibbs.diagnostics.figures["ess_bulk"])):
            assert (abs(fit.draws[name].mean((0, 1)) - mean) <= 4.5 * sd / np.sqrt(ess) + 1e-6).all()


def test_a_long_plate_and_neighbours_found_by_probing():
    def lattice(y):
        z = pyro.sample("z", dist.Bernoulli(torch.full((len(y),), 0.5)).to_event(1))
        pyro.sample("same", dist.Bernoulli(logits=2.0 * (z[1:] == z[:-1])), obs=torch.ones(len(y) - 1))
        pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    y = torch.linspace(-1, 2, 30)
    forward = np.ones(2)
    for t, value in enumerate(y.tolist()):
        forward = forward @ (1 / (1 + np.exp(-2 * np.eye(2)))) if t else forward
        forward = forward * np.exp(-0.5 * (value - np.arange(2)) ** 2)
    fit = run(Problem(lattice, y), Exact(), Context())
    assert fit.posterior.probabilities("z")[-1] == pytest.approx(forward / forward.sum(), abs=1e-5)


def test_deterministic_sites_line_up_and_survive_saving():
    def model():
        pyro.deterministic("twice", 2 * pyro.sample("z", dist.Binomial(3, torch.tensor(0.5))))

    arrays = []
    loaded = unpack(pack(run(Problem(model), Exact(), Context()).posterior, arrays), arrays)
    np.testing.assert_array_equal(loaded.draws()["twice"], 2 * loaded.draws()["z"])
    assert loaded.moments("z")[0] == pytest.approx(1.5)


def impossible():
    pyro.sample("y", dist.Bernoulli(0 * pyro.sample("z", dist.Bernoulli(0.5))), obs=torch.tensor(1.0))


def continuous():
    pyro.sample("x", dist.Normal(0.0, 1.0))


def tangled():
    z = pyro.sample("z", dist.Bernoulli(torch.full((40,), 0.5)).to_event(1))
    pyro.sample("y", dist.Normal(z.sum(), 1.0), obs=torch.tensor(20.0))


def changing():
    if pyro.sample("a", dist.Bernoulli(0.5)):
        pyro.sample("b", dist.Bernoulli(0.5))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (impossible, InputError, "impossible"),
        (continuous, Unsupported, "'x' does not.*nuts"),
        (tangled, Unsupported, "'y' ties 40.*gibbs"),
        (changing, Unsupported, "'b' exists for some values"),
    ],
)
def test_refusals(model, error, message):
    with pytest.raises(error, match=message):
        run(Problem(model), Exact(), Context())


@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_a_one_hot_site_has_a_node_for_each_element(method):
    problem = pmr.Problem(lambda: pyro.sample("z", dist.OneHotCategorical(torch.tensor([0.2, 0.3, 0.5]))))
    wanted = {f"z[{k}]": pytest.approx({0: 1 - p, 1: p}, abs=0.04) for k, p in enumerate([0.2, 0.3, 0.5])}
    assert pmr.marginals(pmr.fit(problem, method)) == wanted
