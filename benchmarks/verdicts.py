"""Each guide's verdict against the published posteriors: `PYROMETER_DATA=... python -m benchmarks.verdicts`."""

import os

import pandas as pd

import pyrometer as pmr
from benchmarks import reference_models as published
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
    print("fits that are ok: worst error of a mean in sds, worst error of an sd")
    print(cells.unstack(sort=False).to_csv(sep="|"))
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
