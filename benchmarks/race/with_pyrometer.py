"""pyrometer with its defaults, which compute in float64."""

import os

import numpy as np

import pyrometer as pmr
import pyrometer.api


def prepare(cache):
    os.environ["PYROMETER_CACHE"] = str(cache / "pyrometer")


def nuts(name, problem, variant, draws, seed):
    """It goes on by itself until R-hat ≤ 1.01, and its own diagnostics are on the clock."""
    return dict(pmr.fit(problem, pmr.NUTS(ess=0), seed=seed).draws)


def vi(name, problem, family, rate, seed, report):
    """Returns the seconds of the whole fit without its verdict, and of the verdict."""

    def gaussian(guide):
        places = {site: np.arange(span.start, span.stop) for site, span in guide.space.spans.items()}
        if family == "normal":
            return places, guide.loc.numpy(), guide.scale.numpy()
        fitted = guide.gaussian
        factor = fitted.mode.whitening.forward((fitted.log_stretch.exp()[:, None] * fitted.unit_lower()).T).T
        return places, fitted.mode(fitted.shift).numpy(), factor.numpy()

    fit = pyrometer.api.fit(problem, pmr.SVI(family, monitor=lambda guide: report(lambda: gaussian(guide))), seed=seed)
    return fit.seconds - fit.check_seconds, fit.check_seconds
