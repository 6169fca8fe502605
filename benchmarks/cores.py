"""What more cores would give a default NUTS fit, worked out from fits on this machine. See docs/scale.md.

Each fit takes the chains that so many threads would. The time that it spends in work that threads share is then divided
among them, and the rest is left as it was.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import torch

import pyrometer as pmr
from benchmarks.markdown import markdown, write_into
from benchmarks.race.cases import problem
from pyrometer import threads
from pyrometer.inference.engine import routine
from pyrometer.inference.target.density import Target

MODELS = ("radon", "irt", "german")
GROUP, MOST_GROUPS = 8, 16


def projected(model: pmr.Problem, cores: int) -> str:
    """Seconds, the least ESS a second, and any failed checks."""
    groups, saved, real = min(cores, MOST_GROUPS), [], threads.share

    def share(work: Callable[[int, Iterator[int]], None], jobs: int, count: int) -> None:
        began = perf_counter()
        real(work, jobs, count)
        saved.append((perf_counter() - began) * (1 - min(count, jobs, torch.get_num_threads()) / min(jobs, cores)))

    shared = [patch.object(module, "share", share) for module in (routine, threads)]
    with shared[0], shared[1], patch.object(Target, "abreast", GROUP * groups):
        fit = pmr.fit(model, "nuts")
    seconds, figures = fit.seconds - sum(saved), fit.diagnostics.figures
    rate = min(figures["ess_bulk"], figures["ess_tail"]) / seconds
    return ", ".join([f"{seconds:.2g} s", f"{rate:,.0f}", *(f"`{code}`" for code in sorted(fit.diagnostics.codes))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the table in docs/scale.md")
    settings, own = parser.parse_args(), torch.get_num_threads()
    counts, lines = (1, own, 16, 64), [[name] for name in MODELS]
    for line in lines:
        model = problem(line[0])
        for cores in counts:
            torch.set_num_threads(min(cores, own))
            pmr.fit(model, "nuts")  # fills the caches
            line.append(projected(model, cores))
    print(table := markdown(["", *(f"{each}{', projected' * (each > own)}" for each in counts)], lines))
    if settings.write:
        write_into(Path(__file__).parents[1] / "docs" / "scale.md", {"cores": table})


if __name__ == "__main__":
    main()
