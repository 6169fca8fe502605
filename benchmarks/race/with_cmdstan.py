"""CmdStan's NUTS with its defaults, through cmdstanpy, which finds it by CMDSTAN."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import cmdstanpy

from benchmarks.race.heats import CORES, Clock, Row


def build(clock: Clock, program: Path) -> Row:
    with cmdstanpy.disable_logging(), clock():
        cmdstanpy.CmdStanModel(stan_file=program)
    return {}


def nuts(clock: Clock, program: Path, data: dict, sites: list[str], seed: int, draws: int | None) -> Row:
    """Writing its data and reading its draws are off the clock."""
    model = cmdstanpy.CmdStanModel(exe_file=program.with_suffix(""))
    cmdstanpy.write_stan_json(path := str(program.with_suffix(".json")), data)
    with cmdstanpy.disable_logging(), TemporaryDirectory(dir=program.parent) as folder:
        settings = {"chains": 4, "parallel_chains": CORES, "iter_sampling": draws, "seed": seed + 1}
        with clock():
            fit = model.sample(path, output_dir=folder, show_progress=False, **settings)
        found = {site: fit.stan_variable(site) for site in sites}
        log = "".join(file.read_text() for file in Path(folder).glob("*.txt"))
    warm, kept = (sum(map(float, re.findall(rf"(\S+) seconds \({part}\)", log))) for part in ("Warm-up", "Sampling"))
    by_chain = {site: values.reshape(4, -1, *values.shape[1:]) for site, values in found.items()}
    return {"draws": by_chain, "after_warmup": kept / (warm + kept)}
