"""The race's results on disk, a line a heat, from which it resumes."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from benchmarks.race.heats import Row


@dataclass(frozen=True)
class Results:
    """`folder` holds results.jsonl, each heat's moments, the built Stan programs and the caches."""

    folder: Path
    cap: float = 150

    def place(self, *parts: str) -> Path:
        path = self.folder.resolve().joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def rows(self, **match: object) -> list[Row]:
        """The latest line of each heat that matches."""
        path = self.place("results.jsonl")
        lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        latest = {(row["model"], row["system"], row["stage"], row["run"]): row for row in lines}
        return [row for row in latest.values() if match.items() <= row.items()]

    def once(self, model: str, system: str, stage: str, run: int, heat: Callable[[], Row]) -> Row:
        """The recorded heat. It is run if there is none, if it failed, or if a lower cap stopped it."""
        key = {"model": model, "system": system, "stage": stage, "run": run}
        for row in self.rows(**key):
            if "fault" not in row or (row["fault"] == "capped" and row["seconds"] >= self.cap):
                return row
        row = key | heat()
        with self.place("results.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
        shown = {name: round(value, 3) if isinstance(value, float) else value for name, value in row.items()}
        print(*(f"{name}={value}" for name, value in shown.items() if name not in ("curve", "moments")), flush=True)
        return row

    def forget(self, models: Collection[str], systems: Collection[str]) -> None:
        """Drop these heats, but not the builds."""
        chosen = [row for row in self.rows() if row["model"] in models and row["system"] in systems]
        kept = [row for row in self.rows() if row not in chosen or row["stage"] == "build"]
        self.place("results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
