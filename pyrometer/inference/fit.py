"""The result of any method on any problem."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrometer.data.files import PathLike
from pyrometer.data.inputs import inputs_protected
from pyrometer.diagnostics.convergence import labels, mixing, monte_carlo_error
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.diagnostics.labels import relabelled
from pyrometer.errors import InputError, Unsupported, unknown
from pyrometer.inference.mcmc.sampler import Sampler
from pyrometer.inference.method import Context, Method, explained
from pyrometer.inference.posterior import Draws, Posterior, Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.saving import save_fit
from pyrometer.inference.scenario import Scenario
from pyrometer.inference.state.turns import long_turn, turn
from pyrometer.inference.workflow.identity import Settled
from pyrometer.inference.workflow.inference_data import inference_data
from pyrometer.inference.workflow.memory import Memory
from pyrometer.inference.workflow.predictive import predictive

_SUMMARY = ["mean", "sd", "q05", "q50", "q95"]


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A posterior, how it was found, and whether to trust it.

    `seconds` includes `check_seconds`, the time of a guide's verdict. `tier` is how the engine ran the
    model, and `reason` why not a faster way. `params` holds the `pyro.param`s that were learned. A loaded or
    updated fit has no `problem`, since it keeps no training data.
    """

    posterior: Posterior
    diagnostics: Diagnostics
    method: Method
    scenario: Scenario | None = None
    problem: Problem | None = None
    context: Context = field(default_factory=Context)
    seconds: float = 0.0
    check_seconds: float = 0.0
    tier: str = "direct"
    reason: str = ""
    params: Sites = field(default_factory=dict)
    model: Callable[..., Any] | None = None
    memory: Memory = field(default_factory=Memory)

    @property
    def draws(self) -> Sites:
        """Each site as (chain, draw, *shape), in the model's own space. A guide's draws are one chain."""
        return self.posterior.draws()

    @property
    def ran(self) -> str:
        """What the method was, in words: a scenario may configure it, and `auto` chooses one."""
        return getattr(self.method, "description", self.method.name)

    @property
    def sizes(self) -> pd.Series:
        """How many scalars each site has."""
        return pd.Series({name: values[0, 0].size for name, values in self.draws.items()}, dtype=int)

    @np.errstate(invalid="ignore", over="ignore")  # a deterministic site may be infinite
    def summary(self, sites: Iterable[str] | None = None) -> pd.DataFrame:
        """Mean, sd and quantiles of every scalar; for samplers also ess_bulk, ess_tail and r_hat.

        It shows what the verdict saw: components in one order if labels can switch, and nested R-hat if it used that.
        """
        names = list(self.draws if sites is None else [sites] if isinstance(sites, str) else sites)
        for name in set(names) - self.draws.keys():
            raise unknown("site", name, self.draws)
        names = [name for name in dict.fromkeys(names) if self.draws[name].size]
        draws = self.draws
        checked = relabelled(draws, getattr(self.posterior, "symmetries", ()))
        posterior = self.posterior if checked is draws else Draws({**self.draws, **checked})
        parts = [] if names else [pd.DataFrame(columns=_SUMMARY, dtype=float)]
        for name in names:
            values, (mean, sd) = self.draws[name], posterior.moments(name)
            flat = posterior.pooled(name).reshape(values.shape[0] * values.shape[1], -1).astype(float)
            table = np.column_stack([mean.ravel(), sd.ravel(), *np.quantile(flat, [0.05, 0.5, 0.95], axis=0)])
            parts.append(pd.DataFrame(table, labels(name, values.shape[2:]), _SUMMARY))
        summary = pd.concat(parts)
        if not isinstance(self.method, Sampler) or not names:
            return summary
        superchains = int(self.diagnostics.figures.get("superchains", 0))
        return summary.join(mixing({name: checked[name] for name in names if name in checked}, superchains))

    def brief(self, most: int = 40) -> pd.DataFrame:
        """The summary of as many of the smallest sites as fit in `most` rows."""
        sizes = self.sizes
        fitting = sizes.sort_values(kind="stable").cumsum()[sizes.index] <= most
        return self.summary(sizes.index[fitting]) if fitting.any() else pd.DataFrame()

    def monte_carlo_error(self) -> pd.DataFrame:
        """Each scalar's mcse_mean and mcse_sd, and its autocorrelation at lag 1."""
        return monte_carlo_error({**self.draws, **relabelled(self.draws, getattr(self.posterior, "symmetries", ()))})

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """`predict(table, level=0.9)`: mean, sd, epistemic_sd, lower and upper by row, in the target's units.

        For a bare `Problem` it takes the model's own arguments, and returns each site as (chain, draw, ...).
        """
        if self.scenario:
            return self._by_row(self.scenario.predict, *args, **kwargs)
        return self.predictive()(*args, **kwargs)

    def predictive(
        self, *, fresh: Iterable[str] = (), same: Iterable[str] = (), keep: Iterable[str] = ()
    ) -> Callable[..., Sites]:
        """`predict` for your own model, with what it would not guess settled.

        fresh: plates, or sites with no plate, whose elements are all new. An observed site named here is drawn.
        same: those whose elements are the fitted ones, in their order. Any beyond them are new.
        keep: observed sites that are inputs, and keep the values given.
        """
        if self.scenario:
            raise Unsupported("predictive is for a fit of your own model. For a scenario, use fit.predict(table).")
        if self.model is None:
            raise InputError("A saved fit holds no code. To predict, give it the model again: load(path, model=...).")
        model = self.memory.problem.model if self.memory.problem else self.model
        settled = Settled(*((each,) if isinstance(each, str) else tuple(each) for each in (fresh, same, keep)))

        def predict(*args: Any, **kwargs: Any) -> Sites:
            problem = Problem(model, *args, **kwargs)
            with turn(), torch.inference_mode(False), explained("predict"):
                return predictive(problem, self.posterior, self.params, self.memory.roster, settled, self.context)

        return predict

    def explain(self, table: Any, level: float = 0.9) -> pd.DataFrame:
        """Each term's share of each row's prediction, with an interval."""
        return self._by_row(self._scenario("explain").explain, table, level)

    def _by_row(self, answer: Callable[..., pd.DataFrame], table: Any, level: float = 0.9) -> pd.DataFrame:
        if not 0 < level < 1:
            raise InputError(f"level must lie between 0 and 1, such as 0.9, not {level!r}.")
        data = self._scenario("predict").read(table)
        with turn():
            return answer(self.posterior, data, level)

    def evaluate(self, table: Any) -> pd.Series:
        """The scenario's metrics on rows that have the target."""
        scenario = self._scenario("evaluate")
        data = scenario.read(table)
        with turn():
            return scenario.score(self.posterior, data)

    def update(self, table: Any) -> Fit:
        """A new fit that has also seen these rows. This one is left as it was."""
        scenario = self._scenario("update")
        with long_turn(), self.context.isolated():
            return scenario.update(self, scenario.read(table), self.context)

    def export(self, folder: PathLike, table: Any = None) -> list[Path]:
        """Write the scenario's results in its field's own format, such as MRC volumes. Returns the files."""
        scenario = self._scenario("export")
        with turn(), inputs_protected():
            return scenario.export(self.posterior, None if table is None else scenario.read(table), Path(folder))

    def _scenario(self, verb: str) -> Scenario:
        if self.scenario is None:
            raise Unsupported(f"{verb} needs a scenario, and this is a fit of a bare Problem.")
        return self.scenario

    def save(self, path: PathLike) -> None:
        """Write one file, atomically, that `pyrometer.load` opens with no training data and no pickle."""
        save_fit(self, path)

    def to_arviz(self, problem: Problem | None = None) -> Any:
        """The draws, sampler statistics and pointwise log likelihood, for ArviZ 0.23 or 1.x.

        The log likelihood needs the training data, so give a loaded fit its `problem` again. Draws are
        thinned if it would pass a hundred million numbers.
        """
        draws = self.draws
        with self.context.for_checks().isolated(), torch.no_grad(), explained("to_arviz"):
            if problem is None and (problem := self.memory.problem or self.problem):
                self.memory.require_unchanged(problem)
            return inference_data(draws, self.diagnostics.traces, problem, self.params, self.context)

    @property
    def _title(self) -> str:
        subject = self.scenario.name if self.scenario else self.problem.name if self.problem else "a model"
        tier = self.tier + (f", as {self.reason}" if self.reason else "")
        return f"Fit of {subject} by {self.ran} in {self.seconds:.1f} s ({tier})"

    def __repr__(self) -> str:
        return f"{self._title}: {self.diagnostics}"

    def _repr_html_(self) -> str:
        """For notebooks. It is plain, so that it takes the notebook's own look."""
        found, table = self.diagnostics, self.brief(20)
        figures = ", ".join(f"{name} {value:.5g}" for name, value in found.figures.items())
        verdict = "✓ Passed its checks" if found.ok else "✗ Do not trust"
        points = "".join(f"<li>{escape(each)}</li>" for each in (*found.problems, *found.notes))
        left = self.sizes.sum() - len(table)
        parts = [
            f"<p><b>{verdict}.</b> {escape(self._title)}<br><small>{escape(figures)}</small></p>",
            f"<ul>{points}</ul>" if points else "",
            table.to_html(float_format="{:.4g}".format, na_rep="", border=0) if len(table) else "",
            f"<p><small>{left:,} more scalars are in <code>summary()</code>.</small></p>" if left else "",
        ]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
