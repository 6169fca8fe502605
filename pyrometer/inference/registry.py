"""Methods by name. A new one is a file and one line in this table."""

from collections.abc import Callable
from functools import partial

from pyrometer.guides import GUIDES
from pyrometer.inference.auto import Auto
from pyrometer.inference.discrete.exact import Exact
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.mcmc.metropolis import Metropolis
from pyrometer.inference.mcmc.nuts import NUTS
from pyrometer.inference.mcmc.sgld import SGLD
from pyrometer.inference.method import Method
from pyrometer.inference.svi.method import SVI

METHODS: dict[str, Callable[[], Method]] = {
    "auto": Auto,
    **{name: partial(SVI, name) for name in GUIDES},
    "nuts": NUTS,
    "metropolis": Metropolis,
    "gibbs": Gibbs,
    "sgld": SGLD,
    "exact": Exact,
}
