"""nutpie with its defaults, on a Stan program built by BridgeStan, which is found by BRIDGESTAN."""

from pathlib import Path

import bridgestan
import nutpie
from nutpie.compile_stan import CompiledStanModel

from benchmarks.race.heats import CORES, Clock, Row


def build(clock: Clock, program: Path) -> Row:
    """As `nutpie.compile_stan_model` does, which would not keep the library."""
    with clock():
        bridgestan.compile_model(program, make_args=["STAN_THREADS=true"])
    return {}


def nuts(
    clock: Clock, program: Path, data: dict, sites: list[str], seed: int, draws: int | None, low_rank: bool = False
) -> Row:
    """Reading its data is off the clock."""
    library = nutpie._lib.StanLibrary(program.with_name("model_model.so"))
    model = CompiledStanModel(code="", library=library, dims={}, _coords={}, model=None, data=None).with_data(**data)
    settings = {"chains": 4, "cores": CORES, "draws": draws, "seed": seed + 1}
    with clock():
        trace = nutpie.sample(model, progress_bar=False, low_rank_modified_mass_matrix=low_rank, **settings)
    warm, kept = (float(stats.n_steps.sum()) for stats in (trace.warmup_sample_stats, trace.sample_stats))
    return {"draws": {site: trace.posterior[site].to_numpy() for site in sites}, "after_warmup": kept / (warm + kept)}
