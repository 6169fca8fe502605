"""Models that would fit without complaint and be wrong: each gets the right answer, or a clear refusal."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import sample
from pyro.infer import autoguide, reparam

import pyrometer as pmr
from tests import zoo

Y = torch.tensor([1.0, 2.0, 3.0, 6.0])
THREE = torch.tensor(3.0)


def shifted(base, by):
    return dist.TransformedDistribution(base, [dist.transforms.AffineTransform(by, 1.0)])


def shifted_prior():
    sample("mu", shifted(dist.Exponential(1.0), 3.0))


def shifted_likelihood():
    mu = sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    with pyro.plate("rows", 4):
        sample("y", shifted(dist.Exponential(1.0), mu), obs=Y)


def reparameterised():
    with pyro.poutine.reparam(config={"mu": reparam.LocScaleReparam(0.0)}):
        sample("mu", dist.Normal(1.0, 2.0))


def data_in_a_closure():
    mu = sample("mu", dist.Normal(0.0, 1.0))
    sample("y", dist.Normal(torch.ones(3, 1).double() @ mu[None], 1.0).to_event(1), obs=Y[:3])


class Likelihood(dist.TorchDistribution):
    """It states no support."""

    def __init__(self, loc):
        self.loc = loc
        super().__init__(loc.shape, validate_args=False)

    def log_prob(self, value):
        return -((value - self.loc) ** 2) / 2


def own_likelihood():
    mu = sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 3):
        sample("y", Likelihood(mu.expand(3)), obs=Y[:3])


def one_hot():
    sample("unused", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 1):
        z = sample("z", dist.OneHotCategorical(torch.tensor([0.2, 0.3, 0.5])))
    pyro.deterministic("mu", z[..., 0, 2], event_dim=0)


def tempered_class():
    sample("unused", dist.Normal(0.0, 1.0))
    mu = sample("mu", dist.Bernoulli(0.5))
    with pyro.poutine.scale(scale=4.0):
        sample("y", dist.Normal(mu, 1.0), obs=torch.tensor(1.0))


def class_bounds_the_data():
    """3 is out of the last class's support, where the formula is at its highest."""
    sample("unused", dist.Normal(0.0, 1.0))
    mu = sample("mu", dist.Categorical(torch.ones(3)))
    sample("y", dist.Pareto(torch.tensor([1.0, 2.0, 5.0])[mu], 2.0), obs=THREE)


def class_bounds_a_latent():
    sample("mu", dist.Uniform(0.0, 1 + sample("z", dist.Bernoulli(0.5))))


def reduces_over_classes():
    z = sample("z", dist.Bernoulli(0.9))
    sample("y", dist.Normal(sample("mu", dist.Normal(0.0, 1.0)) + z.max(), 1.0), obs=torch.tensor(0.5))


def far_components():
    sample("mu", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(torch.tensor([0.0, 200.0]), 1.0)))


def far_classes():
    sample("mu", dist.Normal(200 * sample("z", dist.Bernoulli(0.5)), 1.0))


def delays():
    sample("y", dist.Exponential(1.0), obs=Y - sample("mu", dist.ImproperUniform(dist.constraints.real, (), ())))


def serial_numbers():
    sample("y", dist.Uniform(0.0, sample("mu", dist.Pareto(1.0, 6.0))), obs=Y / 2)


def spike_and_slab():
    sample(
        "y", dist.Normal(sample("b", dist.Normal(0.0, 0.001 + 2 * sample("mu", dist.Bernoulli(0.5)))), 1.0), obs=Y[1]
    )


def neighbours():
    """Each row reads the next one's class, so only the first class explains the 3."""
    level = sample("level", dist.Normal(0.0, 0.01))
    with pyro.plate("rows", 3):
        z = sample("z", dist.Bernoulli(0.02))
        sample("y", dist.Normal(level + 3 * z.roll(1, -1), 1.0), obs=torch.tensor([0.0, 3, 0]))
    pyro.deterministic("mu", z[..., 0], event_dim=0)


def selects_columns():
    with pyro.plate("columns", 2):
        weights = sample("z", dist.Bernoulli(0.5)) * sample("b", dist.Normal(0.0, 1.0))
    sample("y", dist.Normal(torch.zeros(1, 2) @ weights + sample("mu", dist.Normal(0.0, 1.0)), 1.0), obs=Y[1:2])


def chance(p):
    return p, (p * (1 - p)) ** 0.5


@pytest.mark.parametrize(
    ("model", "method", "moments"),
    [
        (shifted_prior, "nuts", (4, 1)),
        (shifted_likelihood, "nuts", (0.75, 0.25)),
        (reparameterised, "nuts", (1, 2)),
        (data_in_a_closure, "nuts", (1.5, 0.5)),
        (own_likelihood, "nuts", (1.5, 0.5)),
        (lambda: sample("mu", dist.Beta(0.1, 0.1)), "nuts", (0.5, 0.456)),
        (lambda: sample("mu", dist.Beta(0.03, 0.03)), "nuts", (0.5, 0.486)),
        (one_hot, "nuts", chance(0.5)),
        (tempered_class, "nuts", chance(0.881)),
        (class_bounds_the_data, "nuts", chance(0.8)),
        (class_bounds_the_data, "gibbs", chance(0.8)),
        (class_bounds_a_latent, "auto", (0.75, 0.52)),
        (reduces_over_classes, "auto", (-0.2, 0.723)),
        (delays, "auto", (0.75, 0.25)),
        (serial_numbers, "auto", (10 / 3, (90 / 648) ** 0.5)),
        (spike_and_slab, "auto", chance(0.689)),
        (neighbours, "auto", chance(0.648)),
        (selects_columns, "gibbs", (1, 0.5**0.5)),
        (far_components, "auto", (100, 100)),
        (far_classes, "auto", (100, 100)),
    ],
)
def test_it_gets_the_right_answer(model, method, moments):
    known = zoo.Known(pmr.Problem(model), {"mu": moments})
    fit = pmr.fit(known.problem, method)
    assert fit.diagnostics.problems == ()
    known.assert_matched_by(fit)


def in_a_plate(family, y):
    mu = sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        sample("y", family(mu), obs=y)


def weighted_rows():
    mu = sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 4), pyro.poutine.scale(scale=Y):
        sample("y", dist.Normal(mu + sample("z", dist.Bernoulli(0.5)), 1.0), obs=Y)


def sometimes(test):
    if test(sample("mu", dist.Normal(0.0, 1.0))):
        sample("extra", dist.Normal(0.0, 1.0))


def own_batch():
    mu = sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 4, subsample=torch.randperm(4)[:2]) as rows:
        sample("y", dist.Normal(mu, 1.0), obs=Y[rows])


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (pmr.Problem(in_a_plate, lambda mu: dist.Bernoulli(logits=mu), Y), r"holds 2.0 at position \[1\]"),
        (pmr.Problem(in_a_plate, lambda mu: dist.Normal(mu, 1.0), Y[:, None]), "paired with every other"),
        (pmr.Problem(in_a_plate, lambda mu: dist.Normal(mu * Y[:, None], 1.0), Y), "paired with every other"),
        (pmr.Problem(in_a_plate, lambda mu: dist.Normal(mu, 1.0), Y[:0]), "a plate with no rows"),
        (pmr.Problem(weighted_rows), "scales differ"),
        (pmr.Problem(class_bounds_a_latent), "support of 'mu' depends on them"),
        (pmr.Problem(sometimes, lambda mu: mu > 1), "'extra' exists for some values"),
        (pmr.Problem(sometimes, lambda mu: mu < 1), "'extra' exists for some values"),
        (pmr.Problem(own_batch), "draws random numbers"),
        (pmr.Problem(lambda: sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))), "improper"),
        (pmr.Problem(lambda: sample("mu", torch.distributions.Normal(0.0, 1.0))), "from pyro.distributions"),
    ],
)
def test_nuts_refuses_it_and_says_why(problem, message):
    with pytest.raises(pmr.InputError, match=message):
        pmr.fit(problem, "nuts")


def test_a_guide_fits_a_model_that_draws_its_own_batch():
    fit = pmr.fit(pmr.Problem(own_batch), pmr.SVI("normal", steps=300))
    assert fit.draws["mu"].mean() == pytest.approx(2.4, abs=0.25)
    assert fit.diagnostics.codes == {"unchecked"}


def test_sparse_shares_reach_below_float32s_rounding():
    shares = dist.Dirichlet(torch.full([4], 0.05))
    logs = np.log(pmr.fit(pmr.Problem(lambda: sample("shares", shares)), "nuts").draws["shares"])
    exact = (torch.tensor(0.05).digamma() - torch.tensor(0.2).digamma()).item()
    assert logs.mean((0, 1)) == pytest.approx([exact] * 4, abs=2.5)  # their sd is 19


def test_a_probability_out_of_range_is_not_ok():
    fit = pmr.fit(pmr.Problem(in_a_plate, lambda mu: dist.Bernoulli(mu + 4), torch.ones(3)), "nuts")
    assert "'y' is given probs of" in fit.diagnostics.problems[0]


def test_mass_too_near_one_for_floating_point_is_not_ok():
    fit = pmr.fit(pmr.Problem(lambda: sample("mu", dist.Beta(0.001, 0.001))), "nuts")
    assert fit.diagnostics.problems[0].code == "precision"
    assert "'mu'" in fit.diagnostics.problems[0]


def test_a_sampler_that_held_the_params_is_no_reference():
    problem = pmr.Problem(in_a_plate, lambda mu: dist.Normal(mu + pyro.param("shift", torch.tensor(0.0)), 1.0), Y)
    comparison = pmr.compare(problem, ["normal", "nuts"])
    assert (comparison.best, comparison.reference) == ("normal", None)
    assert "held shift" in comparison.table.verdict["nuts"]


def test_a_messenger_guide_learns():
    known = zoo.Known(pmr.Problem(in_a_plate, lambda mu: dist.Normal(mu, 1.0), Y), {"mu": (2.4, 0.2**0.5)})
    known.assert_matched_by(pmr.fit(known.problem, pmr.SVI(autoguide.AutoNormalMessenger)), mean=0.15, sd=0.1)


def test_it_fits_in_inference_mode():
    with torch.inference_mode():
        assert pmr.fit(pmr.Problem(reparameterised), "nuts").diagnostics.ok


def test_the_advice_never_names_the_guide_that_failed():
    verdict = pmr.fit(pmr.Problem(lambda: sample("mu", dist.StudentT(2.5))), "full_rank").diagnostics.problems[0]
    assert "too small" in verdict
    assert "full_rank" not in verdict
