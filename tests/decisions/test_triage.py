import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pyrometer as pmr
from pyrometer.decisions.triage import decide
from pyrometer.models.credit_risk.simulate import default_probability, simulate


def predictions(means, sds):
    return pd.DataFrame({"mean": means, "epistemic_sd": sds, "lower": 0.0, "upper": 1.0})


@pytest.mark.parametrize("mean", [0.01, 0.15, 1 / 6, 0.3, 0.95])
def test_at_equal_probability_the_wider_posterior_is_reviewed_first(mean):
    decided = decide(predictions(mean, [0.001, 0.003, 0.002]), 5, 1, budget=1 / 3)
    assert (decided.decision == "review").tolist() == [False, True, False]


@pytest.mark.parametrize(("a", "b"), [(3, 20), (6, 20)])
def test_the_value_of_review_is_the_cost_that_certainty_saves(a, b):
    belief = stats.beta(a, b)
    decided = decide(predictions([belief.mean()], belief.std()), 5, 1, budget=0).iloc[0]
    assert decided.decision == ("approve" if a == 3 else "decline")
    assert decided.review_value == pytest.approx(
        decided.expected_cost - belief.expect(lambda p: min(5 * p, 1 - p)), rel=1e-4
    )
    assert decided.flip_probability == pytest.approx(min(belief.cdf(1 / 6), belief.sf(1 / 6)))


def test_review_catches_the_wrong_decisions():
    fit, applicants = pmr.fit("credit_risk", "online"), simulate(1)
    decided = pmr.triage(fit, applicants)
    wrong = (decided.probability < 1 / 6) != (default_probability(applicants) < 1 / 6)
    reviewed = decided.decision == "review"
    assert reviewed.sum() == 300 and wrong[reviewed].mean() > 5 * wrong[~reviewed].mean()
    for options, message in (({"budget": 10}, "budget"), ({"cost_default": -1}, "cost_default")):
        with pytest.raises(pmr.InputError, match=message):
            pmr.triage(fit, applicants, **options)
    with pytest.raises(pmr.InputError, match="credit_risk"):
        pmr.triage(pmr.fit("house_prices", "online"), applicants)


def test_taiwan(real_data):
    clients = pd.read_csv(real_data / "credit/taiwan_default/UCI_Credit_Card.csv.gz")
    target, test = "default.payment.next.month", clients[clients.index % 5 == 4]
    options = {"target": target, "ignore": ["ID"], "categorical": ["SEX", "EDUCATION", "MARRIAGE"]}
    fit = pmr.fit(pmr.scenario("credit_risk", clients.drop(test.index), **options), "online")
    scores = fit.evaluate(test)
    assert scores.auc >= 0.78 and scores.log_loss <= 0.432 and scores.calibration_error <= 0.02
    decided = pmr.triage(fit, test, 5, 1, budget=0.1)
    cost = np.where(decided.probability < 1 / 6, 5 * test[target], 1 - test[target])
    assert cost[decided.decision == "review"].mean() >= 1.4 * cost.mean()
