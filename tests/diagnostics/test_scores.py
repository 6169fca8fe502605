import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from pyrometer.diagnostics import scores


def test_yes_no_scores_match_scikit_learn():
    random = np.random.default_rng(0)
    probability = random.uniform(0.06, 0.94, 5000).round(1)
    y = random.binomial(1, probability)
    assert scores.auc(y, probability) == pytest.approx(metrics.roc_auc_score(y, probability))
    assert scores.log_loss(y, probability) == pytest.approx(metrics.log_loss(y, probability))
    assert stats.kstest(scores.pit_yes_no(y, probability, seed=1), "uniform").pvalue > 0.01
    assert np.isnan(scores.auc(np.ones(3), np.arange(3)))


def test_by_hand():
    y = np.array([0, 1, 1, 1])
    assert scores.calibration_error(y, np.array([0.25, 0.25, 1, 1])) == pytest.approx(0.125)
    assert scores.rmse(y, np.zeros(4)) == pytest.approx(0.75**0.5)
    assert scores.coverage(y, np.zeros(4), np.full(4, 0.5)) == 0.25
    assert scores.elpd(np.log([[0.1], [0.3]])) == pytest.approx(np.log(0.2))


def test_pit_of_counts_is_uniform():
    counts = np.random.default_rng(0).poisson(2, (20, 3000))
    assert stats.kstest(scores.pit(counts[0], counts[1:]), "uniform").pvalue > 0.01
