"""Race pyrometer against its peers, and write the tables of docs/speed.md, which gives the method.

Heats that the folder already holds are not run again.
"""

import argparse
import signal
from pathlib import Path

from benchmarks.markdown import write_into
from benchmarks.race import cases, heats, sampling, startup, variational
from benchmarks.race.results import Results
from benchmarks.race.tables import tables

MODELS = [*cases.NAMES, "startup"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/race"), help="keeps results, builds and caches")
    parser.add_argument("--models", nargs="*", default=MODELS, choices=MODELS, help="none, for the tables alone")
    parser.add_argument("--systems", nargs="+", default=heats.SYSTEMS, choices=heats.SYSTEMS)
    parser.add_argument("--again", action="store_true", help="first forget these models' heats on these systems")
    parser.add_argument("--vi", action=argparse.BooleanOptionalAction, default=True, help="race guides too")
    parser.add_argument("--seeds", type=int, default=3, help="for heats of under 10 s")
    parser.add_argument("--cap", type=float, default=Results.cap, help="seconds at which a heat is stopped")
    parser.add_argument("--write", action="store_true", help="put the tables in docs/speed.md")
    settings = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running heat is ended too
    results = Results(settings.folder, settings.cap)
    if settings.again:
        results.forget(settings.models, settings.systems)
    if settings.models:
        heats.open_track(settings.systems)
    for name in settings.models:
        for system in settings.systems:
            if system in sampling.entrants(name):
                sampling.race(name, system, results, settings.seeds)
            for family in variational.families(name) if settings.vi and system in ("pyrometer", "numpyro") else []:
                variational.race(name, family, system, results)
            if (name, system) == ("startup", "pyrometer"):
                startup.race(results)
    made = tables(results)
    print(*(f"\n{title}\n{table}" for title, table in made.items()), sep="\n")
    if settings.write:
        write_into(Path(__file__).parents[2] / "docs" / "speed.md", made)


if __name__ == "__main__":
    main()
