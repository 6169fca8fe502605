"""A method keeps its colour from picture to picture, and from report to report."""

import re
from collections.abc import Mapping
from itertools import cycle

from pyrometer.inference.fit import Fit

INK, MUTED, FAINT, BAND = "#1d2330", "#626b7d", "#c3c9d4", "#eef0f4"

# The commonest methods have Okabe and Ito's colours, which readers with any colour vision can tell apart.
_OWN_COLOURS = {
    "normal": "#e69f00",
    "full_rank": "#0072b2",
    "mixture": "#009e73",
    "flow": "#cc79a7",
    "nuts": "#3b3358",
    "gibbs": "#56b4e9",
    "metropolis": "#d55e00",
    "exact": "#11644d",
    "sgld": "#8a5cd6",
    "low_rank": "#1aa6b7",
    "laplace": "#8c9a1e",
    "map": "#8c6248",
    "gumbel": "#c2335d",
    "amortized": "#5470e8",
    "online": "#a23b9c",
}


def colours_of(fits: Mapping[str, Fit]) -> dict[str, str]:
    """A colour for each label. Runs that differ only in their seed share one."""
    stems = {label: re.sub(r" \(seed \d+\)$", "", label) for label in fits}
    chosen: dict[str, str] = {}
    for label, fit in fits.items():
        name = fit.method.name
        if name in _OWN_COLOURS and _OWN_COLOURS[name] not in chosen.values():
            chosen[stems[label]] = _OWN_COLOURS[name]
    spare = cycle([each for each in _OWN_COLOURS.values() if each not in chosen.values()] or [MUTED])
    chosen |= {stem: next(spare) for stem in dict.fromkeys(stems.values()) if stem not in chosen}
    return {label: chosen[stem] for label, stem in stems.items()}
