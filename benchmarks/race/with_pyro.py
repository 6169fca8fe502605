"""Pyro's own NUTS and SVI, with jit, in the model's dtype."""

from time import perf_counter

import numpy as np
import pyro
import torch
from pyro.infer import NUTS, SVI, JitTrace_ELBO, autoguide

from pyrometer.density.space import Space

WARMUP = 200


def prepare(cache):
    torch.set_num_threads(1)  # at these sizes a second thread slows it


def _started(problem, seed):
    """Pyro cannot start itself under an improper prior, so it is given a random point."""
    pyro.set_rng_seed(seed)
    space = Space(problem.model, *problem.args)
    return space, autoguide.init_to_value(values=space.constrain(space.anywhere()).values)


def nuts(name, problem, cap, draws, seed):
    """One chain, for as many of the draws as fit in `cap` seconds."""
    deadline, (_, start) = perf_counter() + cap, _started(problem, seed)
    kernel = NUTS(problem, init_strategy=start, max_plate_nesting=1, jit_compile=True, ignore_jit_warnings=True)
    kernel.setup(WARMUP)
    states = [kernel.initial_params]
    while len(states) <= WARMUP + draws and perf_counter() < deadline:
        states.append(kernel.sample(states[-1]))
    kept = states[WARMUP + 1 :]
    if len(kept) < 20:
        return None
    return {
        site: map_.inv(torch.stack([each[site] for each in kept])).numpy()[None]
        for site, map_ in kernel.transforms.items()
    }


def vi(name, problem, family, rate, seed, report):
    space, start = _started(problem, seed)
    kind = autoguide.AutoDiagonalNormal if family == "normal" else autoguide.AutoMultivariateNormal
    guide = kind(space.call, init_loc_fn=start)
    svi = SVI(space.call, guide, pyro.optim.Adam({"lr": rate}), JitTrace_ELBO(ignore_jit_warnings=True))

    def gaussian():
        factor = guide.scale if family == "normal" else guide.scale[:, None] * guide.scale_tril
        places = {site: np.arange(span.start, span.stop) for site, span in space.spans.items()}
        return places, guide.loc.numpy(force=True), factor.numpy(force=True)

    steps = 0
    while True:
        more = max(50, min(steps // 4, 300))
        for _ in range(more):
            svi.step()
        steps += more
        report(gaussian)
