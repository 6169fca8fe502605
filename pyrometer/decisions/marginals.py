"""The probability of each state of each discrete site, and the faults that they point to."""

import numpy as np
import pandas as pd

from pyrometer.diagnostics.convergence import labels
from pyrometer.errors import Unsupported
from pyrometer.inference.discrete.exact import Tables
from pyrometer.inference.fit import Fit
from pyrometer.models.fault_diagnosis.scenario import FaultDiagnosis


def marginals(fit: Fit) -> dict[str, dict[str | int, float]]:
    """`{node: {state: probability}}`, with an observed node's state at 1.

    For a model other than `fault_diagnosis`, the nodes are the elements of its sites that take whole numbers,
    such as `z[3]`, and the states are those numbers.
    """
    scenario, found = fit.scenario, _numbered(fit)
    if not isinstance(scenario, FaultDiagnosis):
        return found
    evidence = scenario.evidence or {}
    return {
        name: {
            state: float(evidence[name] == state) if name in evidence else found[name].get(place, 0.0)
            for place, state in enumerate(node.states)
        }
        for name, node in scenario.network.items()
    }


def faults(fit: Fit) -> pd.DataFrame:
    """Columns node, state and probability, likeliest first, for each abnormal state of the fault nodes.

    A node's normal state is its likeliest one when all its parents are normal.
    """
    scenario = fit.scenario
    if not isinstance(scenario, FaultDiagnosis):
        raise Unsupported("faults needs a fit of fault_diagnosis. For any discrete model, see marginals.")
    normal: dict[str, int] = {}
    for name, node in scenario.network.items():
        normal[name] = int(scenario.concentration(name)[tuple(normal[each] for each in node.parents)].argmax())
    roots = [name for name, node in scenario.network.items() if not node.parents]
    found = marginals(fit)
    rows = [
        (name, state, probability)
        for name in scenario.faults or [root for root in roots if root not in (scenario.evidence or {})]
        for place, (state, probability) in enumerate(found[name].items())
        if place != normal[name]
    ]
    ranking = pd.DataFrame(rows, columns=["node", "state", "probability"])
    return ranking.sort_values("probability", ascending=False, kind="stable", ignore_index=True)


def _numbered(fit: Fit) -> dict[str, dict[str | int, float]]:
    found: dict[str, dict[str | int, float]] = {}
    if isinstance(fit.posterior, Tables):
        for site, (support, variables) in fit.posterior.sites.items():
            values, chances = np.unique(support).astype(int), fit.posterior.probabilities(site)
            rows = np.tensordot(chances, support[..., None] == values, 1).reshape(-1, len(values))
            for label, row in zip(labels(site, variables.shape + support.shape[1:]), rows, strict=True):
                found[label] = dict(zip(values.tolist(), row.tolist(), strict=True))
        return found
    for site in fit.draws:
        pooled = fit.posterior.pooled(site)
        if (pooled == pooled.astype(float).round()).all():
            values = np.unique(pooled)
            rows = np.stack([(pooled == value).mean(0).ravel() for value in values], 1)
            for label, row in zip(labels(site, pooled.shape[1:]), rows, strict=True):
                found[label] = dict(zip(values.astype(int).tolist(), row.tolist(), strict=True))
    if not found:
        raise Unsupported("marginals needs discrete sites, and this fit has none. See fit.summary().")
    return found
