import pytest

import pyrometer as pmr
from benchmarks import reference_models as published


@pytest.mark.parametrize("name", published.MODELS)
def test_default_nuts_matches_the_reference(real_data, name):
    fit = pmr.fit(pmr.Problem(published.MODELS[name], *published.arguments(real_data, name)), "nuts")
    mean_error, sd_error = published.errors(fit.draws, published.reference(real_data, name))
    assert (fit.tier, fit.diagnostics.problems) == ("compiled", ())
    assert mean_error <= 0.15
    assert sd_error <= 0.15


def test_full_rank_matches_german_credit(real_data):
    fit = pmr.fit(pmr.Problem(published.german, *published.arguments(real_data, "german")), "full_rank")
    mean_error, sd_error = published.errors(fit.draws, published.reference(real_data, "german"))
    assert mean_error <= 0.15
    assert sd_error <= 0.1
