"""Each guide's verdict against the published posteriors.

PYROMETER_DATA=... python -m benchmarks.verdicts [--write]
"""

import os
import sys
from pathlib import Path

import pandas as pd

import pyrometer as pmr
from benchmarks import reference_models as published
from benchmarks.markdown import markdown, write_into
from pyrometer.guides import GUIDES

SEEDS = range(3)


def trials():
    data = os.environ["PYROMETER_DATA"]
    for name, model in published.MODELS.items():
        problem, truth = pmr.Problem(model, *published.arguments(data, name)), published.reference(data, name)
        for method in [*(guide for guide in GUIDES if guide != "map"), "auto", "nuts"]:
            for seed in SEEDS:
                try:
                    fit = pmr.fit(problem, method, seed=seed)
                except pmr.Unsupported:
                    break
                yield name, method, seed, fit.diagnostics.ok, *published.errors(fit.draws, truth)


def main():
    table = pd.DataFrame(trials(), columns=["model", "method", "seed", "ok", "mean_error", "sd_error"])
    table["close"] = (table.mean_error <= 0.1) & (table.sd_error <= 0.1)
    table["wrong"] = (table.mean_error > 0.5) | (table.sd_error > 1 / 3)
    cells = table.groupby(["model", "method"], sort=False).apply(
        lambda runs: f"{runs.ok.sum()}/{len(runs)}: {runs.mean_error.max():.2f}, {runs.sd_error.max():.0%}"
    )
    cells = cells.unstack(sort=False).fillna("")
    made = markdown(["", *(f"`{name}`" for name in cells)], [[name, *row] for name, row in cells.iterrows()])
    print(made)
    if "--write" in sys.argv:
        write_into(Path(__file__).parents[1] / "docs" / "verdicts.md", {"verdicts": made})
    guides = table[table.method.isin(GUIDES)]
    for kind in ("close", "wrong"):
        print(
            f"{kind}: {guides[kind].sum()} of {len(guides)} guide fits, of which {guides.ok[guides[kind]].sum()} are ok"
        )
    print(
        "worst errors among those that are ok:", guides[guides.ok][["mean_error", "sd_error"]].max().round(2).to_dict()
    )


if __name__ == "__main__":
    main()
