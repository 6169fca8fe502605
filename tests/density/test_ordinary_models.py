"""Models as Pyro's users write them."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import plate, sample
from pyro.contrib import gp
from pyro.infer import autoguide, reparam
from pyro.nn import PyroModule, PyroParam, PyroSample

import pyrometer as pmr
from tests import zoo

Y = torch.tensor([1.0, 2.0, 0.5, 1.5])
SEEN = torch.tensor([True, True, False, True])
STANDARD = dist.Normal(0.0, 1.0)


def switch():
    mean = sample("mu", STANDARD) + sample("k", dist.Bernoulli(0.5))
    with plate("rows", 4):
        sample("y", dist.Normal(mean, 1.0), obs=Y)


def occupancy():
    """A site with no sighting in three visits is occupied with chance ⅛ / (1 + ⅛)."""
    sample("mu", STANDARD)
    with plate("sites", 2, dim=-2):
        occupied = sample("k", dist.Bernoulli(0.5))
        with plate("visits", 3, dim=-1):
            sample("y", dist.Bernoulli(occupied / 2), obs=torch.tensor([[0, 0, 0], [0, 1, 0]]))


def masked_feature():
    x, w = torch.where(SEEN, 1.0, torch.nan), sample("mu", STANDARD)
    with plate("rows", 4), pyro.poutine.mask(mask=SEEN):
        sample("y", dist.Normal(x[:, None] @ w[None], 1.0), obs=Y * x)


def missing_counts():
    rate = sample("mu", dist.Gamma(1.0, 0.1))
    with plate("rows", 4):
        sample("y", dist.Poisson(rate), obs=torch.tensor([1.0, 2, torch.nan, 3]), obs_mask=SEEN)


def missing_successes():
    chance = sample("mu", dist.Beta(1.0, 1.0))
    with plate("rows", 4):
        sample("y", dist.Binomial(torch.tensor([3, 4, 900, 1]), chance), obs=torch.tensor([1, 2, 0, 1]), obs_mask=SEEN)


def yes_and_no():
    sample("y", dist.Bernoulli(sample("mu", dist.Beta(1.0, 1.0))), obs=SEEN)


def integer_features():
    sample(
        "y", dist.Normal(torch.ones(3, 1, dtype=torch.long) @ sample("mu", STANDARD)[None], 1.0), obs=SEEN[:3].long()
    )


def keyword(model, self):
    sample("y", dist.Normal(sample("mu", STANDARD) * model, 1.0), obs=self)


def chance(p):
    return p, (p * (1 - p)) ** 0.5


@pytest.mark.parametrize("method", ["auto", "nuts"])
@pytest.mark.parametrize(
    ("problem", "moments"),
    [
        (pmr.Problem(switch), {"k": chance(0.6457)}),
        (pmr.Problem(masked_feature), {"mu": (4.5 / 4, 0.5)}),
        (pmr.Problem(missing_counts), {"mu": (7 / 3.1, 7**0.5 / 3.1)}),
        (pmr.Problem(missing_successes), {"mu": (0.5, (1 / 44) ** 0.5)}),
        (pmr.Problem(yes_and_no), {"mu": (2 / 3, (2 / 63) ** 0.5)}),
        (pmr.Problem(integer_features), {"mu": (0.5, 0.5)}),
        (pmr.Problem(keyword, model=torch.ones(3), self=Y[:3]), {"mu": (3.5 / 4, 0.5)}),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_it_runs_compiled_and_is_right(problem, moments, method):
    fit = pmr.fit(problem, method)
    assert (fit.tier, fit.diagnostics.problems) == ("compiled", ())
    zoo.Known(problem, moments).assert_matched_by(fit)


def test_a_class_is_drawn_given_the_rows_in_a_plate_further_in():
    assert pmr.fit(pmr.Problem(occupancy)).draws["k"].mean((0, 1, 3)) == pytest.approx([1 / 9, 1], abs=0.02)


def test_a_chain_of_classes_is_drawn_as_exact_elimination_has_it():
    def model(free):
        if free:
            sample("unused", STANDARD)
        state, channels = sample("regime", dist.Categorical(torch.ones(2))), plate("channels", 2, dim=-1)
        with plate("sequences", 2, dim=-2):
            for t in pyro.markov(range(2)):
                state = sample(f"state{t}", dist.Categorical(torch.tensor([[0.8, 0.2], [0.3, 0.7]])[state]))
                with channels:
                    sample(f"y{t}", dist.Normal(1.0 * state, 1.0), obs=Y.reshape(2, 2) - t)

    drawn, exact = (pmr.fit(pmr.Problem(model, free)).summary()["mean"] for free in (True, False))
    assert drawn[exact.index].tolist() == pytest.approx(exact.tolist(), abs=0.03)


def test_a_missing_count_is_drawn_from_the_model():
    missing = pmr.fit(pmr.Problem(missing_counts)).draws["y"][..., 2]
    assert (missing.mean(), missing.var()) == pytest.approx((7 / 3.1, 7 / 3.1 + 7 / 3.1**2), rel=0.1)


def test_gibbs_follows_one_density_under_an_obs_mask():
    def model():
        sd = sample("sd", dist.LogNormal(0.0, 0.5))
        with plate("rows", 4):
            sample("y", dist.Normal(4 * sample("z", dist.Bernoulli(0.5)), sd), obs=Y, obs_mask=SEEN)

    gibbs, nuts = (pmr.fit(pmr.Problem(model), method).summary("sd").iloc[0] for method in ("gibbs", "nuts"))
    assert gibbs["mean"] == pytest.approx(nuts["mean"], abs=0.15 * nuts["sd"])


@pytest.mark.parametrize("batch", [{"subsample_size": 4}, {"subsample": torch.arange(4)}])
def test_one_batch_that_stands_for_all_the_rows_is_fitted_as_pyro_would_and_is_not_ok(batch):
    def model(y):
        mu = sample("mu", STANDARD)
        with plate("rows", 99, **batch):
            sample("y", dist.Normal(mu, 1.0), obs=y)

    fit = pmr.fit(pmr.Problem(model, Y))
    assert fit.diagnostics.codes == {"one_batch"}
    assert (fit.draws["mu"].mean(), fit.draws["mu"].std()) == pytest.approx((1.2375, 0.1), abs=0.01)
    with pytest.raises(pmr.InputError, match="'rows' states more rows"):
        pmr.fit(pmr.Problem(model, Y), "nuts")


def test_a_reparameterised_site_is_among_the_draws():
    def model():
        sample("x", dist.Normal(Y, 2.0).to_event(1))

    fit = pmr.fit(pmr.Problem(pyro.poutine.reparam(model, {"x": reparam.HaarReparam()})))
    zoo.Known(fit.problem, {"x": (Y.numpy(), 2 + 0 * Y.numpy())}).assert_matched_by(fit)


@pytest.mark.parametrize("method", ["auto", "map", "normal", pmr.SVI(lambda: None)])
def test_a_model_of_only_params_gets_its_maximum_likelihood(method):
    def model():
        sd = pyro.param("sd", torch.tensor(3.0), constraint=dist.constraints.positive)
        sample("y", dist.Normal(pyro.param("mean", torch.tensor(0.0)), sd), obs=Y)

    fit = pmr.fit(pmr.Problem(model), method)
    assert (fit.params["mean"], fit.params["sd"]) == pytest.approx((1.25, 0.559), abs=0.01)
    assert fit.diagnostics.ok
    assert fit.summary().empty


def test_a_gaussian_process_learns_its_kernel():
    x = torch.linspace(0, 5, 20)
    process = gp.models.GPRegression(x, (3 * x).sin(), gp.kernels.RBF(1))
    assert 0.5 < pmr.fit(pmr.Problem(process.model)).params["kernel.lengthscale"] < 1.5


@pytest.mark.parametrize("guide", ["normal", autoguide.AutoNormal])
def test_modules_that_keep_their_own_params(guide):
    class Level(PyroModule):
        def __init__(self):
            super().__init__()
            self.sd = PyroParam(torch.tensor(3.0), constraint=dist.constraints.positive)
            self.mean, self.unused = torch.nn.Parameter(torch.tensor(0.0)), PyroSample(STANDARD)

        def forward(self, y):
            sample("y", dist.Normal(self.mean + 0 * self.unused, self.sd), obs=y)

    with pyro.settings.context(module_local_params=True):
        params = pmr.fit(pmr.Problem(Level(), Y), pmr.SVI(guide)).params
    assert (params["mean"], params["sd"]) == pytest.approx((1.25, 0.559), abs=0.02)
