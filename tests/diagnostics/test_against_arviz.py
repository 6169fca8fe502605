"""Statistics that are computed here, since ArviZ takes longer to import than a small fit takes to run."""

import numpy as np
import pytest
from arviz_stats.base import array_stats

from pyrometer.diagnostics.hamiltonian import review_energy
from pyrometer.diagnostics.importance import smoothed


@pytest.mark.parametrize("count", [200, 1001, 4000])
@pytest.mark.parametrize("spread", [0.1, 1, 4, 30])
def test_smoothed_weights_and_k_hat(count, spread):
    log_ratios = spread * np.random.default_rng(count).normal(size=count) - 5000
    weights, figures = smoothed(log_ratios)
    log_weights, k_hat = array_stats.psislw(-log_ratios)
    assert figures["k_hat"] == pytest.approx(k_hat, abs=1e-6)
    np.testing.assert_allclose(weights, np.exp(log_weights), rtol=1e-5, atol=1e-200)


@pytest.mark.parametrize("spread", [300, 1e4, 1e9])
def test_weights_that_underflow_are_not_taken_as_reliable(spread):
    weights, figures = smoothed(spread * np.random.default_rng(0).normal(size=4000))
    assert not figures["k_hat"] < 0.7
    assert weights.sum() == pytest.approx(1)


def test_e_bfmi():
    energy = np.random.default_rng(0).normal(size=(4, 300)).cumsum(1)
    found = review_energy(np.zeros(energy.shape, bool), energy)
    assert found.figures["e_bfmi"] == pytest.approx(array_stats.bfmi(energy).min())
