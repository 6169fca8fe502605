"""Whether a trained guide can be trusted, found without a full reference run.

Pareto k-hat alone would pass a Gaussian with 0.6 of the true sd most of the time. So a guide is `ok` only if
its moments agree with better ones: its own after importance reweighting, when the weights are nearly even, or
else those of a short NUTS run that starts from its draws.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyrometer.diagnostics.agreement import agreement, review_agreement
from pyrometer.diagnostics.convergence import columns
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.diagnostics.importance import elbo_parts, smoothed
from pyrometer.guides.whitening import Mode
from pyrometer.inference import budgets
from pyrometer.inference.mcmc.nuts import NUTS, NutsChains
from pyrometer.inference.mcmc.sampler import CAUSES
from pyrometer.inference.method import identified
from pyrometer.inference.posterior import Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.svi.approximation import FLAT, TERMS, Approximation, as_chain
from pyrometer.inference.svi.reach import holds_the_tails
from pyrometer.inference.svi.settings import Settings
from pyrometer.inference.target.audit import audit
from pyrometer.inference.target.density import RandomDensity, Target, one_batch
from pyrometer.inference.target.search import find_modes, is_tiny, metric_of

_SHORT = NUTS(ess=400, r_hat=1.03, max_draws=4000, jumps=True)
_SHORT_GRADIENTS = 40_000  # what the short run takes on a kind posterior
_CLEAR = 2 / 3  # of the tolerance; a guide that passes by less is held to a longer run,
_LONGER = 16_000  # of this many draws,
_LONGER_LATENTS, _LONGER_SCALARS = 100, 1000  # unless the model has more than these, deterministic sites included,
_LONGER_SHARE = 0.01  # or the short run took more than this of its budget
_WEIGHED = 4000  # draws
_CHECKED_UP_TO = 5000  # latents
_MISSED_VARIANCE = 0.1  # that a mode which the guide leaves out may add
_CLOSE = 0.05  # reweighting understates an error, so it grants `ok` only within this


def judge(
    method: Settings, problem: Problem, posterior: Approximation, target: Target | None, modes: Sequence[Mode]
) -> Diagnostics:
    """`target` and `modes` are the search's, if it made any that still hold."""
    space = posterior.space
    if space.short:
        return check(False, "one_batch", one_batch(space))
    if not (space.size or space.discrete):
        return Diagnostics(notes=("The model has no latent site. Its pyro.params are point estimates, in fit.params.",))
    if posterior.guide.is_point:
        return check(
            method.name == "map",
            "point_estimate",
            "The guide is one point, with no uncertainty. Use full_rank or nuts.",
        )
    sites, flat, terms, exact = _weighed(posterior)
    weights, tail = smoothed(terms[0] - terms[2]) if exact else (None, {})
    found = Diagnostics(figures=elbo_parts(*terms) | tail) + posterior.notes
    if not method.check:
        return found + check(False, "check_skipped", "It was not checked against a reference, as check=False asked.")
    if target is None:
        target, modes = _target(posterior), []
    if target is not None and not _affordable(target):
        target = None
    with posterior.active(stream=4), torch.enable_grad():
        if target is not None:
            if not modes or (is_tiny(target) and not posterior.guide.multimodal):
                modes = find_modes(target, thorough=True)
            found += _review_modes(problem, target, _with_own(modes, flat, found.figures["elbo"]), flat, method.name)
        if weights is not None:
            own = identified(problem, sites)
            ess = 1 / np.square(weights).sum()
            reliable = tail["k_hat"] < 0.7 or ess > 0.97 * len(weights)
            even = ess > 0.75 * len(weights) and (target is None or holds_the_tails(target, modes, flat))
            table = agreement(own, own, weights) if reliable and (even or target is None) else None
            if table is not None and even and review_agreement(table, "", _CLOSE, np.inf).ok:
                return found + (Diagnostics() if target is None else audit(target, flat))
            if table is not None and target is None and ess > 400:
                return found + review_agreement(table, "importance reweighting", method.tolerance / 2, ess, method.name)
        if target is None or method.check == "reweighting":
            return found + _review_scales(sites, posterior) + check(False, "unchecked", _unchecked(posterior, tail))
        if not found.ok:
            return found
        compared = _against_short_run(method, problem, posterior, target, modes[0], flat)
    return found + (compared if compared.ok else _review_scales(sites, posterior) + compared)


def _weighed(posterior: Approximation) -> tuple[Sites, Tensor, np.ndarray, bool]:
    """Draws of the sites and of the flat vector, their three log densities, and whether those are of all rows."""
    objective, space = posterior.objective, posterior.space
    batches, plain = objective.batches, objective.estimate.tier == "plain"
    work = objective.work * batches.steps_a_pass / 2
    exact = not batches.sizes or (not plain and work < budgets.WEIGHING / 400)
    small = space.size <= (200 if plain else _CHECKED_UP_TO)
    count = int(np.clip(budgets.WEIGHING / max(work, 1), 400, 2000 if plain else _WEIGHED)) if small and exact else 16

    def one() -> dict[str, Tensor]:
        chosen = {
            name: torch.rand(space.plates[name][0], device=space.device).topk(size).indices
            for name, size in batches.sizes.items()
        }
        values, terms = posterior.guide.weigh({} if exact else chosen)
        if not (small and exact):
            return {TERMS: terms}
        flat = space.unconstrain(values) if space.size else terms[:0]
        return space.complete(values, posterior.wanted) | {TERMS: terms, FLAT: flat}

    final = count == _WEIGHED  # cheap enough for these to be the fit's own draws too
    drawn = posterior.sample(one, posterior.count if final else min(count, posterior.count), stream=3)
    terms, flat = drawn.pop(TERMS)[:count].numpy(force=True).T, drawn.pop(FLAT, torch.zeros(0))[:count]
    if final:
        posterior.adopt(drawn)
    return as_chain({name: each[:count] for name, each in drawn.items()}), flat, terms, small and exact


def _target(posterior: Approximation) -> Target | None:
    """The model's density with its trained parameters, if it has one that a short run could use."""
    space, objective = posterior.space, posterior.objective
    plain = objective.estimate.tier == "plain"
    work = objective.work * objective.batches.steps_a_pass
    if not 0 < space.size <= (200 if plain else _CHECKED_UP_TO) or work > 1e9 or space.enumeration_fault():
        return None
    with posterior.active():
        target = Target(space, objective.context.for_checks(), recentre=True)
        try:
            target.starts(8)
        except RandomDensity:
            return None
    return target


def _affordable(target: Target) -> bool:
    largest = 200 if target.evaluate.tier == "plain" else _CHECKED_UP_TO
    return target.size <= largest and target.work * _SHORT_GRADIENTS <= budgets.CHECKING


def _unchecked(posterior: Approximation, tail: dict[str, float]) -> str:
    uneven = f"its importance weights are uneven (Pareto k-hat {tail['k_hat']:.2f}), and " if tail else ""
    cause = (
        "NUTS cannot run on this model"
        if posterior.space.enumeration_fault()
        else "it is too large for a short NUTS run, or the model draws random numbers of its own"
    )
    return (
        f"The posterior could not be checked: {uneven}{cause}. Its sds may be too small. Judge it by held-out "
        "calibration, which compare reports, or against a sampler on a part of the data."
    )


def _with_own(modes: Sequence[Mode], flat: Tensor, elbo: float) -> list[Mode]:
    """With the guide's own, if it sits in one so light that the search has passed it over."""
    if not len(flat) or not elbo < modes[0].elbo - 3:
        return list(modes)
    own = Mode(flat.mean(0), flat.std(0), elbo=elbo)
    near = any(mode.whitened(own.loc).norm() < 3 + len(own.loc) ** 0.5 for mode in modes)
    return [*modes] if near else [*modes, own]


def _review_modes(problem: Problem, target: Target, modes: Sequence[Mode], flat: Tensor, guide: str) -> Diagnostics:
    """Whether the guide covers each mode that restarts reached, counting modes that differ only in labels as one."""
    if len(modes) < 2 or not len(flat):
        return Diagnostics(figures={"modes": 1})
    noise = torch.randn(1, 64, target.size, dtype=torch.float64, device=flat.device)
    around = [identified(problem, target.sites(mode(noise))) for mode in modes]
    family = [next(j for j in range(i + 1) if i == j or _alike(around[i], around[j])) for i in range(len(modes))]
    nearest = torch.stack([f.whitened(flat).square().sum(1) / 2 + f.log_det() - f.elbo for f in modes]).argmin(0)
    held = np.bincount(family, np.bincount(nearest.numpy(force=True), minlength=len(modes))) / len(flat)
    mass = np.bincount(family, torch.tensor([mode.elbo for mode in modes]).double().softmax(0).numpy())
    missed = (held < mass / 4) & (mass > 0)
    # A little mass, far enough away, is most of the variance.
    gaps = [agreement(around[each], around[held.argmax()]).mean_error.max() for each in missed.nonzero()[0]]
    advice = "Give it more components." if guide == "mixture" else "Use mixture."
    return Diagnostics(figures={"modes": len(set(family))}) + check(
        mass[missed].sum() < 0.01 and mass[missed] @ np.nan_to_num(np.square(gaps)) < _MISSED_VARIANCE,
        "missed_mode",
        f"Restarts land in {len(set(family))} different modes, and the guide misses about {mass[missed].sum():.1%} of "
        f"the posterior's mass, so its sds are too small. {advice}",
    )


def _alike(first: Sites, second: Sites) -> bool:
    table = agreement(first, second)
    return not (table.mean_error.max() > 1.5 or np.abs(np.log(table.sd_ratio.astype(float) + 1e-300)).max() > 2.5)


def _review_scales(sites: Sites, posterior: Approximation) -> Diagnostics:
    continuous = {name: values for name, values in sites.items() if name in posterior.space.latents}
    if not continuous:
        return Diagnostics()
    names, values = columns(continuous)
    with np.errstate(all="ignore"):
        sd = values.std((1, 2))
        collapsed = (sd > 0) & (sd < 1e-6 * (1 + np.abs(values.mean((1, 2)))))
    return check(
        not collapsed.any(),
        "scale_collapsed",
        f"The guide's scale has shrunk to near zero for {collapsed.sum()} latents, such as "
        f"{names[collapsed.argmax()]}. Start it wider, or write hierarchical sites in non-centred form.",
    )


def _against_short_run(
    method: Settings, problem: Problem, posterior: Approximation, target: Target, mode: Mode, flat: Tensor
) -> Diagnostics:
    count = 4 if target.evaluate.tier == "plain" else 8
    pool = target(flat[:64])
    usable = pool.log_density.isfinite() & pool.gradient.isfinite().all(1)
    starts = target(pool.position[usable][:count]) if usable.sum() >= count else target.starts(count)
    chains = NutsChains(
        _SHORT, target, starts, metric_of(mode), budgets.CHECKING, draws=2000 // count if count > 4 else 200
    )
    own = identified(problem, posterior.draws())
    for source, run in [("a short NUTS run", _SHORT), ("a long NUTS run", replace(_SHORT, draws=_LONGER // count))]:
        reference = run.draw(chains, problem, target.context, _SHORT.r_hat)
        if not reference.diagnostics.ok:
            failure = reference.diagnostics.problems[0]
            if failure.code in {*CAUSES, "interrupted"} - {"discontinuous", "step_collapsed"}:  # not NUTS's own
                return Diagnostics((failure,))
            return check(False, "unchecked", f"It could not be checked, as {source} from its draws failed. {failure}")
        table = agreement(own, identified(problem, reference.posterior.draws()))
        ess = reference.diagnostics.figures["ess_bulk"] if run is _SHORT else np.inf
        found = review_agreement(table, source, method.tolerance, ess, method.name)
        # A short run sees little of a heavy tail, which flatters a narrow guide. So a longer one settles a close call.
        clear = not found.ok or review_agreement(table, source, _CLEAR * method.tolerance, np.inf).ok
        affordable = target.size <= _LONGER_LATENTS and len(table) <= _LONGER_SCALARS
        if clear or not affordable or chains.exhausted(_LONGER_SHARE):
            break
    return found
