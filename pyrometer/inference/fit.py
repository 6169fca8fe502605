"""The result of any method on any problem."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyrometer.diagnostics.convergence import labels, mixing
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.method import Context, Method
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.sampler import Sampler
from pyrometer.inference.scenario import Scenario


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A posterior, how it was found, and whether to trust it.

    `tier` is how the engine ran the model, and `reason` why not a faster way. A loaded or updated fit has no
    `problem`, since it keeps no training data.
    """

    posterior: Posterior
    diagnostics: Diagnostics
    method: Method
    scenario: Scenario | None = None
    problem: Problem | None = None
    context: Context = field(default_factory=Context)
    seconds: float = 0.0
    tier: str = "direct"
    reason: str = ""

    @cached_property
    def draws(self) -> Sites:
        """Each site as (chain, draw, *shape), in the model's own space."""
        return self.posterior.draws()

    def summary(self) -> pd.DataFrame:
        """Mean, sd and quantiles of every scalar; for samplers also ess_bulk, ess_tail and r_hat."""
        parts = []
        for name, values in self.draws.items():
            flat = self.posterior.pooled(name).reshape(values.shape[0] * values.shape[1], -1).astype(float)
            mean, sd = self.posterior.moments(name)
            table = np.column_stack([mean.ravel(), sd.ravel(), *np.quantile(flat, [0.05, 0.5, 0.95], axis=0)])
            parts.append(
                pd.DataFrame(table, labels(name, values.shape[2:]), ["mean", "sd", "q05", "q50", "q95"])
            )
        summary = pd.concat(parts)
        return summary.join(mixing(self.draws)) if isinstance(self.method, Sampler) else summary

    def predict(self, data: Any, level: float = 0.9) -> pd.DataFrame:
        """Mean, sd, epistemic_sd, lower and upper for each row, in the target's own units."""
        if not 0 < level < 1:
            raise InputError(f"level must lie between 0 and 1, such as 0.9, not {level!r}.")
        scenario = self._scenario("predict")
        return scenario.predict(self.posterior, scenario.read(data), level)

    def evaluate(self, data: Any) -> pd.Series:
        """The scenario's metrics on rows that have the target."""
        scenario = self._scenario("evaluate")
        return scenario.score(self.posterior, scenario.read(data))

    def update(self, data: Any) -> Fit:
        """A new fit that has also seen these rows. This one is left as it was."""
        scenario = self._scenario("update")
        with self.context.isolated():
            return scenario.update(self, scenario.read(data), self.context)

    def _scenario(self, verb: str) -> Scenario:
        if self.scenario is None:
            raise Unsupported(f"{verb} needs a scenario, and this is a fit of a bare Problem.")
        return self.scenario
