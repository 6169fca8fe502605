"""Error and time of `exact` and `gibbs` on six queries that pyAgrum answered. Needs PYROMETER_DATA."""

import json
import os
from pathlib import Path
from time import perf_counter

import pyrometer as pmr

FOLDER = Path(os.environ["PYROMETER_DATA"]) / "bayes_net"
METHODS = {
    "default": "auto",
    "gibbs": pmr.Gibbs(ess=10_000),
    "gibbs, a node at a time": pmr.Gibbs(draws=100, block_size=1),
}

for query in json.loads((FOLDER / "exact_marginals.json").read_text()):
    path = FOLDER / "bnlearn" / f"{query['network']}.bif"
    for label, method in METHODS.items():
        began = perf_counter()
        fit = pmr.fit(pmr.scenario("fault_diagnosis", path, evidence=query["evidence"]), method, seed=0)
        found = pmr.marginals(fit)
        seconds = perf_counter() - began
        error = max(abs(found[n][s] - p) for n, row in query["marginals"].items() for s, p in row.items())
        ess = fit.diagnostics.figures.get("ess_bulk", float("inf"))
        print(f"{path.stem:9} {label:24} error {error:.1e}  {seconds:5.2f} s  ESS {ess:6.0f}", end="  ")
        print("ok" if fit.diagnostics.ok else "not ok")
