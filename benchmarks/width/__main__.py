"""Time every scenario, method and call at two sizes, and write the tables of docs/width.md, which gives the method.

python -m benchmarks.width --write
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.markdown import write_into
from benchmarks.width import parts, tables


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", default=list(parts.PARTS), choices=list(parts.PARTS))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the cases or methods to run, by their first word")
    parser.add_argument("--folder", type=Path, help="keeps rows.jsonl, in which later rows replace earlier ones")
    parser.add_argument("--write", action="store_true", help="put the tables in docs/width.md")
    settings = parser.parse_args()
    folder = settings.folder or Path(tempfile.mkdtemp(prefix="width-"))
    folder.mkdir(exist_ok=True)
    log = folder / "rows.jsonl"
    log.touch()
    for part in settings.parts:
        run, names = parts.PARTS[part]
        for name in names:
            if settings.only and name.partition(",")[0] not in settings.only:
                continue
            for found in run(name):
                row = {"part": part, "name": name} | found
                print(*(f"{value:.4g}" if isinstance(value, float) else value for value in row.values()), flush=True)
                with log.open("a") as file:
                    print(json.dumps(row), file=file)
    made = tables.tables([json.loads(line) for line in log.read_text().splitlines()])
    print(*(f"\n{name}\n{table}" for name, table in made.items()), f"\nThe rows are in {log}.", sep="\n")
    if settings.write:
        write_into(Path(__file__).parents[2] / "docs" / "width.md", made)


if __name__ == "__main__":
    main()
