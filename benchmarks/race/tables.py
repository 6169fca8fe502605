"""The race's results as the tables of docs/speed.md. A cell that is not a plain number stays out of the means."""

from statistics import geometric_mean, median

from benchmarks.markdown import markdown
from benchmarks.race import cases, sampling, variational
from benchmarks.race.heats import SYSTEMS, Row
from benchmarks.race.results import Results

Cell = float | str
CLOCKS = ("repeat", "first fit", "long run")
_MOST_ESS = 4000  # a capped run is credited with this many independent draws


def _text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else f"{float(f'{cell:.3g}'):,g}"


def _table(lines: dict[str, dict[str, Cell]]) -> str:
    keys = dict.fromkeys(key for line in sorted(lines.values(), key=len, reverse=True) for key in line)
    header = [key for key in SYSTEMS if key in keys] + [key for key in keys if key not in SYSTEMS]
    rows = [[name, *(_text(line.get(key, "–")) for key in header)] for name, line in lines.items()]
    ratios = {key: [line[key] for line in lines.values() if isinstance(line.get(key), float)] for key in header}
    means = [f"**{_text(geometric_mean(v))}** of {len(v)}" if v and key[0] == "×" else "" for key, v in ratios.items()]
    return markdown(["", *header], [*rows, ["**geometric mean**", *means]])


def _verdict(rows: list[Row]) -> str:
    return ", ".join(f"`{code}`" for code in sorted({code for row in rows for code in row.get("codes", [])})) or "ok"


def rates(rows: list[Row], build: float = 0.0) -> dict[str, float] | str:
    """One system's ESS a second on each clock, or why it has none."""
    stages = {stage: [row for row in rows if row["stage"] == stage] for stage in ("first", "repeat", "long")}
    usual = stages["repeat"] or stages["first"]
    for row in stages["first"] + usual:
        if "fault" in row:
            return f"over {row['seconds']:.0f} s" if row["fault"] == "capped" else "failed"
    wrong = [row.get("discrepancy", 0) > 1 for row in rows]
    if any(wrong) if rows[0]["system"] == "pyrometer" else all(wrong):
        return "wrong"
    long = [row for row in stages["long"] if "fault" not in row] or usual

    def running(row: Row) -> float:
        return row["seconds"] - row.get("compiling", 0)

    return {
        "repeat": median(row["ess"] / running(row) for row in usual),
        "first fit": median(row["ess"] / (row["seconds"] + build) for row in stages["first"] or usual),
        "long run": median(row["ess"] / (running(row) * row["after_warmup"]) for row in long),
    }


def nuts_line(name: str, results: Results) -> dict[str, Cell]:
    rows, found = sampling.judged(name, results), {}
    for system in sampling.entrants(name):
        builds = results.rows(model=name, system=system.split("-")[0], stage="build")
        if its := [row for row in rows if row["system"] == system]:
            found[system] = rates(its, sum(row.get("seconds", 0) for row in builds))
    line = {system: each if isinstance(each, str) else each["repeat"] for system, each in found.items()}
    ours, own = found.pop("pyrometer", ""), [row for row in rows if row["system"] == "pyrometer"]
    peers = [each for each in found.values() if isinstance(each, dict)]
    caps = [row["seconds"] for row in rows if row.get("fault") == "capped"]
    if isinstance(ours, dict) and peers:
        line |= {f"× {clock}": ours[clock] / max(peer[clock] for peer in peers) for clock in CLOCKS}
    elif isinstance(ours, dict) and caps:
        line["× repeat"] = f"over {_text(ours['repeat'] * min(caps) / _MOST_ESS)}"
    if finished := [row for row in own if "fault" not in row and row["stage"] != "long"]:
        last, unchecked = finished[-1], "discrepancy" not in finished[-1]
        line |= {"seconds": last["seconds"], "cores busy": last["cpu_seconds"] / last["seconds"]}
        line["verdict"] = _verdict(finished) + " (no reference)" * unchecked
    return line


def vi_line(name: str, family: str, results: Results) -> dict[str, Cell]:
    own, theirs = (results.rows(model=name, stage=family, system=system) for system in ("pyrometer", "numpyro"))
    if not own or "fault" in own[-1]:
        return {"pyrometer": own[-1]["fault"]} if own else {}
    first, seconds = (row["seconds"] - row["checking"] for row in (own[0], own[-1]))
    line: dict[str, Cell] = {"pyrometer": seconds, "its check": own[-1]["checking"], "verdict": _verdict(own)}
    if points := [point for row in theirs for point in row["curve"]]:
        goal = own[-1]["elbo"] - max(0.5, 0.01 * own[-1]["latents"])
        line["ELBO over NumPyro's best"] = own[-1]["elbo"] - max(elbo for _, elbo in points)
        if reached := [at for at, elbo in points if elbo >= goal]:
            line |= {"numpyro": min(reached), "× repeat": min(reached) / seconds}
            line["× first fit"] = (min(reached) + theirs[0].get("compiling", 0)) / first
        else:
            given = min(row["curve"][-1][0] for row in theirs if row["curve"])
            line |= {"numpyro": f"over {_text(given)}", "× repeat": f"over {_text(given / seconds)}"}
    return line


def startup_table(results: Results) -> str:
    imports, fits, loops = (results.rows(stage=stage) for stage in ("imports", "small fit", "long loop"))
    bare, whole = (median(row["seconds"] for row in rows[1:]) for rows in (imports, fits))
    rows = [
        ["`import torch, pyro`", _text(bare)],
        ["Eight schools as a whole process", f"{_text(whole)}, or {whole / bare:.2f} times that"],
        ["A loop of 5,000 steps, until it samples", _text(loops[0].get("fault") or loops[0]["until_sampling"])],
        ["The same, to the end of four draws and their checks", _text(loops[0]["seconds"])],
    ]
    return markdown(["", "seconds"], rows)


def tables(results: Results) -> dict[str, str]:
    """Markdown by name, for whichever races have results."""
    groups = {"nuts": cases.IN_STAN, "kinds": cases.KINDS}
    lines = {title: {name: nuts_line(name, results) for name in names} for title, names in groups.items()}
    for title, names in {"guided": cases.GUIDED, "vi": cases.AUTOGUIDED}.items():
        pairs = [(name, family) for name in names for family in variational.families(name)]
        lines[title] = {f"{name}, {family}": vi_line(name, family, results) for name, family in pairs}
    filled = {title: {name: line for name, line in each.items() if line} for title, each in lines.items()}
    made = {title: _table(each) for title, each in filled.items() if each}
    return made | ({"startup": startup_table(results)} if results.rows(stage="long loop") else {})
