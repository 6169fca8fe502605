"""Guides that swap by name. A new one is a file and one line in this table.

Each is also a Pyro guide: `pyro.infer.SVI(model, guide, optimiser, guide.loss)`.
"""

from pyrometer.guides.amortized import Amortized
from pyrometer.guides.base import Guide
from pyrometer.guides.flow import Flow
from pyrometer.guides.full_rank import FullRank
from pyrometer.guides.gumbel import Gumbel
from pyrometer.guides.laplace import Laplace
from pyrometer.guides.low_rank import LowRank
from pyrometer.guides.map import MAP
from pyrometer.guides.mixture import Mixture
from pyrometer.guides.normal import Normal

GUIDES: dict[str, type[Guide]] = {
    "normal": Normal,
    "full_rank": FullRank,
    "low_rank": LowRank,
    "mixture": Mixture,
    "flow": Flow,
    "gumbel": Gumbel,
    "amortized": Amortized,
    "laplace": Laplace,
    "map": MAP,
}
