"""Fit any Pyro model by many methods, and see which approximation to trust."""

import sys
from contextlib import nullcontext
from importlib import import_module
from typing import Any

from pyrometer.collector import lasting

# Names resolve on first use, so that `pyrometer --help` does not wait for torch.
_HOMES = {
    "scenario": "api",
    "fit": "api",
    "compare": "api",
    "load": "api",
    "Comparison": "api",
    "Problem": "inference.problem",
    "Fit": "inference.fit",
    "SVI": "inference.svi.method",
    "NUTS": "inference.mcmc.nuts",
    "Metropolis": "inference.mcmc.metropolis",
    "Gibbs": "inference.gibbs",
    "SGLD": "inference.mcmc.sgld",
    "Exact": "inference.discrete.exact",
    "marginals": "decisions.marginals",
    "faults": "decisions.marginals",
    "recommend": "decisions.recommend",
    "genes": "decisions.genes",
    "triage": "decisions.triage",
    "chance_above": "decisions.chance",
    "alerts": "decisions.alerts",
    "survival": "decisions.alerts",
    "segment": "decisions.segment",
    "volumes": "decisions.volumes",
    "InputError": "errors",
    "Unsupported": "errors",
}
__all__ = [*_HOMES, "plot"]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("pyrometer.report.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'pyrometer' has no attribute {name!r}")
    home = f"pyrometer.{_HOMES[name]}"
    with nullcontext() if home in sys.modules else lasting():
        return getattr(import_module(home), name)


def __dir__() -> list[str]:
    return __all__


if "torch" in sys.modules:  # the long wait is then over, and a first call that a user times should hold no imports
    __getattr__("fit")
