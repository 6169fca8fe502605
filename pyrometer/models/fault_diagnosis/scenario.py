"""The `fault_diagnosis` scenario."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from pyrometer.data.bif import read_bif
from pyrometer.data.columns import names
from pyrometer.data.network import Network, Node, ordered
from pyrometer.data.records import stored
from pyrometer.data.tables import read_table
from pyrometer.errors import InputError
from pyrometer.inference.discrete.exact import Exact
from pyrometer.inference.fit import Fit
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.method import Context, Method
from pyrometer.inference.problem import Problem
from pyrometer.inference.runner import run
from pyrometer.inference.scenario import Scenario
from pyrometer.models.fault_diagnosis import model, simulate
from pyrometer.models.fault_diagnosis.evidence import eliminable, impossible, match, refuse_impossible, spelled
from pyrometer.models.restatement import Values, departures, refusal


@stored("fault_diagnosis")
@dataclass(frozen=True)
class FaultDiagnosis(Scenario):
    """Which fault explains the symptoms, by a Bayesian network from a BIF file.

    evidence: the state of each node that was observed.
    faults: the nodes that `pyrometer.faults` ranks. Left out, those with no parents.
    cases: a table of past cases from which to learn the probabilities, with a column for each node.
    prior_cases: how many cases each row of the file's own tables is worth, as a Dirichlet prior.
    """

    name: ClassVar[str] = "fault_diagnosis"
    compared: ClassVar[tuple[str, ...]] = ("exact", "gibbs")
    evidence: Mapping[str, str] | None = None
    faults: Sequence[str] = ()
    cases: str | None = None
    prior_cases: float = 1.0
    priors: Mapping[str, Any] | None = None
    network: Network = field(default_factory=dict, repr=False)
    counts: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.prior_cases < np.inf:
            raise InputError(f"prior_cases must be above 0, such as 1, not {self.prior_cases!r}.")

    def read(self, source: Any) -> Network | pd.DataFrame:
        """A network; or, once there is one, a table of cases for `update`."""
        if isinstance(source, Mapping) and all(isinstance(node, Node) for node in source.values()):
            return ordered(source)
        path = isinstance(source, str | PathLike)
        if self.network and not (path and str(source).lower().endswith((".bif", ".bif.gz"))):
            return read_table(source)
        if not path:
            raise InputError("fault_diagnosis takes a BIF file as its data. Give a table of cases as cases=.")
        return read_bif(source)

    def simulate(self, seed: int) -> Problem:
        truth = simulate.incident(seed)
        shown = {name: truth[name] for name in simulate.SYMPTOMS} if self.evidence is None else self.evidence
        return replace(self, evidence=shown).encode(simulate.cooling_loop())

    def encode(self, data: Network) -> Problem:
        learned = replace(
            self,
            network=data,
            evidence=spelled(data, self.evidence or {}),
            faults=tuple(match("node", name, tuple(data)) for name in names(self.faults)),
            cases=None,
        )
        return (learned if self.cases is None else learned._counting(read_table(self.cases)))._problem()

    @property
    def methods(self) -> Mapping[str, Method]:
        return {"auto": Exact() if eliminable(self.network, self.evidence or {}) else Gibbs()}

    def update(self, fit: Fit, data: pd.DataFrame, context: Context) -> Fit:
        if not isinstance(data, pd.DataFrame):
            raise InputError("update takes a table of cases. For another network, make a new scenario.")
        return run(self._counting(data)._problem(), fit.method, context)

    def concentration(self, node: str) -> np.ndarray:
        """The Dirichlet posterior of each row of a node's table."""
        return self.prior_cases * self.network[node].table + self.counts.get(node, 0)

    def _counting(self, cases: pd.DataFrame) -> "FaultDiagnosis":
        """With `cases` added. A case counts for each node that it shows with all its parents."""
        columns = {str(column).strip().casefold(): column for column in cases.columns}
        codes = {}
        for name, node in self.network.items():
            column = name if name in cases.columns else columns.get(name.casefold())
            if column is not None:
                codes[name] = _codes(cases[column], name, node.states)
        counts = dict(self.counts)
        families = {name: (*node.parents, name) for name, node in self.network.items()}
        shown = {name: family for name, family in families.items() if codes.keys() >= set(family)}
        if not shown:
            raise InputError(f"The cases show no node with its parents. Name their columns {', '.join(self.network)}.")
        for name, family in shown.items():
            cells = np.stack([codes[each] for each in family])
            counts[name] = counts.get(name, 0) + np.zeros_like(self.network[name].table)
            np.add.at(counts[name], tuple(cells[:, (cells >= 0).all(0)]), 1)
        return replace(self, counts=counts)

    def _problem(self) -> Problem:
        # One new case uses each row of a table at most once, so the Dirichlets integrate out to their means.
        weights = {name: self.concentration(name) for name in self.network}
        network = {
            name: replace(node, table=weights[name] / weights[name].sum(-1, keepdims=True))
            for name, node in self.network.items()
        }
        evidence = self.evidence or {}
        if len(evidence) == len(network):
            raise InputError("The evidence covers every node, which leaves nothing to diagnose.")
        parents = {name: node.parents for name, node in network.items()}
        tables = {name: torch.from_numpy(node.table) for name, node in network.items()}

        def restated(at: Values) -> Values:
            return {name: tables[name][tuple(at[each] for each in (*parents[name], name))].log() for name in tables}

        if self.counts and (departed := departures(restated, model.network, parents, tables, {})):
            raise refusal("Counting cases, which is for the tables as they stand,", departed, "Leave the cases out.")
        suspect = not self.priors and impossible(network, evidence)
        if suspect and not departures(restated, model.network, parents, tables, {}):
            refuse_impossible(network, evidence)
        states = {name: torch.tensor(network[name].states.index(state)) for name, state in evidence.items()}
        return Problem.of(self, self.network, model.network, parents, tables, states)


def _codes(column: pd.Series, name: str, states: tuple[str, ...]) -> np.ndarray:
    """Each cell's place among `states`, or -1 if it is empty."""
    codes, values = pd.factorize(column)
    whole = [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
    places = [states.index(match(f"state of {name}", v, states)) if str(v).strip() else -1 for v in whole]
    return np.array([*places, -1])[codes]
