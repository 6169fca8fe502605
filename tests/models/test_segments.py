import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pyrometer as pmr
from pyrometer.models.segments.labels import relabelled
from pyrometer.models.segments.simulate import CENTRES, SHARES, SPREAD, simulate


def test_memberships_are_near_the_truth_and_agree_with_the_discrete_draws():
    fit, customers = pmr.fit("segments", "nuts"), simulate()
    assert fit.diagnostics.ok
    joint = SHARES * stats.norm.pdf(customers.to_numpy()[:, None], CENTRES, SPREAD).prod(2)
    predicted = fit.predict(customers)
    assert (predicted["mean"] < 0.9).mean() >= 0.25
    assert np.abs(predicted.segment_1 - joint[:, 1] / joint.sum(1)).mean() < 0.06
    assert np.abs(predicted.segment_1 - fit.draws["segment"].mean((0, 1))).mean() < 0.01
    np.testing.assert_allclose(fit.scenario.profiles(fit.posterior)[CENTRES.columns], CENTRES, atol=3)
    new = simulate(1)
    assert fit.evaluate(new).elpd == pytest.approx(fit.scenario.baseline(customers, new).scores.elpd, abs=0.02)


def test_a_table_with_categories_flags_and_empty_cells():
    random, group = np.random.default_rng(0), np.arange(200) % 2
    table = pd.DataFrame(
        {
            "spend": np.where(random.random(200) < 0.1, np.nan, random.normal(100 + 40 * group, 10)),
            "member": random.random(200) < 0.1 + 0.8 * group,
            "shop": np.where(random.random(200) < 0.1 + 0.8 * group, "web", "street"),
        }
    )
    fit = pmr.fit(pmr.scenario("segments", table), "nuts")
    assert (fit.predict(table).segment == group).mean() > 0.95
    unknown = fit.predict(pd.DataFrame({"spend": [None], "member": [None], "shop": ["kiosk"]}))
    assert unknown.segment_0[0] == pytest.approx(fit.scenario.profiles(fit.posterior)["(share)"][0])


def test_relabelling_undoes_switches_where_the_first_feature_ties():
    random = np.random.default_rng(0)
    truth = np.array([[0.0, -2], [0, 2], [3, 0]])
    order = random.permuted(np.tile(np.arange(3), (2, 50, 1)), axis=2)
    means = truth[order] + random.normal(0, 0.1, (2, 50, 3, 2))
    draws = relabelled({"means": means, "segment": order.argsort(2)}, means, ["means"])
    assert np.abs(draws["means"] - truth).max() < 0.5 and (draws["segment"] == np.arange(3)).all()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (simulate(), {"segments": 1}, "2 or more"),
        (simulate(rows=5), {"segments": 3}, "too few"),
        (pd.DataFrame({"shop": list("ababab")}), {}, "column of numbers"),
    ],
)
def test_bad_input_is_named(table, options, message):
    with pytest.raises(pmr.InputError, match=message):
        pmr.scenario("segments", table, **options)
