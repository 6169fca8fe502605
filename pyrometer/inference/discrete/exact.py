"""Exact inference by elimination, for models whose latents are all discrete."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch

from pyrometer.data.records import stored
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.discrete.elimination import Eliminated, eliminate, marginals, ordering, sample
from pyrometer.inference.discrete.factors import Factor, TooLarge, tabulate, verify
from pyrometer.inference.discrete.structure import PROBES, scopes
from pyrometer.inference.discrete.terms import Terms
from pyrometer.inference.method import Context, Outcome
from pyrometer.inference.posterior import Posterior, Sites
from pyrometer.inference.problem import Problem

MOST_ENTRIES = 100_000_000  # all tables together: 800 MB, and about as much again while they are made


@stored("tables")
@dataclass(frozen=True, eq=False)
class Tables(Posterior):
    """An exact posterior: each variable's probabilities given the variables eliminated after it.

    sites: each site's support, and the numbers of its variables.
    conditionals: in order of elimination, a variable, the scope of its table, and the table.
    derived: draws of the deterministic sites, which need the model and so are made while it is at hand.
    """

    sites: dict[str, tuple[np.ndarray, np.ndarray]]
    conditionals: list[tuple[int, tuple[int, ...], np.ndarray]]
    count: int
    seed: int
    derived: Sites = field(default_factory=dict)

    def probabilities(self, site: str) -> np.ndarray:
        """The marginal of each element of `site`, as (*shape, value)."""
        variables = self.sites[site][1]
        return np.stack([self._marginals[each] for each in variables.flat]).reshape(*variables.shape, -1)

    def moments(self, site: str) -> tuple[np.ndarray, np.ndarray]:
        if site not in self.sites:
            return super().moments(site)
        support, chances = self.sites[site][0].astype(float), self.probabilities(site)
        mean, square = (np.tensordot(chances, support**power, 1) for power in (1, 2))
        return mean, np.sqrt(np.maximum(square - mean**2, 0))

    def states(self, count: int) -> np.ndarray:
        """Independent joint draws, as (draw, variable)."""
        states = np.zeros((count, len(self.conditionals)), np.int32, order="F")
        sample(self._steps, states, np.random.default_rng(self.seed))
        return states

    def draws(self) -> Sites:
        return self._draws

    @cached_property
    def _steps(self) -> list[Eliminated]:
        return [(variable, Factor(scope, table)) for variable, scope, table in self.conditionals]

    @cached_property
    def _marginals(self) -> dict[int, np.ndarray]:
        return marginals(self._steps)

    @cached_property
    def _draws(self) -> Sites:
        states = self.states(self.count)[None]
        latent = {name: support[states[..., variables]] for name, (support, variables) in self.sites.items()}
        return {**latent, **self.derived}


@stored("exact")
@dataclass(frozen=True, kw_only=True)
class Exact:
    """Variable elimination. Marginals, means and sds are exact, and `log_evidence` is among the figures.

    Each variable in turn is summed out of the product of the tables that hold it (Zhang and Poole 1994).

    draws: how many independent draws `fit.draws` makes, when asked.
    max_entries: the most numbers that the tables may hold. A model that needs more is refused.
    """

    name: ClassVar[str] = "exact"
    draws: int = 4000
    max_entries: int = MOST_ENTRIES

    def __post_init__(self) -> None:
        if not (isinstance(self.draws, int | np.integer) and self.draws >= 1):
            raise InputError(f"draws must be a whole number of at least 1, not {self.draws!r}.")

    def run(self, problem: Problem, context: Context) -> Outcome:
        terms = Terms(problem.to(torch.device("cpu")))
        if terms.rest:
            raise Unsupported(
                f"exact needs latents that take finitely many values, and {next(iter(terms.rest))!r} "
                "does not. Use nuts, gibbs or a guide such as normal."
            )
        if not terms.sites:
            raise Unsupported("The model has no latent site, so there is nothing to infer.")
        factors = tabulate(terms, scopes(terms))
        order, total = ordering([f.scope for f in factors], range(terms.width), terms.sizes, self.max_entries)
        if len(order) < terms.width or total > self.max_entries:
            raise TooLarge(f"Elimination needs tables of more than {self.max_entries:,} numbers. Use gibbs.")
        steps, log_evidence = eliminate(factors, order, terms.sizes)
        if log_evidence[0] == -np.inf:
            raise InputError("The observations are impossible: the model gives them probability zero.")
        tables = Tables(
            {name: (site.support.numpy(), site.variables) for name, site in terms.sites.items()},
            [(variable, factor.scope, factor.table) for variable, factor in steps],
            self.draws,
            int(torch.randint(2**62, ())),
        )
        verify(terms, factors, tables.states(PROBES))
        if terms.derived:
            derived = terms.deterministic(tables.states(self.draws))
            tables = replace(tables, derived={name: values[None] for name, values in derived.items()})
        found = Diagnostics(figures={"log_evidence": float(log_evidence[0])})
        return Outcome(tables, found).from_cpu(self.name, context)
