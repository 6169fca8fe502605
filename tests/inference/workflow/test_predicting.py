"""Which elements keep their posterior in a prediction, which are drawn anew, and where `predict` asks."""

import numpy as np
import pandas as pd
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


def observe(loc, y):
    with pyro.plate("rows", len(loc)):
        pyro.sample("y", dist.Normal(loc, 0.1), obs=y)


def effects(count, name="effect"):
    return pyro.sample(name, dist.Normal(torch.zeros(count), 5.0).to_event(1))


def assert_asks(fit, *args):
    with pytest.raises(pmr.InputError, match=r"cannot tell.*fit\.predictive"):
        fit.predict(*args)


def test_effects_that_are_as_many_as_the_rows_are_not_the_rows_own():
    days = torch.arange(6)
    fit = fitted(lambda t, y=None: observe(effects(6)[t % 6] + t, y), days, Y + days)
    assert mean(fit.predict(days + 6)) == near(Y + days + 6)
    fit = fitted(lambda start, y=None: observe(effects(6)[(start + days) % 6] + start + days, y), 0, Y + days)
    assert mean(fit.predict(6)) == near(Y + days + 6)
    fit = fitted(lambda x, y=None: observe(x @ effects(6), y), torch.eye(6), Y)
    assert mean(fit.predict(2 * torch.eye(6))) == near(2 * Y)

    def tabled(table, y=None):
        group, x = (torch.tensor(table[column].to_numpy()) for column in ("group", "x"))
        observe(effects(int(group.max()) + 1)[group] + x, y)

    fit = fitted(tabled, pd.DataFrame({"group": days, "x": X}), Y + X)
    assert mean(fit.predict(pd.DataFrame({"group": days, "x": RISE}))) == near(Y + RISE)
    assert mean(fit.predict(pd.DataFrame({"group": [4, 1], "x": 0.0}))) == near(Y[[4, 1]])


def test_a_switch_that_is_off_does_not_hide_the_inputs():
    def gated(x, y=None):
        level = pyro.sample("level", dist.Normal(10.0, 0.1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(pyro.sample("on", dist.Bernoulli(0.5)) * (level + x), 0.5), obs=y)

    fit = fitted(gated, X, 10.0 * (Y < 0))
    assert mean(fit.predict(X), "on") == near(Y < 0, 0.05)
    for count in (3, 6, 8):
        assert mean(fit.predict(torch.full((count,), 2.0)), "on") == near([0.5] * count, 0.05)


@pytest.mark.parametrize("shown", [True, False])
@pytest.mark.parametrize("factor", [True, False])
def test_rows_whose_likelihood_is_left_out(factor, shown):
    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            loc = x + pyro.sample("z", dist.Normal(0.0, 3.0))
            fn = dist.Normal(pyro.deterministic("loc", loc) if shown else loc, 0.1)
            if y is not None:
                pyro.factor("y", fn.log_prob(y)) if factor else pyro.sample("y", fn, obs=y)

    fit = fitted(model, X, Y + X)
    assert mean(fit.predict(X), "z") == near(Y)
    if shown:
        assert mean(fit.predict(RISE), "z") == near(0 * Y)
    else:
        assert_asks(fit, RISE)


def test_an_input_stays_one_when_the_site_that_it_fed_is_left_out():
    def model(x, y=None):
        x = pyro.sample("x", dist.Normal(torch.zeros(len(x)), 1.0).to_event(1), obs=x)
        loc = pyro.deterministic("loc", effects(1) * x)
        if y is not None:
            observe(loc, y)

    assert mean(fitted(model, RISE, 2 * RISE).predict(torch.tensor([5.0])), "loc") == near([10])


def test_imputed_values_belong_to_their_rows():
    def model(x, y=None):
        observe(x.masked_scatter(x.isnan(), effects(int(x.isnan().sum())).to(x)), y)

    x = X.where(Y.abs() < 9, torch.nan)
    fit = fitted(model, x, Y)
    assert mean(fit.predict(torch.cat([x, x[:1]]))) == near([9, -9, *X[2:], 0])
    assert mean(fit.predict(torch.tensor([torch.nan, 4.0]))) == near([0, 4])
    assert_asks(fit, RISE.where(Y.abs() > 3, torch.nan))


def stationary(x, y=None):
    kernel = torch.exp(-((x[:, None] - x) ** 2)) + 0.01 * torch.eye(len(x))
    observe(torch.linalg.cholesky(kernel) @ effects(len(x)), y)


def sliding(t, y=None):
    observe(effects(len(t)).cumsum(-1), y)


def standardised(x, y=None):
    plated((x - x.mean()) / x.std(), y)


def relabelled(labels, y=None):
    names, index = np.unique(labels, return_inverse=True)
    observe(effects(len(names))[index], y)


def factorised(labels, y=None):
    index, names = pd.factorize(pd.Series(labels))
    observe(effects(len(names))[index], y)


def test_labels_may_come_in_any_order_if_the_model_sorts_them():
    assert mean(fitted(relabelled, list("abcdef"), Y).predict(list("fedcbaa"))) == near([*Y.flip(0), 9])


def ranked(x, y=None):
    observe(effects(len(x)).cumsum(-1)[x.argsort().argsort()], y)


@pytest.mark.parametrize(
    ("model", "old", "new"),
    [
        (stationary, [RISE], [RISE + 100]),
        (sliding, [RISE], [RISE[:3] + 12]),
        (ranked, [RISE], [RISE + 12]),
        (lambda start, count, y=None: sliding(range(start, start + count), y), [0, 6], [6, 3]),
        (standardised, [X], [torch.cat([X, RISE])]),
        (lambda count, y=None: plated(torch.linspace(0, 1, count), y), [6], [8]),
        (relabelled, [list("abcdef")], [list("bcc")]),
        (factorised, [list("abcdef")], [list("fedcba")]),
        (relabelled, [torch.arange(6)], [torch.tensor([2])]),
        (lambda g, n, y=None: observe(effects(g * n).reshape(g, n).cumsum(-1).flatten(), y), [2, 3], [2, 4]),
    ],
)
def test_it_asks_where_the_arguments_and_the_sites_disagree(model, old, new):
    fit = fitted(model, *old, Y)
    assert mean(fit.predict(*old)) == near(Y)
    assert_asks(fit, *new)


def test_groups_with_other_inputs_of_their_own():
    def model(group, own, y=None):
        observe((effects(len(own)) + own)[group], y)

    fit = fitted(model, torch.arange(6) % 3, X[:3], Y[:3].repeat(2))
    assert mean(fit.predict(torch.tensor([2, 0, 0]), X[:3])) == near(Y[[2, 0, 0]])
    assert_asks(fit, torch.arange(3), RISE[:3])


@pytest.mark.parametrize("group", [torch.arange(6), torch.tensor([2, 0, 1, 5, 3, 4])])
def test_groups_of_one_row_tell_their_own_inputs_from_the_rows(group):
    def model(group, own, x, y=None):
        observe((effects(len(own)) + own)[group] + x, y)

    fit = fitted(model, group, X, X, Y[group] + X)
    for index in (group, group.flip(0), 5 * (group > 2)):
        for other in (RISE, torch.ones(6), (Y > 0).long()):
            assert mean(fit.predict(index, X, other)) == near(Y[index] + other)
            assert_asks(fit, index, other, other)
    assert_asks(fit, torch.arange(2), RISE[:2], X[:2])
    assert mean(fit.predictive(same=["effect"])(group, X + 1, X)) == near(Y[group] + X + 1)


def factor(x):
    return torch.linalg.cholesky(torch.exp(-((x[:, None] - x) ** 2) / 2) + 0.01 * torch.eye(len(x)))


def eigenvector_root(x):
    vectors, values, _ = torch.linalg.svd(factor(x))
    return vectors * values


@pytest.mark.parametrize("matrix", [factor, eigenvector_root, lambda x: factor(x).T, lambda x: factor(x) @ factor(x).T])
def test_a_kernel_that_is_passed_is_no_design_matrix(matrix):
    fit = fitted(lambda kernel, y=None: observe(kernel @ effects(len(kernel)), y), matrix(RISE), Y)
    assert mean(fit.predict(matrix(RISE))) == near(Y)
    for x in (X, X[:4], torch.arange(8.0)):
        assert_asks(fit, matrix(x))
    assert mean(fit.predictive(fresh=["effect"])(matrix(RISE / 2))) == near(0 * Y, 0.5)
    if matrix is factor:
        assert_asks(fit, factor(100 * RISE))
        assert mean(fit.predict(factor(torch.cat([RISE, torch.tensor([90.0])])))) == near([*Y, 0])


def test_a_square_design_matrix_keeps_its_coefficients():
    design = 2 * torch.eye(6) + torch.outer(X, RISE) / 20
    fit = fitted(lambda x, y=None: observe(x @ effects(6), y), design, design @ Y)
    for x in (design.T, torch.eye(6)):
        assert mean(fit.predict(x)) == near(x @ Y)


def test_a_hidden_markov_model_takes_its_length_from_the_observations():
    def model(y=None):
        emitted = dist.Normal(effects(1).expand(2), 0.1)
        pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), torch.zeros(2, 2), emitted), obs=y)

    fit = fitted(model, RISE)
    assert mean(fit.predict(torch.zeros(4))) == near([7] * 4)
    with pytest.raises(pmr.InputError, match="duration="):
        fit.predict()
