"""Which elements keep their posterior in a prediction, which are drawn anew, and where `predict` asks."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.reparam import HaarReparam
from pyro.nn import PyroModule, PyroParam

import pyrometer as pmr

QUICK = pmr.SVI("laplace", check=False)
X = torch.linspace(-1, 1, 6) ** 3
Y = torch.tensor([9.0, -9.0, 6.0, -6.0, 3.0, -3.0])
RISE = torch.linspace(2, 12, 6)


def fitted(model, /, *args, **kwargs):
    return pmr.fit(pmr.Problem(model, *args, **kwargs), QUICK)


def mean(draws, site="y"):
    return draws[site].mean((0, 1))


def near(values, within=0.3):
    return pytest.approx(np.asarray(values, float), abs=within)


def plated(x, y=None):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(0.0, 3.0))
        pyro.sample("y", dist.Normal(z + x, 0.1), obs=y)


def unplated(x, y=None):
    z = pyro.sample("rows", dist.Normal(0.0, 3.0).expand([len(x)]).to_event(1))
    pyro.sample("y", dist.Normal(z + x, 0.1).to_event(1), obs=y)


def looped(x, y=None):
    drawn = []
    for i in pyro.plate("rows", len(x)):
        z = pyro.sample(f"z_{i}", dist.Normal(0.0, 3.0))
        drawn.append(pyro.sample(f"y_{i}", dist.Normal(z + float(x[i]), 0.1), obs=None if y is None else y[i]))
    pyro.deterministic("y", torch.stack(drawn))


def batched(x, y=None):
    with pyro.plate("rows", len(x), subsample_size=3) as rows:
        z = pyro.sample("z", dist.Normal(0.0, 3.0))
        pyro.sample("y", dist.Normal(z + x[rows], 0.1), obs=None if y is None else y[rows])


@pytest.fixture(scope="module", params=[plated, unplated, looped, batched])
def rows(request, tmp_path_factory):
    """Saved and loaded, so that nothing can come from the training data."""
    path = tmp_path_factory.mktemp("rows") / "fit"
    fitted(request.param, X, Y).save(path)
    return pmr.load(path, model=request.param)


def test_rows_are_known_by_their_inputs(rows):
    assert mean(rows.predict(X.double(), 0 * Y)) == near(Y)
    assert mean(rows.predict(torch.cat([X, torch.tensor([50.0])]))) == near([*Y, 50])
    assert mean(rows.predict(X[:4])) == near(Y[:4])
    for count in (1, 6, 7):
        assert mean(rows.predict(torch.full((count,), 100.0))) == near([100] * count)


def test_rearranged_or_edited_rows_must_be_settled(rows):
    edited = torch.cat([X[:5], torch.tensor([20.0])])
    for x in (X.flip(0), X[2:], edited):
        with pytest.raises(pmr.InputError, match=r'fit.predictive\(same=\["rows"\]\).*\(fresh=\["rows"\]\)'):
            rows.predict(x)
    assert mean(rows.predictive(same=["rows"])(edited)) == near(Y + edited - X)
    assert mean(rows.predictive(fresh=["rows"])(X)) == near(X)
    with pytest.raises(pmr.InputError, match="Did you mean 'rows'"):
        rows.predictive(fresh=["row"])(X)


def walk(x, y=None):
    with pyro.plate("time", len(x)):
        drift = pyro.sample("drift", dist.Normal(0.0, 2.0))
        pyro.sample("y", dist.Normal(drift.cumsum(-1) + x, 0.1), obs=y)


def event_walk(x, y=None):
    drift = pyro.sample("drift", dist.Normal(torch.zeros(len(x)), 2.0).to_event(1))
    with pyro.plate("time", len(x)):
        pyro.sample("y", dist.Normal(drift.cumsum(-1) + x, 0.1), obs=y)


def joint_walk(x, y=None):
    level = pyro.sample("level", dist.MultivariateNormal(0 * x, scale_tril=2 * torch.ones(len(x), len(x)).tril()))
    pyro.sample("y", dist.Normal(level + x, 0.1).to_event(1), obs=y)


def stepped_walk(x, y=None):
    level, drawn = 0.0, []
    for t in range(len(x)):
        level = pyro.sample(f"level_{t}", dist.Normal(level, 2.0))
        drawn.append(pyro.sample(f"y_{t}", dist.Normal(level + x[t], 0.1), obs=None if y is None else y[t]))
    pyro.deterministic("y", torch.stack(drawn))


@pytest.mark.parametrize("model", [walk, event_walk, joint_walk, stepped_walk])
def test_a_series_is_forecast_from_its_last_level(model):
    fit = fitted(model, X, RISE + X)
    forecast = fit.predict(torch.cat([X, torch.tensor([5.0, 7.0])]))
    assert mean(forecast) == near([*(RISE + X), 17, 19])
    assert forecast["y"].std((0, 1))[-2:] == pytest.approx([2, 8**0.5], rel=0.06)
    assert mean(fit.predict(X[:3])) == near((RISE + X)[:3])
    with pytest.raises(pmr.InputError, match=r"fit\.predictive"):
        fit.predict(torch.tensor([5.0, 7.0]))


def test_an_observed_series_feeds_its_later_steps():
    def model(steps, y):
        rate, last = pyro.sample("rate", dist.Normal(0.0, 1.0)), 64.0
        for t in range(steps):
            last = pyro.sample(f"y_{t}", dist.Normal(rate * last, 0.1), obs=y[t] if t < len(y) else None)

    fit = fitted(model, 3, torch.tensor([32.0, 16.0, 8.0]))
    forecast = fit.predict(4, torch.tensor([100.0, 40.0]))
    assert [mean(forecast, f"y_{t}") for t in range(4)] == near([32, 50, 20, 10])
    assert (fit.predictive(keep=["y_*"])(4, torch.tensor([100.0, 40.0]))["y_0"] == 100).all()


def test_groups_keep_their_effects_under_new_rows():
    def indexed(group, x, y=None):
        slope = pyro.sample("slope", dist.Normal(torch.zeros(1), 1 / x.abs().max()).to_event(1))
        with pyro.plate("groups", int(group.max()) + 1):
            effect = pyro.sample("effect", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", len(group)):
            pyro.sample("y", dist.Normal(effect[group] + 0.001 * slope * x, 0.1), obs=y)

    for group in (torch.arange(6), torch.arange(6).repeat(2)):
        fit = fitted(indexed, group, X[group], Y[group])
        for new in ([5, 5, 0, 1, 1, 2], [1], [0, 2, 1], [6, 0]):
            assert mean(fit.predict(torch.tensor(new), torch.ones(len(new)))) == near([[*Y, 0][each] for each in new])


def test_nested_plates():
    def nested(x, y=None):
        with pyro.plate("groups", x.shape[1], dim=-1):
            effect = pyro.sample("effect", dist.Normal(0.0, 5.0))
            with pyro.plate("rows", len(x), dim=-2):
                own = pyro.sample("own", dist.Normal(x, 0.1))
                pyro.sample("y", dist.Normal(effect + own, 0.1), obs=y)

    fit = fitted(nested, torch.zeros(2, 6), Y.expand(2, 6))
    assert mean(fit.predict(torch.ones(2, 7)))[0] == near([*(Y + 1), 1])
    with pytest.raises(pmr.InputError, match=r'same=\["groups"\]'):
        fit.predict(torch.ones(2, 3))


def test_rows_with_no_inputs():
    def counted(count, y=None):
        plated(torch.zeros(count), y)

    fit = fitted(counted, 6, Y)
    assert mean(fit.predict(6, -Y)) == near(Y)
    assert mean(fit.predict(7)) == near([*Y, 0])
    with pytest.raises(pmr.InputError, match=r"fit\.predictive"):
        fit.predict(3)
    fit = fitted(lambda y: counted(len(y), y), Y)
    assert mean(fit.predict(Y)) == near(Y)
    assert mean(fit.predict(-Y[:2])) == near([0, 0])
    for y in (-Y, Y[:2]):
        with pytest.raises(pmr.InputError, match=r"fit\.predictive"):
            fit.predict(y)


def test_a_mixtures_classes_belong_to_its_rows():
    def mixture(x, y=None):
        gap = pyro.sample("gap", dist.LogNormal(2.0, 0.1))
        with pyro.plate("rows", len(x)):
            side = pyro.sample("side", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(gap * (2 * side - 1) + x, 2.0), obs=y)

    fit = fitted(mixture, X, 7 * Y.sign())
    assert mean(fit.predict(X), "side") == near(Y > 0, 0.05)
    assert mean(fit.predict(X + 0.123), "side") == near([0.5] * 6, 0.05)


def test_inputs_are_kept():
    def imputing(x, seen, y=None):
        slope, noise = pyro.sample("slope", dist.Normal(0.0, 5.0)), pyro.sample("noise", dist.HalfNormal(9.0))
        with pyro.plate("rows", len(x)):
            x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x, obs_mask=seen)
            pyro.sample("y", dist.Normal(slope * x, noise), obs=y)

    fit = fitted(pyro.condition(imputing, {"noise": torch.tensor(0.1)}), X, X > -1, 3 * X)
    new = torch.tensor([-2.0, 2.0, torch.nan]), torch.tensor([True, True, False])
    assert mean(fit.predict(*new)) == near([-6, 6, 0])
    assert fit.predict(*new)["y"][..., 0].std() < 0.3
    assert mean(fit.predictive(fresh=["x"])(*new)) == near([0, 0, 0])


def test_a_noisy_reading_of_a_new_rows_latent_is_not_passed_over():
    def model(reading, y=None):
        with pyro.plate("rows", len(reading)):
            z = pyro.sample("z", dist.Normal(0.0, 3.0))
            pyro.sample("reading", dist.Normal(z, 0.1), obs=reading)
            pyro.sample("y", dist.Normal(z, 0.1), obs=y)

    with pytest.raises(pmr.InputError, match=r'fresh=\["reading"\]'):
        fitted(model, Y, Y).predict(torch.ones(2))


def test_a_drawn_index_out_of_range_raises():
    def model(x, y=None):
        use = pyro.sample("use", dist.Normal(pyro.sample("slope", dist.Normal(1.0, 0.01)) * x, 2.0), obs=y)
        pyro.deterministic("rate", torch.ones(2)[torch.bucketize(use, torch.tensor([20.0, 40.0]))])

    with pytest.raises(IndexError):
        fitted(model, RISE, RISE).predict(torch.tensor([36.0]))


def test_one_batch_integer_features_and_awkward_names():
    def cars(model, self=None):
        weights = pyro.sample("draw", dist.Normal(torch.zeros(2), 5.0).to_event(1))
        with pyro.plate("rows", 1000, len(model)):
            pyro.sample("y", dist.Normal(model @ weights, 1.0), obs=self)

    fit = fitted(cars, model=torch.eye(2, dtype=torch.long), self=Y[:2])
    assert mean(fit.predict(model=torch.tensor([[2, 0], [0, 1], [1, 1]]))) == near([18, -9, 0])
    assert fit.to_arviz()["log_likelihood"]["y"].shape[2:] == (2,)


def test_a_reparameterised_site_is_no_observation():
    fit = fitted(pyro.poutine.reparam(event_walk, {"drift": HaarReparam()}), X, RISE)
    assert list(fit.to_arviz()["log_likelihood"]) == ["y"]
    assert mean(fit.predict(X)) == near(RISE)
    with pytest.raises(pmr.InputError, match=r"fit\.predictive"):
        fit.predict(torch.cat([X, X]))


class Line(PyroModule):
    def __init__(self):
        super().__init__()
        self.noise, self.shift = PyroParam(torch.tensor(1.0), dist.constraints.positive), torch.nn.Parameter(X[0] + 1)

    def forward(self, x, y=None):
        pyro.sample("y", dist.Normal(x + self.shift, self.noise).to_event(1), obs=y)


@pytest.mark.parametrize("local", [False, True])
def test_a_model_of_only_parameters(local, tmp_path):
    with pyro.settings.context(module_local_params=local):
        comparison = pmr.compare(pmr.Problem(Line(), X, X + RISE), ["map"])
        fit = comparison.fits["map"]
        fit.save(tmp_path / "fit")
        comparison.report(tmp_path / "page.html")
        for each in (fit, pmr.load(tmp_path / "fit", model=Line())):
            y = each.predict(torch.zeros(1))["y"]
            assert (y.mean(), y.std()) == near([7, RISE.std(correction=0)], 0.15)
            assert each.summary().empty
        assert "map" in repr(comparison) + fit._repr_html_()
        assert fit.to_arviz()["log_likelihood"]["y"].shape == (1, 1, 6)
