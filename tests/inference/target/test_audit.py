"""What the engine cannot see from its probes, and runs that have no hope."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import sample

import pyrometer as pmr
from pyrometer.density.space import WideSpace
from pyrometer.inference.engine.compiler import pointwise
from pyrometer.inference.method import Context, Refit
from pyrometer.inference.target.audit import _telling, audit
from pyrometer.inference.target.density import Target

REAL, POSITIVE = (dist.ImproperUniform(each, (), ()) for each in (dist.constraints.real, dist.constraints.positive))
X = torch.linspace(-1, 1, 20)


def metered():
    use = sample("use", dist.Gamma(1.0, 0.5))
    rate = torch.arange(1.0, 5)[torch.bucketize(use, torch.tensor([10.0, 20, 30, 40]))]  # no band above 40
    sample("meter", dist.Normal(use, 2.0), obs=torch.tensor(39.5))
    sample("bill", dist.Normal(rate * use, 200.0), obs=torch.tensor(150.0))


@pytest.mark.parametrize(
    ("method", "engine"), [("nuts", "auto"), ("metropolis", "auto"), ("auto", "auto"), ("nuts", "plain")]
)
def test_a_posterior_that_reaches_where_the_model_raises_is_not_ok(method, engine):
    [cause, *_] = pmr.fit(pmr.Problem(metered), method, engine=engine).diagnostics.problems
    assert cause.code == "model_raises"
    assert "IndexError" in cause


@pytest.mark.parametrize("wrong", [lambda x: 3 * x, lambda x: x * torch.nan], ids=["another number", "impossible"])
def test_a_rule_that_is_wrong_only_where_the_posterior_lies_steps_down_a_tier(wrong, monkeypatch):
    right = pointwise.POINTWISE["relu"]
    monkeypatch.setitem(pointwise.POINTWISE, "relu", lambda x: ((x > 100) & (x < 105)).where(wrong(x), right(x)))
    monkeypatch.setattr(
        "pyrometer.inference.target.density.Target.on_trace", lambda *_: torch.nan
    )  # plain is sooner done

    def model():
        sample("y", dist.Normal(sample("mu", dist.Normal(0.0, 1e4)).relu(), 1.0), obs=torch.tensor(99.5))

    fit = pmr.fit(pmr.Problem(model), pmr.NUTS(draws=150, warmup=60, chains=4))
    assert fit.tier == "plain"
    assert "another density than the model itself" in fit.reason
    assert (fit.draws["mu"] > 100).mean() == pytest.approx(0.31, abs=0.09)


def two_intercepts():
    sample("y", dist.Normal(sample("a", REAL) + sample("b", REAL), 1.0), obs=X)


def separated():
    sample("y", dist.Bernoulli(logits=sample("a", REAL) * X), obs=X > 0)


def one_row():
    sample("y", dist.Normal(0.0, sample("a", POSITIVE)), obs=X[0])


@pytest.mark.parametrize("model", [two_intercepts, separated, one_row])
def test_an_improper_posterior_ends_early_and_says_so(model):
    found = pmr.fit(pmr.Problem(model)).diagnostics
    assert found.problems[0].code == "improper"
    assert "do not bound a" in found.problems[0]
    assert found.figures["gradients"] < 2e6


@pytest.mark.parametrize(("steps", "points"), [(10, range(12, 26)), (1000, range(5, 10))])
def test_plain_runs_are_fewer_where_each_is_dear(steps, points):
    def model():
        level = sum(sample(f"x_{n}", dist.Normal(0.0, 1.0)) for n in range(12))
        for _ in range(steps):
            level = (level.sin() * 0.5 + 1).cos().tanh() - level / 2
        sample("y", dist.Normal(level, 1.0), obs=torch.tensor(0.0))

    target = Target(WideSpace(model), Context())
    target.starts(8)
    positions = torch.randn(500, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert len(_telling(target, positions, positions)) in points


def test_a_loop_that_is_compiled_wrongly_where_the_posterior_lies_steps_down(monkeypatch):
    def model():
        level = sample("x", dist.Normal(0.0, 100.0))
        for _ in range(150):
            level = level.abs() * 1.001
        sample("y", dist.Normal(level, 1.0), obs=torch.tensor(90.0))

    monkeypatch.setitem(pointwise.POINTWISE, "abs", lambda x: abs(x) + (abs(x) > 70) * 1e-3)
    target = Target(WideSpace(model), Context())
    target.starts(8)
    assert target.evaluate.tier == "compiled"
    assert audit(target, torch.linspace(50, 51, 40, dtype=torch.float64)).ok
    with pytest.raises(Refit):
        audit(target, torch.linspace(77, 78, 40, dtype=torch.float64))


def test_flat_priors_that_the_data_bound_are_proper():
    def model():
        sample("y", dist.Normal(sample("mean", REAL), sample("sd", POSITIVE)), obs=1e8 * (5 + X))

    assert pmr.fit(pmr.Problem(model), "nuts").diagnostics.ok


def test_a_density_that_jumps_ends_nuts_early_and_auto_changes_method():
    counts = torch.tensor([17.0, 14, 19, 16, 18, 15, 24, 27, 22, 25]).repeat_interleave(2)

    def model():
        early, late = (sample(name, dist.Exponential(0.05)) for name in ("early", "late"))
        before = torch.arange(20) < sample("change", dist.Uniform(0.0, 20.0))
        with pyro.plate("days", 20):
            sample("y", dist.Poisson(torch.where(before, early, late)), obs=counts)

    found = pmr.fit(pmr.Problem(model), "nuts").diagnostics
    assert (found.problems[0].code, found.figures["gradients"] < 2e6) == ("discontinuous", True)
    assert "along change" in found.problems[0]

    days, total = torch.arange(1.0, 21).double(), counts.double().cumsum(0)
    parts = ((total, days), (total[-1] - total, 20 - days))
    weights = sum((1 + events).lgamma() - (1 + events) * (0.05 + span).log() for events, span in parts).softmax(0)
    fit = pmr.fit(pmr.Problem(model))
    assert (fit.method.name, fit.diagnostics.ok) == ("metropolis", True)
    assert fit.draws["change"].mean() == pytest.approx((weights @ (days - 0.5)).item(), abs=0.2)
