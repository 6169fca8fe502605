"""Pyro's features, the places where plain Pyro misleads, and bad input."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.ops.indexing import Vindex

import pyrometer as pmr
from tests import zoo

Y = torch.tensor([1.0, 2.0, 3.0, 6.0])
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def masked():
    mu = pyro.sample("mu", FLAT)
    y = torch.tensor([1.0, torch.nan, 3.0])
    with pyro.plate("rows", 3), pyro.poutine.mask(mask=~y.isnan()):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def scaled():
    mu = pyro.sample("mu", FLAT)
    with pyro.poutine.scale(scale=4.0):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=torch.tensor(2.0))


def with_factor():
    pyro.factor("pull", -((pyro.sample("mu", FLAT) - 1) ** 2) / 8)


def deterministic():
    pyro.deterministic("mu", 3 * pyro.sample("raw", dist.Normal(0.0, 1.0)) + 1)


def sequential_plate():
    mu = pyro.sample("mu", FLAT)
    for i in pyro.plate("rows", 4):
        pyro.sample(f"y{i}", dist.Normal(mu, 1.0), obs=Y[i])


def own_subsample():
    mu = pyro.sample("mu", FLAT)
    with pyro.plate("rows", 4, subsample_size=2) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=Y[rows])


def bound_set_by_data():
    mu = pyro.sample("mu", dist.Pareto(1.0, 6.0))
    with pyro.plate("rows", 4):
        pyro.sample("y", dist.Uniform(0.0, mu), obs=Y / 2)


def weibull_tail():
    """Censored at 5 with shape 2, where 1 - cdf rounds to 0: the rate's posterior is Gamma(3, 26)."""
    mu = pyro.sample("mu", dist.Gamma(3.0, 1.0))
    pyro.factor("survival", -mu * 5**2)


def ordered_logistic():
    mu = pyro.sample("mu", dist.Normal(1.0, 2.0))
    with pyro.poutine.scale(scale=1e-6):
        pyro.sample("y", dist.OrderedLogistic(mu, torch.tensor([-1.0, 1.0])), obs=torch.tensor(2))


def correlations():
    pyro.deterministic("mu", pyro.sample("root", dist.LKJCholesky(2, 1.0))[1, 0])


def covariance():
    pyro.deterministic("mu", pyro.sample("matrix", dist.Wishart(torch.tensor(5.0), torch.eye(2)))[1, 1])


def angle():
    pyro.sample("mu", dist.VonMises(0.5, 400.0))


def partly_observed():
    mu = pyro.sample("mu", FLAT)
    with pyro.plate("rows", 4):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=Y, obs_mask=Y < 3)


def correlated_funnel():
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    root = mu.exp() * pyro.sample("root", dist.LKJCholesky(2, 3.0))
    with pyro.plate("groups", 3):
        pyro.sample("effects", dist.MultivariateNormal(torch.ones(2), scale_tril=root))


def hidden_markov():
    """With emissions that say nothing, the last state is 1 with chance (1 - 0.8³) / 2."""
    pyro.sample("unused", dist.Normal(0.0, 1.0))
    state = torch.tensor(0)
    for t in pyro.markov(range(3)):
        state = pyro.sample(f"s{t}", dist.Categorical(Vindex(torch.tensor([[0.9, 0.1], [0.1, 0.9]]))[state]))
    pyro.deterministic("mu", state.float(), event_dim=0)


@pytest.mark.parametrize(
    ("model", "mean", "sd"),
    [
        (masked, 2, 0.5**0.5),
        (scaled, 2, 0.5),
        (with_factor, 1, 2),
        (deterministic, 1, 3),
        (sequential_plate, 3, 0.5),
        (own_subsample, 3, 0.5),
        (bound_set_by_data, 10 / 3, (90 / 648) ** 0.5),
        (weibull_tail, 3 / 26, 3**0.5 / 26),
        (ordered_logistic, 1, 2),
        (correlations, 0, 3**-0.5),
        (covariance, 5, 10**0.5),
        (angle, 0.5, 0.05),
        (partly_observed, 1.5, 0.5**0.5),
        (correlated_funnel, 0, 2),
        (hidden_markov, 0.244, (0.244 * 0.756) ** 0.5),
    ],
)
def test_it_runs_unchanged_and_compiled(model, mean, sd):
    known = zoo.Known(pmr.Problem(model), {"mu": (mean, sd)})
    fit = pmr.fit(known.problem, "nuts")
    assert (fit.tier, fit.diagnostics.problems) == ("compiled", ())
    known.assert_matched_by(fit)


def with_if():
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.factor("tilt", -(mu**2) * 1.5 if mu > 0 else 0 * mu)


def with_tolist():
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.factor("tilt", -(mu**2) * (1.5 if mu.tolist() > 0 else 0))


@pytest.mark.parametrize("model", [with_if, with_tolist])
def test_python_branches_on_a_latent_step_down_to_plain_pyro(model):
    """Half-normals with sd 1 on the left and ½ on the right."""
    mean = -((2 / np.pi) ** 0.5) / 2
    fit = pmr.fit(pmr.Problem(model), pmr.NUTS(draws=250, warmup=60))
    zoo.Known(fit.problem, {"mu": (mean, (0.75 - mean**2) ** 0.5)}).assert_matched_by(fit)
    assert fit.tier == "plain"
    assert "reads a latent's value in Python" in fit.reason


def test_a_plain_model_is_not_run_for_chains_that_have_stopped():
    def model():
        int(pyro.sample("mu", dist.Normal(0.0, 1.0)).item())  # raises on the NaN that marks a stopped chain

    fit = pmr.fit(pmr.Problem(model), pmr.NUTS(draws=250, warmup=60))
    zoo.Known(fit.problem, {"mu": (0, 1)}).assert_matched_by(fit)


@pytest.mark.parametrize("engine", ["traced", "pyro"])
def test_the_other_engines_agree(engine):
    known = zoo.mild_regression()
    fit = pmr.fit(known.problem, pmr.NUTS(draws=50 if engine == "traced" else 200, warmup=60), engine=engine)
    known.assert_matched_by(fit, mean=0.25, sd=0.2)
    guide = pmr.fit(known.problem, pmr.SVI("full_rank", check=False, steps=100), engine=engine)
    known.assert_matched_by(guide, mean=0.15, sd=0.15)
    assert fit.tier == guide.tier == engine


def test_pyros_own_nuts_is_given_the_moving_support():
    known = zoo.nested_uniforms()
    known.assert_matched_by(pmr.fit(known.problem, pmr.NUTS(draws=200, warmup=80), engine="pyro"), mean=0.3, sd=0.2)


def test_fits_leave_the_users_state_as_it_was():
    with pyro.get_param_store().scope():
        pyro.param("mine", torch.tensor(1.0))
        before = (torch.get_rng_state(), torch.get_num_threads(), torch.get_default_dtype())
        for method in (pmr.SVI(pyro.infer.autoguide.AutoNormal), "nuts"):
            fit = pmr.fit(zoo.mild_regression().problem, method)
            fit.predict(torch.ones(2, 3))
        assert list(pyro.get_param_store()) == ["mine"]
        assert torch.equal(torch.get_rng_state(), before[0])
        assert (torch.get_num_threads(), torch.get_default_dtype()) == before[1:]
        assert dist.is_validation_enabled()


def test_a_guides_seed_repeats():
    first, again, other = (pmr.fit(zoo.constrained().problem, "normal", seed=s).draws["rate"] for s in (3, 3, 4))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_predict_never_reads_the_target():
    known = zoo.mild_regression()
    fit, x = pmr.fit(known.problem, "full_rank"), torch.eye(3)
    given, left_out = (fit.predict(x, y)["y"] for y in (torch.full((3,), 99.0), None))
    np.testing.assert_array_equal(given, left_out)
    mean, sd = known.moments["beta"]
    assert given.mean((0, 1)) == pytest.approx(mean, abs=0.07)
    assert given.std((0, 1)) == pytest.approx(np.hypot(sd, 1), rel=0.05)


def test_predict_draws_new_rows_latents_afresh_and_refuses_other_changes_of_shape():
    fit = pmr.fit(zoo.independent_rows().problem, "normal")
    assert fit.predict(torch.zeros(2))["z"].std((0, 1)) == pytest.approx([1, 1], rel=0.05)
    with pytest.raises(pmr.InputError, match=r"'beta' has shape \(4,\)"):
        pmr.fit(zoo.mild_regression().problem, "full_rank").predict(torch.ones(2, 4))


def observing(family, value):
    def model():
        pyro.sample("y", family(pyro.sample("mu", dist.Beta(2.0, 2.0))), obs=value)

    return pmr.Problem(model)


@pytest.mark.parametrize("method", ["nuts", "normal", "auto"])
@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (
            observing(lambda mu: dist.Normal(mu, 1.0), torch.tensor([0.0, torch.inf])),
            r"'y' holds inf at position \[1\]",
        ),
        (observing(dist.Bernoulli, torch.tensor([0.0, 2.0])), "holds 2.0 .* Bernoulli cannot produce"),
        (observing(lambda mu: dist.Normal(mu, 1.0), np.zeros(3)), "is a ndarray"),
        (observing(lambda mu: dist.Normal(mu * torch.nan, 1.0), torch.zeros(3)), "not finite .* site 'y'"),
        (observing(lambda mu: dist.Normal(mu * torch.ones(2), 1.0), torch.zeros(3)), "'y' has shape"),
        (pmr.Problem(lambda: None), "nothing to infer"),
    ],
)
def test_a_bad_model_gets_one_clear_error(problem, message, method):
    with pytest.raises(pmr.InputError, match=message):
        pmr.fit(problem, method)
