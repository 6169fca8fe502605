"""The loop of SVI: windows of ascent, until convergence, a monitor's word or the budget."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch
from pyro.params import user_param_name
from torch import Tensor

from pyrometer.data.archive import read_archive, write_archive
from pyrometer.density.arithmetic import Arithmetic
from pyrometer.density.plates import rows
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.errors import InputError, Unsupported
from pyrometer.guides.pyro_guide import PyroGuide
from pyrometer.inference import budgets
from pyrometer.inference.engine import Packed
from pyrometer.inference.method import reseed
from pyrometer.inference.svi.adam import Adam
from pyrometer.inference.svi.distributed import Ranks
from pyrometer.inference.svi.elbo import Objective
from pyrometer.inference.svi.settings import Settings
from pyrometer.inference.target.density import Point
from pyrometer.inference.target.lbfgs import maximise

_MOST_STEPS = 20_000
_PATIENCE = 10  # windows without a better score from the monitor
_POLISHED_UP_TO = 3000  # parameters
_WEIGHT_UNIT = 0.1  # so that a network starts at a rate of 0.01
_VAST, _SLIGHT = 5000, 0.001  # latents, past which no check can tell a gain of so many nats a latent


def train(method: Settings, objective: Objective, searched: bool) -> tuple[Tensor, Diagnostics]:
    """The trained parameters, and what the training showed."""
    if method.distributed and objective.context.engine == "pyro":
        raise InputError('distributed=True cannot average the steps of engine="pyro". Leave engine out.')
    guide, context, ranks = objective.guide, objective.context, Ranks(method.distributed)
    affordable = budgets.TRAINING / max(objective.estimate.work * objective.numbers.flat.numel(), 1)
    most = method.steps or int(np.clip(affordable, 1000, _MOST_STEPS))
    _reseed(objective, 0, 0)
    fingerprint = objective(objective.initial, 0)[0] if method.checkpoint else 0.0  # of model, data, guide and seed
    ascent = _resumed(method, fingerprint, objective) or _begun(method, objective, searched, ranks)
    climb = partial(_climb_with_pyro, objective, ascent) if context.engine == "pyro" else None
    best, best_score, waited, finished = None, -np.inf, 0, True
    with context.bar(method.name) as bar:
        while len(ascent.history) < most and not ascent.converged and waited < _PATIENCE:
            # A window sees every row, where that is affordable, so that the batches' noise cancels.
            whole = min(objective.batches.steps_a_pass, most // 20)
            steps = min(max(ascent.window // max(whole, 1), 1) * max(whole, 1), most - len(ascent.history))
            before = ascent.position.clone()
            _reseed(objective, len(ascent.history), ranks.rank)
            try:
                climb(steps) if climb else ascent.climb(ranks.averaged(objective), steps)
            except KeyboardInterrupt:
                finished = False
                break
            ascent.judge(
                before,
                steps,
                may_slow=len(ascent.history) > (0.6 * most if method.patient else guide.annealing),
                may_hasten=method.rate is None,
                slight=_SLIGHT * guide.space.size if isinstance(guide, PyroGuide) and guide.space.size > _VAST else 0,
            )
            # A run that must end at `most` still gets its small, quiet steps.
            while ascent.halvings < 4 and len(ascent.history) >= most * (0.6 + 0.1 * ascent.halvings):
                ascent.rate, ascent.halvings = ascent.rate / 2, ascent.halvings + 1
            if method.checkpoint and ranks.rank == 0:
                write_archive(method.checkpoint, "checkpoint", {"ascent": ascent, "fingerprint": fingerprint})
            _reseed(objective, len(ascent.history), 0)  # so that every rank gets one score, and stops with the rest
            score = _score(method, objective, ascent.average)
            if score is not None:
                best, best_score, waited = (
                    (ascent.average, score, 0) if score > best_score else (best, best_score, waited + 1)
                )
            bar.update(steps)
            bar.set_postfix(elbo=f"{ascent.history[-1]:.6g}", refresh=False)
    _reseed(objective, len(ascent.history), 0)
    vector = ascent.average if best is None else best
    found = Diagnostics(
        figures={
            "steps": len(ascent.history),
            "gradient_variance": _gradient_variance(objective, vector, len(ascent.history)),
        },
        traces={"elbo": np.array(ascent.history)},
    )
    stopped = check(finished, "interrupted", f"Interrupted after {len(ascent.history)} steps.")
    return vector, found + stopped + (_review(ascent) if best is None else Diagnostics())


def _gradient_variance(objective: Objective, vector: Tensor, age: int) -> float:
    """Of one particle's gradient, averaged over the parameters."""
    cheap = objective.layout.size < 10_000 and objective.estimate.tier != "plain"
    numbers = Packed.of(objective.numbers.value.repeat(8 if cheap else 2))
    return objective.each(vector, age, numbers)[1:].var(1).mean().item()


def _reseed(objective: Objective, age: int, rank: int, mirrored: bool = False) -> None:
    """Each window has a stream of its own, so a resumed run repeats an unbroken one."""
    context = objective.context
    reseed(int(np.random.SeedSequence([context.seed, age, rank]).generate_state(1)[0]), context.device)
    objective.estimate.forget_noise(mirrored)
    objective.batches.restart()


def _score(method: Settings, objective: Objective, vector: Tensor) -> float | None:
    if method.monitor is None:
        return None
    with objective.borrowed(vector), torch.no_grad(), Arithmetic(objective.guide.space.widening):
        return method.monitor(objective.guide)


def _begun(method: Settings, objective: Objective, searched: bool, ranks: Ranks) -> Adam:
    vector, unit = objective.initial, None
    if not any(np.isfinite(objective(vector, 0)[0]) for _ in range(20)):
        objective.context.absorb()
        raise Unsupported(
            "The ELBO or its gradient is not finite where the guide starts. Look for empty or infinite values in "
            "the data. If the guide reaches past a hard bound of the model, use nuts."
        )
    guide = objective.guide
    is_pyros = isinstance(guide, PyroGuide)
    smooth = guide.is_smooth and guide.elbo is None if isinstance(guide, PyroGuide) else not guide.annealing
    # Parameters that are not pyrometer's own have no known scale, or place to start.
    if objective.layout.size > objective.own and objective.layout.size <= _POLISHED_UP_TO and method.rate is None:
        if smooth and not objective.batches.sizes and objective.estimate.tier != "plain":
            vector = _polished(objective)
            _reseed(objective, 0, 3)
        if is_pyros and not guide.is_point:
            noise = torch.cat([objective.each(vector, 0)[1:] for _ in range(8)], 1).std(1)
            unit = (1 / noise).nan_to_num(1).clamp(max=1)
    elif is_pyros and method.rate is None:
        unit = _network_units(objective)
    rate = method.rate or (0.04 if searched else 0.1)
    return Adam.starting_at(ranks.first(vector), rate, None if unit is None else ranks.first(unit))


def _network_units(objective: Objective) -> Tensor:
    """1 for each parameter, but less for a `pyro.module`'s weights, whose steps add up over a layer's inputs."""
    weights = {leaf for name, (leaf, _) in objective.named.items() if user_param_name(name) != name}
    units = {
        name: torch.full_like(leaf, _WEIGHT_UNIT if leaf in weights else 1) for name, leaf in objective.leaves.items()
    }
    return objective.layout.pack(units)


def _polished(objective: Objective) -> Tensor:
    """The best parameters for one fixed set of draws, by L-BFGS, unless fresh draws show them to be worse."""
    count = 1 if objective.guide.is_point else 8 * int(np.clip(1e6 // objective.estimate.work, 4, 128))
    numbers = Packed.of(torch.arange(count, device=objective.initial.device))

    def elbo(vectors: Packed, stream: int = 1) -> Packed:
        _reseed(objective, 0, stream, mirrored=count > 1)  # or the scales would learn to stand in for the means
        mean = objective.each(vectors.value[0], 0, numbers).mean(1)
        return Packed.of(Point(vectors.value, mean[None, 1:], mean[None, 0]))

    iterations = int(np.clip(budgets.TRAINING / 200 / (objective.estimate.work * count + 1), 20, 500))
    polished, level = objective.initial[None], -torch.inf
    for _ in range(8):  # afresh, since what it has learned of the curvature far from the top misleads it there
        polished, value, *_ = maximise(elbo, polished, iterations, tolerance=1e-6)
        if not value > level + 0.01:
            break
        level = value.item()
    after, before = (elbo(Packed.of(vectors), 2).log_density for vectors in (polished, objective.initial[None]))
    return polished[0] if after > before else objective.initial


def _resumed(method: Settings, fingerprint: float, objective: Objective) -> Adam | None:
    if not method.checkpoint or not Path(method.checkpoint).expanduser().exists():
        return None
    saved = read_archive(method.checkpoint, "checkpoint")
    same = np.isclose(saved["fingerprint"], fingerprint, rtol=1e-7, equal_nan=True)
    if not same or saved["ascent"].position.shape != objective.initial.shape:
        raise InputError(
            f"The checkpoint {method.checkpoint} is of another model, data set, guide or seed. Remove or rename it."
        )
    tensors = {name: value for name, value in vars(saved["ascent"]).items() if isinstance(value, Tensor)}
    return replace(saved["ascent"], **{name: value.to(objective.initial.device) for name, value in tensors.items()})


def _climb_with_pyro(objective: Objective, ascent: Adam, steps: int) -> None:
    """One window of `pyro.infer.SVI`'s steps, in place of `Adam.climb`."""
    guide, space = objective.guide, objective.guide.space
    loss: Any = getattr(guide, "elbo", None) or pyro.infer.Trace_ELBO(num_particles=2)
    if space.discrete or guide.strata > 1 or guide.is_point:
        loss = guide.loss
    svi = pyro.infer.SVI(space.model, guide, pyro.optim.Adam({"lr": ascent.rate}), loss)
    total = torch.zeros_like(ascent.position)
    with objective.borrowed(ascent.position):
        for _ in range(steps):
            with rows(objective.batches.next()):
                ascent.history.append(-space.run(svi.step))
            total += objective.vector()
        ascent.position, ascent.average = objective.vector(), total / steps


def _review(ascent: Adam) -> Diagnostics:
    if len(ascent.levels) < 2:
        return check(
            False,
            "elbo_unconverged",
            "Too few finite steps were taken to tell whether the ELBO has converged. Allow more steps.",
        )
    (old, old_error), (new, error) = ascent.levels[-2:]
    noise = max(3 * np.hypot(old_error, error), 0.1)
    peak = max(level - 3 * spread for level, spread in ascent.levels[len(ascent.levels) // 2 :])
    skipped = np.mean(~np.isfinite(ascent.history[len(ascent.history) // 2 :]))
    return (
        check(
            ascent.converged or new - old <= noise,
            "elbo_unconverged",
            f"The ELBO was still climbing, by {new - old:.3g} nats a window. Allow more steps, or rescale the data.",
        )
        + check(
            new + 3 * error >= peak - 5,
            "elbo_collapsed",
            f"The ELBO collapsed from {peak:.6g} to {new:.6g}. Lower the rate, or use more particles.",
        )
        + check(
            skipped <= 0.01,
            "elbo_not_finite",
            f"The ELBO was not finite in {skipped:.0%} of the last steps: the guide reaches where the model's "
            "density is zero. Use nuts, or give the latents supports that rule that region out.",
        )
    )
