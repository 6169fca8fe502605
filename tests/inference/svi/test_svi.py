import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide

import pyrometer as pmr
from tests import zoo


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_raw_columns_need_no_tuning(dtype):
    known = zoo.raw_regression(dtype)
    comparison = pmr.compare(known.problem)
    for name in ("nuts", "full_rank"):
        known.assert_matched_by(comparison.fits[name], mean=0.15, sd=0.1)
        assert comparison.fits[name].diagnostics.ok
    known.assert_matched_by(comparison.fits["normal"], mean=0.15, sd=1)
    assert "sds are too small" in comparison.table.verdict["normal"]


@pytest.mark.parametrize("name", ["normal", "full_rank", "flow"])
def test_guides_follow_a_support_that_depends_on_a_latent(name):
    known = zoo.nested_uniforms()
    fit = pmr.fit(known.problem, name)
    known.assert_matched_by(fit, mean=0.1, sd=0.1)
    assert (fit.draws["b"] <= fit.draws["a"]).all()


def test_pyros_automatic_guides_are_refused_a_moving_support():
    with pytest.raises(pmr.Unsupported, match="support of 'b'"):
        pmr.fit(zoo.nested_uniforms().problem, pmr.SVI(autoguide.AutoNormal))


@pytest.mark.parametrize("as_instance", [False, True])
def test_pyros_full_rank_guide_needs_no_tuning_either(as_instance):
    known, guide = zoo.raw_regression(torch.float32), autoguide.AutoMultivariateNormal
    fit = pmr.fit(known.problem, pmr.SVI(guide(known.problem.model) if as_instance else guide))
    known.assert_matched_by(fit, mean=0.15, sd=0.1)
    assert fit.tier == "compiled"


@pytest.mark.parametrize(
    "guide", [autoguide.AutoNormal, autoguide.AutoIAFNormal, autoguide.AutoLowRankMultivariateNormal]
)
def test_any_automatic_guide_gives_the_same_summary(guide):
    known = zoo.independent_rows()
    fit = pmr.fit(known.problem, pmr.SVI(guide))
    known.assert_matched_by(fit, mean=0.15, sd=0.15)
    assert fit.summary().q50["mu"] == pytest.approx(2.4, abs=0.15)


def test_a_guide_written_as_a_function():
    def guide(flips, counts):
        positive = dist.constraints.positive
        pyro.sample("rate", dist.Beta(*pyro.param("ab", torch.ones(2), positive)))
        pyro.sample("shares", dist.Dirichlet(pyro.param("weights", torch.ones(3), positive)))
        pyro.sample("speed", dist.Gamma(*pyro.param("shape_rate", torch.ones(2), positive)))

    known = zoo.constrained()
    fit = pmr.fit(known.problem, pmr.SVI(guide))
    known.assert_matched_by(fit, mean=0.1, sd=0.1)
    assert fit.params["ab"] == pytest.approx([5, 4], rel=0.15)
    assert (fit.tier, fit.diagnostics.problems) == ("compiled", ())


def test_a_guide_that_samples_discrete_sites():
    def guide(y, means):
        scale = pyro.param("scale", torch.tensor(1.0), dist.constraints.positive)
        pyro.sample("mu", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))
        with pyro.plate("rows", len(y)):
            pyro.sample("z", dist.Categorical(logits=pyro.param("logits", torch.zeros(len(y), 3))))

    known = zoo.independent_classes()
    known.assert_matched_by(pmr.fit(known.problem, pmr.SVI(guide)), mean=0.12, sd=0.1)


def test_a_guide_must_cover_the_model():
    with pytest.raises(pmr.InputError, match="does not sample 'beta'"):
        pmr.fit(zoo.mild_regression().problem, pmr.SVI(lambda *_, **__: None))


def test_an_instance_is_left_untrained_so_fits_repeat():
    problem = zoo.independent_rows().problem
    method = pmr.SVI(autoguide.AutoNormal(problem.model), check=False)
    first, second = (pmr.fit(problem, method).draws["mu"] for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("guide", ["normal", "full_rank", autoguide.AutoNormal])
def test_mini_batches_of_rows_with_their_own_latents(guide):
    known = zoo.independent_rows(40)
    known.assert_matched_by(pmr.fit(known.problem, pmr.SVI(guide, batch_size=10, check=False)), mean=0.15, sd=0.15)


def test_mini_batches_are_scaled_to_all_the_rows():
    known = zoo.mild_regression(5000)
    fit = pmr.fit(known.problem, pmr.SVI("full_rank", batch_size=250))
    known.assert_matched_by(fit, mean=0.15, sd=0.1)
    assert fit.diagnostics.figures["elbo"] == pytest.approx(known.log_evidence, abs=0.2)


def test_mini_batches_keep_their_scale_outside_the_sum_over_classes():
    def model(y):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(y)) as rows:
            z = pyro.sample("z", dist.Bernoulli(share))
            pyro.sample("y", dist.Normal(2 * z, 1.0), obs=y[rows])

    y = torch.randn(400, generator=torch.Generator().manual_seed(0)) + 2 * (torch.arange(400) < 120)
    whole, batched = (pmr.fit(pmr.Problem(model, y), pmr.SVI(batch_size=n, check=False)) for n in (None, 40))
    assert np.ravel(batched.posterior.moments("share")) == pytest.approx(
        np.ravel(whole.posterior.moments("share")), abs=0.005
    )


def test_mini_batches_are_refused_where_the_model_ignores_them():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    for size in (1, 10):
        with pytest.raises(pmr.Unsupported, match=r"pyro\.subsample"):
            pmr.fit(pmr.Problem(model, torch.zeros(50)), pmr.SVI(batch_size=size))


def test_model_params_are_learned_and_used_to_predict():
    def model(y=None):
        centre = pyro.param("centre", torch.tensor(0.0))
        spread = pyro.param("spread", torch.tensor(1.0), dist.constraints.positive)
        with pyro.plate("rows", 30):
            z = pyro.sample("z", dist.Normal(centre, spread))
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)
        pyro.sample("next", dist.Normal(centre, 0.01), obs=None if y is None else centre.detach())

    y = 50 + 3 * torch.randn(30, generator=torch.Generator().manual_seed(0))
    fit = pmr.fit(pmr.Problem(model, y))
    assert fit.params["centre"] == pytest.approx(y.mean().item(), abs=0.1)
    assert fit.params["spread"] == pytest.approx((y.var(correction=0) - 1).sqrt().item(), rel=0.05)
    assert fit.predict()["next"].mean() == pytest.approx(y.mean().item(), abs=0.1)


def test_a_modules_weights_are_learned_in_the_fit_and_left_alone_in_the_module():
    layer = torch.nn.Linear(1, 1)
    before = layer.weight.detach().clone()

    def model(x, y=None):
        pyro.module("layer", layer)
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(layer(x)[:, 0], noise), obs=y)

    x = torch.linspace(-1, 1, 50)[:, None]
    y = 3 * x[:, 0] + 0.1 * torch.randn(50, generator=torch.Generator().manual_seed(0))
    fit = pmr.fit(pmr.Problem(model, x, y), "normal")
    assert fit.predict(torch.tensor([[2.0]]))["y"].mean() == pytest.approx(6, abs=0.2)
    assert torch.equal(layer.weight, before)


def test_each_particle_has_its_own_lstm_weights():
    """With weights shared among particles, each particle's log density would not match its own draw."""
    lstm = pyro.nn.PyroModule[torch.nn.LSTM](1, 2, bias=False)
    lstm.weight_ih_l0 = pyro.nn.PyroSample(dist.Normal(0.0, 1.0).expand([8, 1]).to_event(2))
    lstm.weight_hh_l0 = pyro.nn.PyroSample(dist.Normal(0.0, 1.0).expand([8, 2]).to_event(2))
    x = torch.ones(3, 1, 1)

    def model():
        pyro.sample("y", dist.Normal(pyro.deterministic("out", lstm(x)[0][-1, 0, 0]), 0.5), obs=torch.tensor(0.3))

    draws = pmr.fit(pmr.Problem(model), pmr.SVI(particles=4, steps=5, init_scale=0.5, check=False)).draws
    plain = torch.nn.LSTM(1, 2, bias=False)
    for draw in range(4):
        plain.load_state_dict({name: torch.tensor(draws[name][0, draw]) for name in plain.state_dict()})
        assert plain(x)[0][-1, 0, 0].item() == pytest.approx(draws["out"][0, draw], abs=1e-5)


def test_a_run_cut_short_says_that_it_was_still_climbing():
    def guide(*_, **__):
        pyro.sample("beta", dist.Normal(pyro.param("loc", torch.full((3,), 30.0)), 0.1).to_event(1))

    fit = pmr.fit(zoo.mild_regression().problem, pmr.SVI(guide, steps=90, rate=0.01))
    assert "still climbing" in fit.diagnostics.problems[0]


def test_a_monitor_keeps_the_best_window():
    seen = []

    def monitor(guide):
        seen.append(guide.loc[0].item())
        return -abs(seen[-1] - 1)

    fit = pmr.fit(zoo.independent_rows().problem, pmr.SVI(init_scale=0.1, rate=0.02, monitor=monitor, check=False))
    assert fit.posterior.moments("mu")[0] == pytest.approx(min(seen[1:], key=lambda mean: abs(mean - 1)))


def test_a_run_resumed_from_its_checkpoint_equals_an_unbroken_one(tmp_path):
    class Killed(Exception):
        pass

    def die_in_time(guide, windows=iter(range(4))):  # noqa: B008
        if next(windows, None) is None:
            raise Killed

    problem, settings = zoo.mild_regression(600).problem, {"batch_size": 100, "check": False}
    with pytest.raises(Killed):
        pmr.fit(problem, pmr.SVI(checkpoint=tmp_path / "run", monitor=die_in_time, **settings))
    resumed = pmr.fit(problem, pmr.SVI(checkpoint=tmp_path / "run", **settings))
    np.testing.assert_array_equal(resumed.draws["beta"], pmr.fit(problem, pmr.SVI(**settings)).draws["beta"])
    with pytest.raises(pmr.InputError, match="another model"):
        pmr.fit(zoo.mild_regression(500).problem, pmr.SVI(checkpoint=tmp_path / "run", **settings))
