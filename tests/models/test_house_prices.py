import pickle

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from scipy import stats

import pyrometer as pmr
from pyrometer.models.house_prices.simulate import TRUTH, simulate


def online(table, **options):
    return pmr.fit(pmr.scenario("house_prices", table, **options), "online")


@pytest.fixture(scope="module")
def fit():
    return pmr.fit("house_prices", "nuts")


@pytest.fixture(scope="module")
def town():
    """Sales with a bend, a surface, a date, districts and empty cells."""
    random, rows = np.random.default_rng(0), 3000
    east, north, size = random.uniform(-1, 1, (3, rows))
    district, day = random.integers(8, size=rows), random.integers(1000, size=rows)
    log_price = 12 + np.abs(size) + 0.5 * east * north + 0.0003 * day + np.linspace(-0.3, 0.3, 8)[district]
    return pd.DataFrame(
        {
            "east": east,
            "north": north,
            "size": size,
            "garden": np.where(random.random(rows) < 0.2, np.nan, random.random(rows)),
            "sold": (np.datetime64("2020-01-01") + day).astype(str),
            "district": np.array(list("abcdefgh"))[district],
            "price": np.exp(log_price + random.normal(0, 0.05, rows)),
        }
    )


def test_recovers_the_truth_in_the_users_units(fit):
    assert fit.diagnostics.ok
    summary = fit.summary()
    for site, value in TRUTH.items():
        assert abs(summary["mean"][site] - value) < 3 * summary["sd"][site]


def test_predictions_are_calibrated_and_ignore_the_target(fit):
    new = simulate(1, 4000).set_axis(range(10, 4010))
    predicted = fit.predict(new)
    pd.testing.assert_frame_equal(predicted, fit.predict(new[["age", "area", "bedrooms"]]))
    assert predicted.index.equals(new.index)
    assert new.price.between(predicted.lower, predicted.upper).mean() == fit.evaluate(new).coverage
    assert fit.evaluate(new).coverage == pytest.approx(0.9, abs=0.025)
    assert ((new.price - predicted["mean"]) / predicted.sd).std() == pytest.approx(1, abs=0.06)


def test_linear_terms_give_least_squares_with_its_t_intervals():
    houses = simulate(2, 25)
    fit = pmr.fit(pmr.scenario("house_prices", houses, terms="linear"), "nuts")
    x, y = houses.drop(columns="price").assign(one=1).to_numpy(float), np.log(houses.price)
    beta, squares = np.linalg.lstsq(x, y)[:2]
    leverage = np.diag(x @ np.linalg.inv(x.T @ x) @ x.T)
    reach = stats.t.ppf(0.95, 20) * np.sqrt(squares / 20 * (1 + leverage))  # a flat prior on sigma costs one
    predicted = np.log(fit.predict(houses))
    np.testing.assert_allclose(predicted.upper - predicted.lower, 2 * reach, rtol=0.04)
    np.testing.assert_allclose((predicted.upper + predicted.lower) / 2, x @ beta, atol=0.02)


def test_finds_bends_surfaces_dates_and_districts(town):
    fit = online(town[:2000])
    assert fit.evaluate(town[2000:]).rmse_log < 0.06 < 0.3 < online(town[:2000], terms="linear").evaluate(town).rmse_log
    assert fit.draws["sold.slope"].mean() == pytest.approx(0.0003, rel=0.05)
    curves = fit.scenario.effect_curves(fit.posterior)
    assert np.abs(curves["size"]["mean"] - (np.abs(curves["size"].index) - 0.5)).mean() < 0.02
    assert curves["east × north"].index.names == ["east", "north"]
    assert curves["sold"].index.min().year == 2020
    np.testing.assert_allclose(np.diff(curves["district"]["mean"]), 0.6 / 7, atol=0.02)


def test_what_is_unknown_widens_the_interval(town):
    fit, row = online(town), town[:1]
    rows = pd.concat(
        [row, row.assign(district="new"), row.assign(sold=None), row.assign(district=row.district.str.upper())]
    )
    doubt = (fit.predict(rows).epistemic_sd / fit.predict(rows)["mean"]).to_numpy()
    assert doubt[1] > 0.1 and doubt[2] > 0.05 and doubt[0] < 0.02 and doubt[3] == pytest.approx(doubt[0])


def test_updates_add_up_to_one_fit():
    houses = simulate(3, 2000)
    first, whole = online(houses[:40], terms="linear"), online(houses, terms="linear")
    updated = first.update(houses[40:500]).update(houses[500:])
    for site in TRUTH:
        (mean, sd), (exact_mean, exact_sd) = updated.posterior.moments(site), whole.posterior.moments(site)
        assert abs(mean - exact_mean) < 0.3 * exact_sd and sd == pytest.approx(exact_sd, rel=0.05)


def test_priors_hold_through_updates():
    houses = simulate()
    problem = pmr.scenario("house_prices", houses[:100], terms="linear", priors={"beta": dist.Normal(0.0, 1e-4)})
    fit = pmr.fit(pickle.loads(pickle.dumps(problem)), "nuts")
    for each in (fit, fit.update(houses[100:])):
        assert np.abs(each.draws["beta"]).max() < 1e-3


def test_columns_that_give_the_price_away_are_named():
    houses = simulate()
    price, random = houses.price, np.random.default_rng(0)
    copies = {
        "same": price,
        "thousands": (price / 1000).round(),
        "cheapness": 1 / price,
        "band": pd.qcut(price, 4, labels=["budget", "usual", "dear", "grand"]).astype(str),
        "partial": np.log(price).where(random.random(len(price)) < 0.5),
    }
    honest = {
        "valuation": price * random.lognormal(0, 0.05, len(price)),
        "palace": price > price.quantile(0.99),
        "street": random.integers(600, size=len(price)).astype(str) + " Street",
    }
    notes = online(houses.assign(**copies, **honest), terms="linear").diagnostics.notes
    assert {note.split()[1] for note in notes if "gives the target away" in note} == set(copies)


def test_collinear_columns_are_named():
    houses = simulate().eval("upstairs = area - 10 * age")
    assert any("area, age and upstairs are collinear" in note for note in online(houses).diagnostics.notes)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"price": 5}, {}, "'price' is constant"),
        ({"price": np.nan}, {}, "'price' has an empty cell"),
        ({"price": 0}, {}, "above 0"),
        ({"area": np.inf}, {}, "'area' has 'inf'"),
        ({}, {"target": "prise"}, "Did you mean 'price'"),
        ({}, {"ignore": "colour"}, "Unknown column 'colour'"),
        ({}, {"terms": "cubic"}, "terms"),
        ({}, {"slopes": ["age"]}, "groups="),
        ({}, {"priors": {"gamma": dist.Normal(0.0, 1.0)}}, "prior site 'gamma'"),
    ],
)
def test_bad_input_is_named(change, options, message):
    with pytest.raises(pmr.InputError, match=message):
        pmr.scenario("house_prices", simulate(rows=30).assign(**change), **options)


def test_king_county(real_data):
    sales = pd.read_csv(real_data / "house_prices/king_county/kc_house_data.csv.gz")
    test = sales.index % 5 == 4
    fit = online(sales[~test], ignore=["id"], categorical=["zipcode"])
    scores = fit.evaluate(sales[test])
    assert scores.rmse_log <= 0.160 and 0.88 <= scores.coverage <= 0.92
    assert any("sqft_living, sqft_above and sqft_basement" in note for note in fit.diagnostics.notes)


def test_the_design_holds_each_curves_own_shapes():
    houses = simulate()
    formula = pmr.scenario("house_prices", houses).scenario.formula
    rows = formula.encoder.encode(houses.assign(area=2 * houses.area - 1500, age=houses.age.where(houses.age > 9)))
    wanted, first = (
        np.hstack([curve.basis(rows) @ curve.loadings for curve in formula.curves]),
        1 + formula.sizes["beta"],
    )
    assert formula.design(rows, formula.dense_sizes())[:, first:] == pytest.approx(wanted, abs=1e-12)
