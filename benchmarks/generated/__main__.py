"""The verdicts against the truth, on generated models.

python -m benchmarks.generated --seeds 0 100 [--methods auto,nuts] [--workers 2] [--out results.jsonl] [--write]
python -m benchmarks.generated --show 17
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from benchmarks.generated import generated, workers
from benchmarks.generated.judge import describe, names
from benchmarks.generated.trial import OUTCOMES, RAW_EXCEPTION, RIGHT_AND_OK, WRONG_AND_OK, Record, gist, trial
from benchmarks.markdown import markdown, write_into


def measure(seeds: range, methods: list[str], processes: int, limit: float, out: Path | None) -> list[Record]:
    """A record for each seed and method. Those that `out` already holds are not fitted again."""
    saved = map(json.loads, out.read_text().splitlines()) if out and out.exists() else []
    records = {(record["seed"], record["method"]): record for record in saved}
    pending = {seed: [method for method in methods if (seed, method) not in records] for seed in seeds}

    with tqdm(total=sum(map(len, pending.values())), unit="fit", disable=None) as bar:

        def report(record: Record) -> None:
            records[record["seed"], record["method"]] = record
            bar.update()
            if out:
                with out.open("a") as file:
                    print(json.dumps(record), file=file)

        workers.run(pending, processes, limit, report)
    return [records[seed, method] for seed in seeds for method in methods]


def counts(records: list[Record], methods: list[str]) -> str:
    tally = Counter((record["method"], record["outcome"]) for record in records)
    lines = [[f"`{method}`", *(str(tally[method, outcome]) for outcome in OUTCOMES)] for method in methods]
    return markdown(["", *(outcome.capitalize() for outcome in OUTCOMES)], lines)


def print_offenders(records: list[Record]) -> None:
    """A broken promise gets a line of its own. Lesser outcomes get a list of seeds."""
    for outcome in (WRONG_AND_OK, RAW_EXCEPTION):
        for record in (record for record in records if record["outcome"] == outcome):
            print(f"\n{outcome}: seed {record['seed']}, {record['method']}\n  {gist(record)}")
            print(f"  {record['description']}")
    lesser: dict[tuple[str, str], list[int]] = {}
    for record in records:
        if record["outcome"] not in (RIGHT_AND_OK, WRONG_AND_OK, RAW_EXCEPTION):
            lesser.setdefault((record["method"], record["outcome"]), []).append(record["seed"])
    print()
    for (method, outcome), seeds in sorted(lesser.items()):
        print(f"{method}, {outcome}:", *seeds)


def show(seed: int, methods: list[str], limit: float) -> None:
    case = generated(seed)
    print(case.description)
    table = {"truth": {}}
    for site, scalars in case.truth.items():
        table["truth"].update(zip(names(site, len(scalars)), map(describe, scalars), strict=True))
    for method in methods:
        record, scores = trial(case, method, seed, limit)
        table[method] = {score.name: score.summary + " WRONG" * score.wrong for score in scores}
        details = [gist(record), *record.get("problems", []), *record.get("frames", [])]
        print(f"\n{method}: {record['outcome']}", *details, sep="\n  ")
    print("\n" + pd.DataFrame(table).fillna("").to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("START", "STOP"))
    parser.add_argument("--methods", type=lambda text: text.split(","), default="auto,nuts,full_rank")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--limit", type=float, default=60.0, help="CPU seconds for one fit")
    parser.add_argument("--out", type=Path, help="a file of JSON lines to append to, and to resume from")
    parser.add_argument("--write", action="store_true", help="put the counts in docs/verdicts.md")
    parser.add_argument("--show", type=int, metavar="SEED", help="one case's truth, beside each method's answer")
    options = parser.parse_args()
    if options.show is not None:
        show(options.show, options.methods, options.limit)
        return
    records = measure(range(*options.seeds), options.methods, options.workers, options.limit, options.out)
    table = counts(records, options.methods)
    print(table)
    print_offenders(records)
    if options.write:
        write_into(Path(__file__).parents[2] / "docs" / "verdicts.md", {"generated": table})


if __name__ == "__main__":
    main()
