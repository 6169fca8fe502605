"""`model.py` is the only statement of each regression: edit it, and everything follows or refuses."""

import ast
import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy.special import logit

import pyrometer as pmr
from pyrometer.models.credit_risk.simulate import simulate as applicants
from pyrometer.models.ctr import model as ctr
from pyrometer.models.ctr.simulate import simulate as clicks
from pyrometer.models.house_prices import model as house_prices
from pyrometer.models.house_prices.simulate import simulate as houses
from pyrometer.models.regression.families import Likelihood

TABLES = {
    "house_prices": houses(0, 800),
    "ctr": clicks(0, 4000)[["dwell", "cart", "discount", "device", "clicked"]],
    "credit_risk": applicants(0, 4000),
}
EDITS = {
    "shift": ("= intercept + ", "= 0.3 + intercept + "),
    "tight": ("dist.Normal(0, spread)", "dist.Normal(0.01, 1e-4 * spread)"),
    "laplace": ("dist.Normal(0, spread)", "dist.Laplace(0.01, 1e-4 * spread)"),
}
each_scenario = pytest.mark.parametrize("name", TABLES)


@pytest.fixture
def edit(monkeypatch):
    """Change the text of a scenario's `model.py`, as a user would."""

    def edited(name, old, new):
        module, function = (house_prices, "log_linear") if name == "house_prices" else (ctr, "logistic")
        source, scope = inspect.getsource(module), {}
        assert source.count(old) == 1
        exec(source.replace(old, new), scope)
        monkeypatch.setattr(module, function, scope[function])

    return edited


def problem(name, rows=slice(None), **options):
    return pmr.scenario(name, TABLES[name][rows], **{"terms": "linear"} | options)


def every_fit(name):
    whole = problem(name)
    return (
        pmr.fit(whole),
        pmr.fit(whole, "online"),
        pmr.fit(problem(name, slice(-100)), "online").update(TABLES[name][-100:]),
    )


@cache
def unedited(name):
    fit = pmr.fit(problem(name), "online")
    return fit.posterior, fit.predict(TABLES[name][:50])


def assert_follows(fit, name, site, change):
    """The site is the unedited one after `change`, to a guide's limits, and so the predictions are as they were."""
    posterior, predicted = unedited(name)
    wanted, (mean, sd) = change(posterior.pooled(site)), fit.posterior.moments(site)
    assert fit.diagnostics.ok
    assert (np.abs(mean - wanted.mean(0)) < 0.3 * sd).all()
    np.testing.assert_allclose(sd, wanted.std(0), rtol=0.15)
    np.testing.assert_allclose(fit.predict(TABLES[name][:50]), predicted, rtol=0.15)
    assert (np.abs(fit.predict(TABLES[name][:50])["mean"] - predicted["mean"]) < 0.3 * predicted.epistemic_sd).all()


@pytest.mark.parametrize("module", [house_prices, ctr])
def test_a_model_imports_nothing_of_ours(module):
    source = inspect.getsource(module)
    imports = [
        ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert imports == ["import pyro", "import pyro.distributions as dist", "from torch import Tensor"]
    assert len(source.splitlines()) <= 45


@pytest.mark.parametrize("name", ["house_prices", "credit_risk"])
def test_the_plain_form_is_the_model_on_standardised_columns(name):
    table = TABLES[name].select_dtypes("number")
    features, y = table.iloc[:, :-1], torch.tensor(table.iloc[:, -1].to_numpy(float))
    x = torch.tensor(((features - features.mean()) / features.std(ddof=0)).to_numpy())
    if name == "house_prices":
        model, arguments = house_prices.log_linear, (x, y.log(), y.log().mean(), y.log().std(correction=0))
    else:
        model, arguments = ctr.logistic, (x, y, y.mean().logit())
    fitted = poutine.trace(pmr.scenario(name, table, terms="linear")).get_trace()
    plain = poutine.trace(poutine.replay(model, fitted)).get_trace(*arguments)
    assert plain.stochastic_nodes == fitted.stochastic_nodes
    assert plain.log_prob_sum().item() == pytest.approx(fitted.log_prob_sum().item(), rel=1e-10)


def test_the_full_form_is_the_same_function_with_some_scales_fixed():
    whole = pmr.scenario("ctr", clicks(0, 1000, 10), groups=["user"], slopes=["discount"], time="time")
    fitted = poutine.trace(whole).get_trace()
    values = {name: site["value"] for name, site in fitted.nodes.items() if name.endswith(("effect", "scale"))}
    values |= {name: fitted.nodes[name]["value"] for name in ("intercept", "beta", "curves")} | whole.model.fixed
    plain = poutine.trace(poutine.condition(ctr.logistic, values)).get_trace(*whole.args, **whole.kwargs)
    torch.testing.assert_close(plain.nodes["target"]["fn"].logits, fitted.nodes["target"]["fn"].logits)


@pytest.mark.parametrize("name", ["house_prices", "ctr"])
def test_a_model_takes_mini_batches(name):
    fit = pmr.fit(problem(name, terms="smooth"), pmr.SVI("normal", batch_size=100, steps=5, check=False))
    assert "curves" in fit.draws


@each_scenario
def test_a_shift_of_the_predictor_is_followed(name, edit):
    unedited(name)
    edit(name, *EDITS["shift"])
    for fit in every_fit(name):
        assert_follows(fit, name, "intercept", lambda intercept: intercept - 0.3)
    rows, link = TABLES[name][:5], np.log if name == "house_prices" else logit
    median = fit.predict(rows, level=1e-9).lower
    np.testing.assert_allclose(fit.explain(rows)["mean"].groupby(level=0).sum(), link(median), atol=1e-6)


@each_scenario
def test_another_scale_of_the_likelihood_is_followed(name, edit):
    unedited(name)
    prices = name == "house_prices"
    edit(name, *(("mean, sigma)", "mean, 2 * sigma)") if prices else ("logits=logits", "logits=2 * logits")))
    for fit in every_fit(name):
        assert_follows(fit, name, "sigma" if prices else "beta", lambda values: values / 2)
    if not prices:
        with pytest.raises(pmr.Unsupported, match="would not add up"):
            fit.explain(TABLES[name][:5])


@each_scenario
def test_another_normal_prior_is_followed(name, edit):
    edit(name, *EDITS["tight"])
    for fit in every_fit(name):
        np.testing.assert_allclose(fit.draws["beta"], 0.01, atol=1e-3)
        predicted = fit.predict(TABLES[name][:50])["mean"]
        assert predicted.std() < 0.3 * predicted.mean()


@each_scenario
def test_a_prior_that_is_not_normal_is_sampled_and_never_online(name, edit):
    edit(name, *EDITS["laplace"])
    fit = pmr.fit(problem(name, slice(500)), "nuts")
    np.testing.assert_allclose(fit.draws["beta"], 0.01, atol=3e-3)
    for attempt in (lambda: pmr.fit(fit.problem, "online"), lambda: fit.update(TABLES[name][500:])):
        with pytest.raises(pmr.Unsupported, match="prior on beta"):
            attempt()


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("dist.Normal(0, scale)", "dist.Normal(0, scale**2)", "prior on device.effect"),
        ("dist.Normal(0, scale)", "dist.Normal(intercept, scale)", "prior on device.effect"),
        ("dist.Normal(0, spread)", "dist.Normal(0, spread / len(x))", "prior on beta"),
        ("dist.Normal(0, spread)", "dist.Normal(0, spread * (1 + x.abs().mean(0)))", "prior on beta"),
        ("dist.Normal(centre,", "dist.Normal(outcome.mean(),", "prior on intercept"),
        ("dist.LogNormal((0.3 * spread).log(), 1)", "dist.HalfNormal(spread)", "prior on device.scale"),
        ("logits=logits", "0.1 + 0.8 * logits.sigmoid()", "not log-concave"),
    ],
)
def test_what_a_gaussian_cannot_hold_is_refused_online(old, new, culprit, edit):
    edit("ctr", old, new)
    edited = problem("ctr")
    with pytest.raises(pmr.Unsupported, match=culprit):
        pmr.fit(edited, "online")


def test_a_prior_on_sigma_that_matters_is_not_ok_online(edit):
    edit("house_prices", "dist.HalfNormal(spread)", "dist.HalfNormal(spread / 100)")
    fit = pmr.fit(problem("house_prices", slice(700)), "online")
    assert not fit.diagnostics.ok and not fit.update(TABLES["house_prices"][700:]).diagnostics.ok


def test_another_link_is_followed(edit):
    edit("credit_risk", "logits=logits", "(logits / 2).erf() / 2 + 0.5")
    nuts, online = (pmr.fit(problem("credit_risk"), method) for method in ("nuts", "online"))
    for fit in (nuts, online):
        assert fit.diagnostics.ok
        assert fit.predict(TABLES["credit_risk"])["mean"].mean() == pytest.approx(
            TABLES["credit_risk"].default.mean(), rel=0.01
        )


def test_an_unseen_level_gets_the_models_prior(edit):
    edit("ctr", "dist.Normal(0, scale)", "dist.Normal(1, 3 * scale)")
    fit = pmr.fit(problem("ctr"), "online")
    share = fit.explain(TABLES["ctr"][:1].assign(device="watch")).loc[0, "device"]
    assert share["mean"] == pytest.approx(1)
    assert share["sd"] == pytest.approx(3 * fit.scenario.gaussian.quadratic.scales["device"])


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(x, event_dim=1) @ beta", "(x, event_dim=1).tanh() @ beta", "more than sigma and the sum"),
        ("mean, sigma)", "mean, sigma * x[:, 0].exp())", "more than sigma and the sum"),
        ("(basis, event_dim=1) @ knot_values", "(basis, event_dim=1) @ knot_values / 2", "more than sigma and the sum"),
        ("mean, sigma)", "mean, sigma + 0.1)", "proportional to sigma"),
        ("dist.Normal(mean, sigma)", "dist.StudentT(4, mean, sigma)", "StudentT"),
        ("mean, sigma)", "mean + pyro.sample('noise', dist.Normal(0, spread)), sigma)", "adds the site 'noise'"),
        ("mean, sigma)", "mean + pyro.param('offset', spread), sigma)", "parameter 'offset'"),
        ('"sigma"', '"sd"', "the site 'sd'"),
        ("obs=observed", "obs=observed + 1", "observes the target"),
        ("device=x.device):", "device=x.device), pyro.poutine.scale(scale=2):", "scales or masks"),
    ],
)
def test_a_model_that_predictions_could_not_follow_is_refused(old, new, reason, edit):
    edit("house_prices", old, new)
    with pytest.raises(pmr.InputError, match=reason):
        problem("house_prices", terms="smooth")


@each_scenario
def test_a_saved_fit_refuses_another_likelihood(name, edit, tmp_path):
    pmr.fit(problem(name), "online").save(tmp_path / "a.fit")
    edit(name, *EDITS["shift"])
    fit = pmr.load(tmp_path / "a.fit")
    for use in (fit.predict, fit.update, fit.explain):
        with pytest.raises(pmr.InputError, match="edited after this fit"):
            use(TABLES[name][:5])


def test_a_new_likelihood_needs_no_derivatives_written(edit):
    formula = problem("ctr").scenario.formula
    edit("ctr", "dist.Bernoulli(logits=logits)", "dist.Poisson(logits.exp())")
    y, mean, variance = np.array([0.0, 3, 7]), np.array([-1.0, 0.5, 2]), np.full(3, 0.1)
    rate = np.exp(mean + variance / 2)
    found = Likelihood(ctr.logistic, dist.Poisson, formula).derivatives(y, mean, variance, 1.0, third=True)
    np.testing.assert_allclose(found, [y - rate, rate, np.ones(3)], rtol=1e-6)


def test_predictions_may_be_made_on_several_threads():
    fit, rows = pmr.fit(problem("ctr"), "online"), TABLES["ctr"][:200]
    with ThreadPoolExecutor(4) as pool:
        found = pd.concat(pool.map(fit.predict, (rows[i : i + 1] for i in range(len(rows)))))
    pd.testing.assert_frame_equal(found, fit.predict(rows))
