import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pyrometer as pmr
from pyrometer.models.retention.simulate import TRUTH, simulate


def counts(customers, retained):
    return pd.DataFrame({"customers": [customers], "retained": [retained]})


def test_the_prior_alone():
    fit = pmr.fit(pmr.scenario("retention", counts(0, 0)), pmr.NUTS(ess=4000))
    assert pmr.chance_above(fit, 0.35) == pytest.approx(0.238, abs=3 * np.sqrt(0.238 * 0.762 / 4000))


def test_counts_then_single_customers_give_the_conjugate_posterior():
    fit = pmr.fit(pmr.scenario("retention", counts(100, 41)), "nuts")
    fit = fit.update(pd.DataFrame({"retained": ["yes"] * 30 + ["no"] * 20}))
    exact, predicted = stats.beta(12 + 71, 28 + 79), fit.predict(counts(1, 1)).iloc[0]
    assert predicted["mean"] == pytest.approx(exact.mean(), abs=0.1 * exact.std())
    assert predicted.epistemic_sd == pytest.approx(exact.std(), rel=0.08)


def test_cohorts_are_partly_pooled():
    table = simulate()
    fit = pmr.fit("retention", "nuts")
    assert fit.diagnostics.ok
    for site, value in TRUTH.items():
        assert 0.005 < (fit.draws[site] < value).mean() < 0.995
    overall, predicted = fit.draws["rate"].mean(), fit.predict(table)
    kept = (predicted["mean"] - overall) / (table.retained / table.customers - overall)
    assert 0 < kept[table.customers.idxmin()] < 0.5 < kept[table.customers.idxmax()] < 1
    assert pmr.chance_above(fit, predicted.upper[0], table.cohort[0]) == pytest.approx(0.05, abs=0.012)
    pd.testing.assert_frame_equal(fit.predict(table[5:2:-1]), predicted[5:2:-1])
    new = simulate(1, 200).assign(cohort="new")
    assert fit.evaluate(new).coverage > 0.8
    assert fit.evaluate(new).elpd > fit.scenario.baseline(table, new).scores.elpd
    with pytest.raises(pmr.InputError, match="Unknown cohort"):
        pmr.chance_above(fit, 0.35, "1999-01")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (counts(10, 11), "more than"),
        (counts(10, 0.4), "not a count"),
        (counts(10, 4).rename(columns={"customers": "n"}), "trials="),
    ],
)
def test_bad_counts_are_named(table, message):
    with pytest.raises(pmr.InputError, match=message):
        pmr.scenario("retention", table)
