"""Race pyrometer against its peers, and write the tables of docs/speed.md, which gives the method.

PYROMETER_DATA=... python -m benchmarks.race --write
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.markdown import write_into
from benchmarks.race import cases, heats, sampling, tables, variational

RACES = {"nuts": sampling.race, "vi": variational.race}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--races", nargs="*", default=["nuts", "vi", "cold"], choices=["nuts", "vi", "cold"])
    parser.add_argument("--models", nargs="+", default=cases.NAMES, choices=cases.NAMES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cap", type=float, default=120, help="seconds for a peer's NUTS, once one has finished")
    parser.add_argument("--pyro-cap", type=float, default=20, help="seconds for Pyro's NUTS")
    parser.add_argument("--vi-cap", type=float, default=10, help="seconds at which a VI run counts if it falls short")
    parser.add_argument("--folder", type=Path, help="keeps the caches and rows.jsonl, which later runs add to")
    parser.add_argument("--warm-up", action=argparse.BooleanOptionalAction, default=True, help="fill peers' caches")
    parser.add_argument("--pyro", action=argparse.BooleanOptionalAction, default=True, help="race Pyro, the slowest")
    parser.add_argument("--write", action="store_true", help="put the tables in docs/speed.md")
    parser.add_argument("--cold", action="store_true", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    folder = settings.folder or Path(tempfile.mkdtemp(prefix="race-"))
    folder.mkdir(exist_ok=True)
    log = folder / "rows.jsonl"
    log.touch()

    def record(row):
        print(*(f"{value:.4g}" if isinstance(value, float) else value for value in row.values()), flush=True)
        with log.open("a") as file:
            print(json.dumps(row), file=file)

    with tempfile.TemporaryDirectory() as empty:
        settings.cache = Path(empty) if settings.cold else folder
        heats.open_track(settings.cache)
        for race in (RACES[name] for name in settings.races if name in RACES):
            for name in settings.models:
                for row in race(name, settings):
                    record(row)
    if "cold" in settings.races:  # caches are chosen on import, so empty ones need another process
        for system in heats.SYSTEMS[:3]:
            record({"race": "imports", "system": system, "seconds": heats.import_seconds(system)})
        for name in (name for name in settings.models if cases.reference(name) is not None):
            again = ["--cold", "--seeds", "1", "--no-warm-up", "--no-pyro", "--races", *RACES]
            again += ["--folder", str(folder), "--models", name]
            subprocess.run([sys.executable, "-m", __package__, *again], check=True)
    if not settings.cold:
        made = tables.tables([json.loads(line) for line in log.read_text().splitlines()])
        print(*(f"\n{name}\n{table}" for name, table in made.items()), sep="\n")
        if settings.write:
            write_into(Path(__file__).parents[2] / "docs" / "speed.md", made)


if __name__ == "__main__":
    main()
