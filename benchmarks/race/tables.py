"""The race's rows as the tables of docs/speed.md."""

import numpy as np
import pandas as pd

from benchmarks.markdown import markdown
from benchmarks.race.cases import NAMES
from benchmarks.race.sampling import PEERS


def _number(value):
    return "–" if pd.isna(value) else f"{float(f'{value:.3g}'):,g}"


def _markdown(table, ratios=()):
    table = table.reindex([name for name in NAMES if name in table.index] or table.index)
    means = {column: np.exp(np.log(table[column].dropna().astype(float)).mean()) for column in ratios}
    rows = [[name, *(v if isinstance(v, str) else _number(v) for v in row)] for name, row in table.iterrows()]
    if ratios:
        rows.append(["**geometric mean**", *(f"**{_number(means[c])}**" if c in means else "" for c in table.columns)])
    return markdown(["", *table.columns], rows)


def nuts_table(rows):
    rows = rows.reindex(columns=["model", "system", "variant", "rate", "fault", "rate_at_most"])
    rates = rows.pivot_table("rate", "model", ["system", "variant"], "median")
    faults = rows.dropna(subset="fault").groupby(["model", "system", "variant"]).fault.first()
    names = {("pyrometer", "default"): "pyrometer", **{p: " ".join(p) for p in PEERS}, ("pyro", "jit"): "Pyro"}
    rates = rates.reindex(columns=list(names)).set_axis(list(names.values()), axis=1)
    table = rates.astype(object)
    for (model, *entrant), fault in faults.items():
        if entrant[0] == "pyrometer" or pd.isna(table.loc[model, names[tuple(entrant)]]):
            table.loc[model, names[tuple(entrant)]] = fault
    best = rates[[" ".join(peer) for peer in PEERS]].max(axis=1)
    table["× best peer"] = rates.pyrometer / np.fmax(best, rows.groupby("model").rate_at_most.max())
    table["× Pyro"] = rates.pyrometer / rates.Pyro
    return _markdown(table, ["× best peer", "× Pyro"])


def seconds_table(rows, imports):
    rows = rows[(rows.race != "nuts") | rows.variant.isin(["default", "diagonal"])]
    times = rows.groupby(["stage", "race", "system", "model"]).seconds.median().unstack("stage").dropna()
    table = np.exp(np.log(times).groupby(["race", "system"]).mean()).reindex(columns=["warm", "cold"])
    table["whole process, warm"] = table.warm.add(imports.groupby("system").seconds.median(), level="system")
    table.index = [f"`{race}`, {system}" for race, system in table.index]
    return _markdown(table.rename(columns={"warm": "warm cache", "cold": "cold cache"}))


def vi_table(rows):
    table = rows.pivot_table("seconds", "model", "system", "median").reindex(columns=["pyrometer", "numpyro", "pyro"])
    table["× NumPyro"], table["× Pyro"] = table.numpyro / table.pyrometer, table.pyro / table.pyrometer
    for (model, system), share in rows.groupby(["model", "system"]).capped.mean().items():
        if share > 0.5:
            table = table.astype({system: object})
            table.loc[model, system] = f"over {_number(table.loc[model, system])}"
    own = rows[rows.system == "pyrometer"].groupby("model")
    table["to its own stop"], table["its verdict"] = own.fit_seconds.median(), own.check_seconds.median()
    return _markdown(table.rename(columns={"numpyro": "NumPyro", "pyro": "Pyro"}), ["× NumPyro", "× Pyro"])


def tables(rows):
    """Markdown by name, for whichever races have rows."""
    rows = pd.DataFrame(rows)
    warm = dict(list(rows[rows.stage == "warm"].groupby("race")))
    made = {race: (nuts_table if race == "nuts" else vi_table)(its_rows) for race, its_rows in warm.items()}
    if warm and (rows.stage == "cold").any():
        made["seconds"] = seconds_table(rows, rows[rows.race == "imports"])
    return made
