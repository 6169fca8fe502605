"""NumPyro's NUTS and SVI, in its default float32. Each reports how long it spent `compiling`."""

from pathlib import Path
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

from benchmarks.race import numpyro_models
from benchmarks.race.heats import CORES, Clock, Row

_COMPILING = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")
_FAMILIES = {"normal": autoguide.AutoDiagonalNormal, "full_rank": autoguide.AutoMultivariateNormal}
_MOST_STEPS = 50_000


def _compilations() -> list[float]:
    """A list that gains the seconds of each compilation from now on."""
    spent: list[float] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: spent.append(seconds) if event.endswith(_COMPILING) else None
    )
    return spent


def nuts(clock: Clock, name: str, arrays: tuple, length: int | None, seed: int, draws: int | None) -> Row:
    """A chain a core, which spares it the warm-up of further chains."""
    numpyro.set_host_device_count(CORES)
    warmup, draws, compiling = length or 1000, draws or length or 4000 // CORES, _compilations()

    class Kernel(NUTS):  # adapts as usual, while `MCMC` keeps the warm-up's steps too
        def init(self, key: jax.Array, _: int, *args: Any, **kwargs: Any) -> Any:
            return super().init(key, warmup, *args, **kwargs)

    kernel = Kernel(getattr(numpyro_models, name))
    with clock():
        sampler = MCMC(kernel, num_warmup=0, num_samples=warmup + draws, num_chains=CORES, progress_bar=False)
        sampler.run(jax.random.key(seed), *map(jnp.asarray, arrays), extra_fields=["num_steps"])
        found = {site: np.asarray(values)[:, warmup:] for site, values in sampler.get_samples(True).items()}
    steps = np.asarray(sampler.get_extra_fields(True)["num_steps"])
    return {"draws": found, "compiling": sum(compiling), "after_warmup": steps[:, warmup:].sum() / steps.sum()}


def vi(clock: Clock, name: str, arrays: tuple, family: str, setting: Any, seconds: float, cache: Path) -> Row:
    """Takes steps for `seconds`, and keeps checkpoints with their times, less compiling."""
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    model, compiling, kept = getattr(numpyro_models, name), _compilations(), []
    with clock():
        began, arrays = perf_counter(), jax.tree.map(jnp.asarray, arrays)
        if family in _FAMILIES:
            guide = _FAMILIES[family](model, init_loc_fn=getattr(numpyro.infer, f"init_to_{setting.start}"))
        else:
            guide = getattr(numpyro_models, f"{name}_guide")
        adam = numpyro.optim.Adam(lambda step: setting.rate / (1 + setting.decay * step))
        svi = SVI(model, guide, adam, Trace_ELBO(setting.particles))
        advance = jax.jit(
            lambda state, n: jax.lax.fori_loop(0, n, lambda _, s: svi.stable_update(s, *arrays)[0], state)
        )
        state, steps = svi.init(jax.random.key(0), *arrays), 0
        while steps < _MOST_STEPS and (not kept or kept[-1][0] - kept[0][0] < seconds):
            more = max(25, steps // 3)
            state, steps = jax.block_until_ready(advance(state, more)), steps + more
            kept.append((perf_counter() - began - sum(compiling), state))
    spent = sum(compiling)
    return {"checkpoints": [(at, _fitted(guide, svi.get_params(state))) for at, state in kept], "compiling": spent}


def _fitted(guide: Any, params: dict[str, jax.Array]) -> dict[str, Any]:
    values = {key: np.array(value) for key, value in params.items()}
    if "auto_loc" not in values:
        return values
    places = guide._unpack_latent(jnp.arange(float(len(values["auto_loc"]))))
    places = {site.removesuffix("_share"): np.asarray(each).astype(int).ravel() for site, each in places.items()}
    factor = values.get("auto_scale_tril", values.get("auto_scale"))
    return {"places": places, "loc": values["auto_loc"], "factor": factor}
