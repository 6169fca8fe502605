"""The rows as the tables of docs/width.md."""

from benchmarks.markdown import markdown
from benchmarks.width import cases

MOST_GROWTH = 12  # for ten times the rows
MOST_SECONDS = 0.005  # for one answer
_LEAST_MEGABYTES = 10  # below this, growth in memory is the allocator's noise
_MEMORY = {"peak": "peak MB", "growth": "growth MB"}


def _number(value):
    return f"{float(f'{value:.2g}'):g}" if value < 10 else f"{value:,.0f}"


def _marked(text, over):
    return f"**⚠ {text}**" if over else text


def _pair(sizes, call):
    """The larger size's figure, and its ratio to the smaller's."""
    values = [calls[call] for calls in sizes.values() if call in calls]
    if len(values) < 2:
        return "".join(map(_number, values))
    ratio = values[1] / max(values[0], _LEAST_MEGABYTES if call in _MEMORY else 0)
    return _marked(f"{_number(values[1])} ×{ratio:.1f}", ratio > MOST_GROWTH)


def _answer(seconds):
    return _marked(_number(1000 * seconds), seconds > MOST_SECONDS)


def _size(sizes, case):
    return f"{max(sizes):,} {case.unit}" if case.data else ""


def _titled(name, case):
    return name if case.method == "auto" else f"{name}, by `{case.method}`"


def _scaling(found, known, calls):
    lines = [
        [_titled(name, case), _size(found[name], case), *(_pair(found[name], call) for call in calls)]
        for name, case in known.items()
        if name in found
    ]
    return markdown(["", "size", *(_MEMORY.get(call, call) for call in calls)], lines)


def _methods(found):
    lines = [
        [
            name,
            f"{scenario}, {_size(found[name], case)}",
            *(_pair(found[name], call) for call in ("fit", *_MEMORY)),
            ", ".join("yes" if calls["ok"] else "no" for calls in found[name].values()),
        ]
        for name, (scenario, case) in cases.METHODS.items()
        if name in found
    ]
    return markdown(["", "size", "fit", *_MEMORY.values(), "ok at each size"], lines)


def _answers(parts):
    times = {
        f"one row of {name}": sizes[max(sizes)]["one row"]
        for name, sizes in parts.get("scenarios", {}).items()
        if "one row" in sizes[max(sizes)]
    }
    for sizes in parts.get("answers", {}).values():
        times |= sizes[1]
    return markdown(["", "ms", "ms, from a loaded fit"], [[call, *map(_answer, each)] for call, each in times.items()])


def _leak(found):
    (counts,) = found.values()
    lines = [[call, *(_number(calls[call]) for calls in counts.values())] for call in next(iter(counts.values()))]
    return markdown(["fits so far", *map(str, counts)], lines)


def tables(rows):
    """Markdown by name, for whichever parts have rows."""
    parts = {}
    for row in sorted(rows, key=lambda row: row["size"]):
        sizes = parts.setdefault(row["part"], {}).setdefault(row["name"], {})
        sizes.setdefault(row["size"], {})[row["call"]] = row["value"]
    python = ("fit", "compare", "predict", "update", "save", "load", "report", *_MEMORY)
    makers = {
        "scenarios": lambda found: _scaling(found, cases.SCENARIOS, python),
        "methods": _methods,
        "commands": lambda found: _scaling(found, cases.COMMANDS, ("fit", "predict", "compare", "peak")),
        "leak": _leak,
    }
    made = {part: make(parts[part]) for part, make in makers.items() if part in parts}
    return made | ({"answers": _answers(parts)} if parts.keys() & {"scenarios", "answers"} else {})
