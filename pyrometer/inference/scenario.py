"""The seam between inference and a named scenario: tables in, predictions out."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

import pandas as pd

from pyrometer.data.tables import read_table
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import Unsupported
from pyrometer.inference.method import Context, Method
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem


@dataclass(frozen=True)
class Baseline:
    """A point estimate's held-out scores, under the names that `Scenario.score` uses."""

    name: str
    scores: pd.Series


class Scenario(Protocol):
    """How one kind of data meets one model.

    A scenario is a frozen `@stored` dataclass that subclasses this protocol, which is how its state is saved
    and restored. Its fields are the user's options, and the command line is made from them. What it learns
    from training data (scales, knots, levels) goes in fields marked `repr=False`, which are not options.
    It keeps no training data. "Data" is whatever `read` returns, most often a DataFrame.
    """

    name: ClassVar[str]
    compared: ClassVar[tuple[str, ...]] = ("normal", "full_rank", "nuts")  # when the user names no methods
    unlisted: ClassVar[str] = ""  # why a method that `methods` leaves out is refused; with no reason, it runs as given
    priors: Mapping[str, Any] | None

    def read(self, source: Any) -> Any:
        """Data from a path, or from data already in memory. Every source passes here first."""
        return read_table(source)

    def simulate(self, seed: int) -> Problem:
        """A problem on simulated data."""

    def encode(self, data: Any) -> Problem:
        """Learn the encoding from `data` alone. The problem carries the scenario that has learned it."""

    def under(self, problem: Problem, context: Context) -> Problem:
        """`problem`, made again if it holds something that was trained under another seed or on another device."""
        return problem

    def split(self, data: Any, share: float, seed: int) -> tuple[Any, Any] | None:
        """Training and test data, respecting time order and units. None if nothing can be held out."""
        return None

    def predict(self, posterior: Posterior, data: Any, level: float) -> pd.DataFrame:
        """Columns mean, sd, epistemic_sd, lower and upper on the data's index. Never reads the target."""
        raise Unsupported(f"{self.name} has nothing to predict: see fit.summary() and fit.draws.")

    def score(self, posterior: Posterior, data: Any) -> pd.Series:
        """Metrics of the predictions against the data's target. The first is the headline one."""
        raise Unsupported(f"{self.name} has no target to score against.")

    def explain(self, posterior: Posterior, data: Any, level: float) -> pd.DataFrame:
        """Each term's share of each row's prediction."""
        raise Unsupported(f"{self.name} has no terms to explain a prediction by.")

    def export(self, posterior: Posterior, data: Any, folder: Path) -> list[Path]:
        """Write results that are not tables, such as images or volumes. `data` may be None."""
        raise Unsupported(f"{self.name} has nothing to export: use predict, or fit.summary().")

    def pit(self, posterior: Posterior, data: Any) -> Any:
        """Each row's predictive probability of a value below its target (randomised if discrete), or None."""
        return None

    def outcomes(self, data: Any) -> Any:
        """Each row's target in the units of `predict`, NaN where it is not known."""
        raise Unsupported(f"{self.name} has no outcome to set beside its predictions.")

    def baseline(self, train: Any, test: Any) -> Baseline | None:
        """Fit and score the point estimate that a team would otherwise use."""
        return None

    def identified(self, draws: Sites) -> Sites:
        """The quantities that checks and comparisons use, as (chain, draw, ...).

        Override it where factors rotate, labels switch or weights permute.
        """
        return draws

    def aligned(self, posterior: Posterior) -> Posterior:
        """The posterior that users see, such as one whose components are in the same order in every draw."""
        return posterior

    def review(self, posterior: Posterior) -> Diagnostics:
        """The scenario's own findings on any method's fit, such as collinear columns."""
        return Diagnostics()

    @property
    def methods(self) -> Mapping[str, Method]:
        """What each method's name runs here. "auto" is the default, and "svi" stands for every guide not listed."""
        return {}

    def adapt(self, method: Method) -> Method:
        """The entry of `methods` for `method`, with every setting that the user gave."""
        if hasattr(method, "method"):  # an entry already, such as the method of an earlier fit
            return method
        methods = self.methods
        for name in (method.name, *(kind.__name__.lower() for kind in type(method).__mro__)):
            if name in methods:
                return methods[name] if name == "auto" else _overlaid(methods[name], method)
        if self.unlisted and methods:
            raise Unsupported(f"{method.name} {self.unlisted}")
        return method

    def default_method(self) -> Method | None:
        """What `auto` runs. None: the cheapest method that passes its checks."""
        return self.methods.get("auto")

    def conditionals(self, problem: Problem, context: Context) -> Any:
        """The model's own full conditionals, for `Gibbs`. None: it finds what it can in the model."""
        return None

    def update(self, fit: Any, data: Any, context: Context) -> Any:
        """A new `Fit` that has also seen `data`, with `fit` as its prior. `fit` is left as it was."""
        raise Unsupported(f"{self.name} cannot be updated: fit it again on all the rows.")


def _overlaid(entry: Any, given: Any) -> Method:
    """`given`, with `entry`'s settings where it kept the defaults. An entry that wraps a `method` goes round it."""
    if hasattr(entry, "method"):
        return replace(entry, method=_overlaid(entry.method, given))
    if not isinstance(given, type(entry)):
        return given
    left = [field.name for field in fields(entry) if getattr(given, field.name) is field.default]
    return replace(given, **{name: getattr(entry, name) for name in left})
