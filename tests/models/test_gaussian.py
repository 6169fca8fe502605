import numpy as np

from pyrometer.models.gaussian import Gaussians


def test_intervals_are_the_mixture_s_own_quantiles():
    random = np.random.default_rng(0)
    mixture = Gaussians(random.exponential(size=(500, 3)), random.uniform(0.3, 2, (500, 1)))
    for level in (0.5, 0.9, 0.999):
        lower, upper = mixture.summary(level).T[3:]
        np.testing.assert_allclose([mixture.cdf(lower), 1 - mixture.cdf(upper)], (1 - level) / 2, rtol=0.01)
