"""The verdicts of `online` and of `update`, against NUTS on all the rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from scipy.special import expit

import pyrometer as pmr
from pyrometer.data import batches
from pyrometer.diagnostics.agreement import agreement
from pyrometer.models.house_prices.simulate import simulate as houses
from pyrometer.models.regression import scenario


def clicks(rows, base=-1.5, slope=0.7, drift=0.0):
    random = np.random.default_rng(0)
    (a, b), kind = random.normal(size=(2, rows)), random.integers(5, size=rows)
    odds = base + slope * a + 0.3 * (kind - 2) + drift * np.linspace(0, 1, rows) * b
    return pd.DataFrame(
        {"a": a, "b": b, "kind": np.array(list("pqrst"))[kind], "clicked": random.random(rows) < expit(odds)}
    )


def flagged(rows, every):
    table = clicks(rows).assign(flag=np.arange(rows) % every == 0)
    return table.assign(clicked=table.clicked & ~table.flag)


def streamed(name, table, first, updates=0, **options):
    fit = pmr.fit(pmr.scenario(name, table[:first], **{"terms": "linear"} | options), "online")
    for rows in np.array_split(np.arange(first, len(table)), updates) if updates else ():
        fit = fit.update(table.iloc[rows])
    return fit


def worst_error(fit, table):
    """Of a mean in sds, or of an sd as a share, under the same terms and fixed scales."""
    reference = pmr.fit(fit.scenario._problem(table), "nuts")
    found = agreement(*(fit.scenario.identified(each.draws) for each in (fit, reference)))
    return max(found.mean_error.max(), (found.sd_ratio - 1).abs().max())


def dearer_later():
    sales = houses(0, 1000)
    return sales.assign(price=sales.price * np.where(sales.index < 500, 1, 1.5))


@pytest.mark.parametrize(
    ("name", "table", "first", "updates"),
    [("ctr", clicks(4000), 2000, 1), ("ctr", clicks(8000), 4000, 40), ("house_prices", dearer_later(), 500, 5)],
    ids=["doubled", "many small updates", "prices that drift"],
)
def test_a_right_update_is_ok(name, table, first, updates):
    fit = streamed(name, table, first, updates)
    assert fit.diagnostics.ok and worst_error(fit, table) < 0.1


@pytest.mark.parametrize(
    ("name", "table", "first", "updates", "code"),
    [
        ("ctr", clicks(4000, drift=2), 1000, 6, "unchecked"),
        ("ctr", clicks(2000, slope=50), 500, 3, "unchecked"),
        ("ctr", flagged(2000, 50), 1000, 2, "unchecked"),
        ("ctr", flagged(2000, 250), 2000, 0, "sds_too_"),
        ("house_prices", houses(0, 20), 20, 0, "means_off"),
    ],
    ids=["drift", "separation", "all no, updated", "all no", "few rows"],
)
def test_a_wrong_gaussian_is_not_ok(name, table, first, updates, code):
    fit = streamed(name, table, first, updates)
    assert any(each.startswith(code) for each in fit.diagnostics.codes) and worst_error(fit, table) > 0.15


def test_nuts_settles_a_small_table_but_not_its_update():
    sales = houses(0, 81)
    fit = streamed("house_prices", sales[:80], 80)
    assert fit.diagnostics.ok and fit.check_seconds > 0
    assert fit.update(sales[80:81]).diagnostics.codes == {"unchecked"}


def test_an_update_does_not_depend_on_the_method_that_came_first():
    table = clicks(3000)
    rough = pmr.fit(pmr.scenario("ctr", table[:2900], terms="linear"), pmr.SVI("normal", steps=5, check=False))
    updated = rough.update(table[2900:])
    assert updated.diagnostics.ok and not rough.diagnostics.ok
    pd.testing.assert_frame_equal(updated.summary(), streamed("ctr", table, 2900, 1).summary())


def test_an_update_of_a_file_with_no_remainder_is_unchecked():
    table = clicks(3000)
    fit = streamed("ctr", table, 2900)
    old = replace(fit, scenario=replace(fit.scenario, remainder=None, coverage=None))
    assert old.update(table[2900:]).update(table[2900:]).diagnostics.codes == {"unchecked"}


def test_a_table_read_in_batches_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "MOST_ROWS", 1000)
    monkeypatch.setattr(scenario, "SELECTION_ROWS", 1000)
    monkeypatch.setattr(scenario, "_BATCH_ROWS", 500)
    for table, right in ((clicks(6000), True), (flagged(6000, 100), False)):
        table.sort_values("clicked").to_parquet(tmp_path / "clicks.parquet")
        fit = pmr.fit(pmr.scenario("ctr", tmp_path / "clicks.parquet", terms="linear"))
        assert fit.diagnostics.ok == right == (worst_error(fit, table) < 0.1)


@pytest.mark.parametrize(("site", "prior"), [("sigma", dist.LogNormal(-0.7, 0.01)), ("beta", dist.HalfNormal(1.0))])
def test_a_prior_that_a_gaussian_cannot_hold_is_refused(site, prior):
    problem = pmr.scenario("house_prices", houses(), terms="linear", priors={site: prior})
    with pytest.raises(pmr.InputError, match=f"prior on {site}"):
        pmr.fit(problem, "online")
    with pytest.raises(pmr.InputError, match=f"prior on {site}"):
        pmr.fit(problem, "map").update(houses(1, 5))


def test_a_normal_prior_is_honoured():
    table = clicks(3000)
    fit = streamed("ctr", table, 2500, 1, priors={"beta": dist.Normal(0.0, 0.03)})
    assert fit.diagnostics.ok and worst_error(fit, table) < 0.1


def test_a_column_that_starts_to_vary_is_named():
    sales = houses(0, 900).assign(promo=np.arange(900) >= 600)
    fit = streamed("house_prices", sales[:600], 300, 1)
    assert fit.diagnostics.ok
    found = fit.update(sales[600:]).update(sales[:5]).diagnostics
    assert found.codes == {"column_left_out"} and "promo" in found.problems[0]


def test_terms_that_the_rows_have_outgrown_are_not_ok():
    sales = houses(0, 1200)
    assert streamed("house_prices", sales, 300, 3, terms="smooth").diagnostics.ok
    assert streamed("house_prices", sales, 40, 3, terms="smooth").diagnostics.codes == {"terms_outgrown"}
    dated = sales.assign(month=np.arange(1200) // 50)
    assert streamed("house_prices", dated, 300, 3, terms="smooth").diagnostics.codes == {"terms_outgrown"}
    assert streamed("house_prices", dated, 300, 3).diagnostics.ok
