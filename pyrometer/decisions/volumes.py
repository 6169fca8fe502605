"""The reconstruction, its uncertainty, and a family of plausible volumes."""

import numpy as np

from pyrometer.errors import Unsupported
from pyrometer.inference.fit import Fit
from pyrometer.models.tomography.scenario import Tomography


def volumes(fit: Fit) -> dict[str, np.ndarray]:
    """`mean`, `sd` and `draw_1` to `draw_5`, each (z, y, x). `fit.export(folder)` writes them as MRC."""
    if not isinstance(fit.scenario, Tomography):
        raise Unsupported("volumes needs a fit of tomography.")
    return fit.scenario.volumes(fit.posterior)
