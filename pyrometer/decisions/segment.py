"""Where the foreground is, and where to look again."""

from typing import Any

from pyrometer.errors import Unsupported
from pyrometer.inference.fit import Fit
from pyrometer.models.segmentation.maps import Maps
from pyrometer.models.segmentation.scenario import Segmentation


def segment(fit: Fit, images: Any) -> dict[str, Maps]:
    """Each image's `probability`, `doubt` and `epistemic` maps, by name. Takes a folder, a file or arrays."""
    if not isinstance(fit.scenario, Segmentation):
        raise Unsupported("segment needs a fit of segmentation.")
    return fit.scenario.maps(fit.posterior, fit.scenario.read(images))
