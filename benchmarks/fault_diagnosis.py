"""Error and time of `exact` and `gibbs` on six queries that pyAgrum answered. Needs PYROMETER_DATA."""

import json
import os
from pathlib import Path
from time import perf_counter

from pyrometer.decisions.marginals import marginals
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.method import Context
from pyrometer.inference.runner import run
from pyrometer.models.fault_diagnosis.scenario import FaultDiagnosis

FOLDER = Path(os.environ["PYROMETER_DATA"]) / "bayes_net"
METHODS = {
    "default": None,
    "gibbs": Gibbs(ess=10_000),
    "gibbs, one node at a time": Gibbs(draws=100, block_size=1),
}

for query in json.loads((FOLDER / "exact_marginals.json").read_text()):
    for label, method in METHODS.items():
        began = perf_counter()
        scenario = FaultDiagnosis(evidence=query["evidence"])
        problem = scenario.encode(scenario.read(FOLDER / "bnlearn" / f"{query['network']}.bif"))
        fit = run(problem, method or problem.scenario.default_method(), Context(progress=False))
        found = marginals(fit)
        seconds = perf_counter() - began
        error = max(abs(found[n][s] - p) for n, row in query["marginals"].items() for s, p in row.items())
        figures = fit.diagnostics.figures
        print(
            f"{query['network']:9} {label:27} error {error:.1e}  {seconds:5.2f} s  ok {fit.diagnostics.ok!s:5}  "
            f"ESS {figures.get('ess_bulk', float('inf')):6.0f}  blocks {figures.get('blocks', 1)}"
        )
