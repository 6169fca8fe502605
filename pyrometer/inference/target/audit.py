"""The net under the engine: after a run, plain Pyro looks again at the places where the posterior lies and ends.

A trace is checked at a few points, and a model can do anything elsewhere. And where a density is NaN, or the model
raises, a sampler turns back as at a wall, so that the posterior is cut off with nothing to show for it.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from math import isclose
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrometer.collector import uncollected
from pyrometer.density.joint import Joint, Site, log_prob, sample_sites
from pyrometer.density.space import Space
from pyrometer.density.supports import unwrapped
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.errors import InputError
from pyrometer.inference.method import Refit
from pyrometer.inference.target.density import Target
from pyrometer.inference.target.stalls import review_propriety

_SAME = 0.01  # nats; a gap this small moves no mean by more than as many sds
_FEWEST_POINTS, _MOST_POINTS, _MOST_EDGES = 4, 24, 6  # runs of plain Pyro
_MOST_CALLS = 50_000  # to torch, in all the runs at points: a quarter of a second
_MANY_CALLS = 200  # in one run, at which their cost is felt
_STRIDE = 0.3  # of the gap between two draws, which is 1.4 sds
_HALVINGS = 10  # to within a thousandth of a stride
_NEGLIGIBLE = 3.0  # nats below the least likely draw
_CLIFF = 30.0  # and so far below it that no chain goes there
_ROUGH = 0.1  # nats
_UNDERFLOW = 680.0  # past this, a latent's exp or sigmoid is under 1e-295
_MOST_AT_THE_EDGE = 0.02  # of the draws; about as many again then lie beyond it


class PlainRun(NamedTuple):
    """What plain Pyro makes of one point."""

    log_density: float
    sites: list[Site]
    error: Exception | None = None


def audit(target: Target, positions: Tensor, again: bool = False) -> Diagnostics:
    """Look at and around `positions`, shaped (..., size). Raises `Refit` where another way of running would serve.

    `again`: other draws of the same chains have passed, so only the posterior's edges are left to see.
    """
    positions = positions.reshape(-1, target.size)
    if len(positions) < 2:
        return Diagnostics()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        sample = positions[torch.randint(len(positions), (_probe_count(target),))].double()
        points = _telling(target, positions, sample)
        reviews = (_review_propriety, *[_review_points] * (not again), _review_edges, _review_resolution)
        return next((found for review in reviews if not (found := review(target, sample, points)).ok), Diagnostics())


def _probe_count(target: Target) -> int:
    return 8 if target.size > 5000 else 256 if target.is_fast and target.work < 100_000 else 32


def _telling(target: Target, positions: Tensor, sample: Tensor) -> Tensor:
    """A few draws, and those at which each latent goes lowest and highest."""
    mean, sd = sample.mean(0), sample.std(0)
    ends = [
        (((end.values - mean) / sd).abs().nan_to_num(0), end.indices) for end in (positions.min(0), positions.max(0))
    ]
    spans = [span for span in target.space.spans.values() if span.stop > span.start]
    chosen = [(reach[span].max().item(), int(at[span][reach[span].argmax()])) for span in spans for reach, at in ends]
    most = min(_MOST_POINTS, max(_FEWEST_POINTS, _MOST_CALLS // max(target.calls, 1)))
    most = most if target.size <= 5000 else _FEWEST_POINTS
    rows = list(dict.fromkeys(row for _, row in sorted(chosen, reverse=True)))[:most]
    return torch.cat([sample[:1], positions[rows].double()])


@uncollected()
def _plain(target: Target, position: Tensor, space: Space | None = None) -> PlainRun:
    try:
        with torch.no_grad():
            trace, substitute = target.traced(position, space)
            return PlainRun((Joint(trace).summed() + substitute.log_jacobian).item(), list(sample_sites(trace)))
    except InputError:
        raise
    except Exception as error:
        return PlainRun(torch.nan, [], error)


def _review_propriety(target: Target, sample: Tensor, _: Tensor) -> Diagnostics:
    return review_propriety(target, sample, target.probed(sample).gradient) if target.space.has_flat else Diagnostics()


def _review_points(target: Target, _: Tensor, points: Tensor) -> Diagnostics:
    """The engine must give plain Pyro's density at draws, and the model's parameters must be in range there."""
    observed = target.space.prototype.observed.values()
    is_quick = target.calls >= _MANY_CALLS and bool(observed) and not _bare(next(iter(observed)))
    for point, got in zip(points, target.probed(points).log_density.tolist(), strict=True):
        quick = _as_written(target, point, got) if is_quick else None
        plain, is_quick = quick or _plain(target, point), quick is not None
        if plain.error:
            return _raises(plain.error)
        _require_agreement(target, point, got, plain)
        if name := _saturated(target, point, plain):
            return _imprecise(
                f"{name!r} is given a probability that rounds to 1, while the other outcome is what counts. Give it "
                "logits, or compute the probability by torch.sigmoid or a distribution's cdf."
            )
        for sentence in (fault for site in plain.sites for fault in _out_of_range(site)):
            return check(False, "out_of_range", sentence)
    return Diagnostics()


def _as_written(target: Target, point: Tensor, got: float) -> PlainRun | None:
    """A run without `Arithmetic`, if that has made no difference: to nine digits, and to any probability."""
    space = copy(target.space)
    space.as_written = True
    run = _plain(target, point, space)
    return run if run.sites and isclose(got, run.log_density, rel_tol=1e-9) and not _near_one(run) else None


def _bare(site: Site) -> list[Tensor]:
    """The probabilities in its run whose complements may have been lost."""
    return site["infer"]["arithmetic"].tails.bare


def _near_one(plain: PlainRun) -> bool:
    return bool(plain.sites) and any((each > 1 - 1e-13).any() for each in _bare(plain.sites[0]))


def _imprecise(sentence: str) -> Diagnostics:
    return check(False, "precision", sentence)


def _saturated(target: Target, point: Tensor, plain: PlainRun) -> str | None:
    """The site, if any, whose density hangs on the last digits of a probability near 1."""
    if not _near_one(plain):
        return None
    space = copy(target.space)
    space.nudge = torch.finfo(torch.float64).eps
    nudged = _plain(target, point, space)
    if nudged.error or _agree(nudged.log_density, plain.log_density):
        return None
    pairs = zip(plain.sites, nudged.sites, strict=True)
    return max(pairs, key=lambda pair: (log_prob(pair[0]) - log_prob(pair[1])).abs().nan_to_num(0).max().item())[0][
        "name"
    ]


def _agree(got: float, wanted: float, rounding: float = 0.0) -> bool:
    if abs(got) < torch.inf or abs(wanted) < torch.inf:
        return abs(got - wanted) <= _SAME + 10 * rounding + 1e-12 * min(abs(got), abs(wanted)) < torch.inf
    return True


def _require_agreement(target: Target, point: Tensor, got: float, plain: PlainRun) -> None:
    """Step down a tier, unless the gap is rounding: both sides', or the model's own in float32."""
    if _agree(got, plain.log_density) or target.evaluate.tier == "plain":
        return
    wide = _plain(target, point, target.space.in_float64()).log_density
    if _agree(got, wide) or _agree(got, plain.log_density, target.rounding(point[None]).item()):
        return
    traced = target.evaluate.tier == "compiled" and _agree(target.on_trace(point), plain.log_density)
    reason = f"its {target.evaluate.tier} form gave another density than the model itself where the posterior lies"
    raise Refit(replace(target.context, engine="traced" if traced else "plain"), reason)


def _edges(target: Target, sample: Tensor, points: Tensor) -> Tensor:
    """Points that the engine finds impossible, just past which the posterior still has mass."""
    inside = torch.cat([sample, points])
    outside = inside + torch.cat([_STRIDE * (sample.roll(1, 0) - sample.roll(2, 0)), 0.1 * (points - sample.mean(0))])
    lowest = target.probed(inside).log_density.min()
    ends = ~_possible(target, outside, lowest)
    if not ends.any():
        return outside[ends]
    inside, outside = inside[ends][:32], outside[ends][:32]
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        possible = _possible(target, middle, lowest)[:, None]
        inside, outside = torch.where(possible, middle, inside), torch.where(possible, outside, middle)
    return outside[~(target.probed(inside).log_density < lowest - _NEGLIGIBLE)]


def _possible(target: Target, positions: Tensor, lowest: Tensor) -> Tensor:
    found = target.probed(positions)
    level = found.log_density
    return (level > lowest - _CLIFF - target.size) & (level < torch.inf) & found.gradient.isfinite().all(1)


def _review_edges(target: Target, sample: Tensor, points: Tensor) -> Diagnostics:
    """Where the posterior ends, that must be at a bound that the model states, with a finite gradient."""
    edges = _edges(target, sample, points)
    if not len(edges):
        return Diagnostics()
    found = target.probed(edges)
    bounds = (found.log_density < torch.inf) & found.gradient.isfinite().all(1)
    for row in bounds.long().argsort(stable=True)[:_MOST_EDGES].tolist():
        plain, got = _plain(target, edges[row]), found.log_density[row].item()
        if plain.error:
            return _raises(plain.error)
        _require_agreement(target, edges[row], got, plain)
        if not bounds[row]:
            target.context.absorb()
            return _undefined(plain, got, found.gradient[row], target.space)
    return Diagnostics()


def _raises(error: Exception) -> Diagnostics:
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    return check(
        False,
        "model_raises",
        f"The posterior reaches values at which the model cannot run, and is cut off there ({cause}). "
        "Mend the model for them, or give priors that rule them out.",
    )


def _undefined(plain: PlainRun, level: float, gradient: Tensor, space: Space) -> Diagnostics:
    with torch.no_grad():
        densities = {site["name"]: log_prob(site) for site in plain.sites}
    names = [name for name, each in densities.items() if not (each < torch.inf).all()]
    names = names or [name for name, each in densities.items() if not each.isfinite().all()]
    names = names or [name for name, span in space.spans.items() if not gradient[span].isfinite().all()]
    what = "has no finite gradient" if abs(level) < torch.inf else f"is {level}"
    return check(
        False,
        "density_undefined",
        f"Within the posterior's reach the log density of {', '.join(map(repr, names[:3]))} {what}, which cuts "
        "the posterior off. Look for a parameter out of its range, and for a probability that rounds to 0 or 1, which "
        "floating point can hold only as its logarithm.",
    )


def _out_of_range(site: Site) -> Iterator[str]:
    """Out of range, most densities are NaN. These stay finite, and mean nothing."""
    mask: Any = site["mask"]
    if mask is False or isinstance(site["fn"], dist.MaskedDistribution):
        return
    base = unwrapped(site["fn"])
    for name, most in (("probs", 1.0001), ("rate", torch.inf)):
        held = vars(base).get(name)
        if isinstance(held, Tensor):
            if isinstance(mask, Tensor):
                spare = site["fn"].event_dim + held.ndim - len(base.batch_shape) - base.event_dim
                held = torch.where(mask[(..., *[None] * max(spare, 0))], held, 0)
            if ((held < -1e-4) | (held > most)).any():
                yield (
                    f"Under the posterior, {site['name']!r} is given {name} of "
                    f"{held.min() if held.min() < 0 else held.max():.3g}, which is out of range. Pass it through a "
                    "sigmoid or exp, or give the latents priors that keep it in range."
                )


def _review_resolution(target: Target, sample: Tensor, _: Tensor) -> Diagnostics:
    """Whether floating point can hold the density, and tell each latent's values apart."""
    space, rounding = target.space, target.rounding(sample[:8]) if target.size <= 5000 else sample.new_zeros(1)
    if rounding.median() > _ROUGH:
        runs = [_plain(target, each).sites for each in target.jittered(sample[rounding.argmax(), None])[:8, 0]]
        sums = {
            each[0]["name"]: torch.stack([log_prob(site).sum() for site in each]) for each in zip(*runs, strict=False)
        }
        return check(
            False,
            "precision",
            f"The log density of {max(sums, key=lambda name: sums[name].std().item())!r} is lost in rounding, by "
            f"{rounding.median():.2g} nats, as huge terms in it cancel. Rescale its data, or bound its parameters.",
        )
    if target.size <= 5000 and target.past_rounding(sample[:2]).any():
        name = max(space.spans, key=lambda name: sample[:2, space.spans[name]].abs().sum().item())
        return _imprecise(f"The log density is lost in rounding at such values of {name!r}. Give it a lighter tail.")
    blurred = (sample.std(0) > 0) & (sample.std(0) < 100 * torch.finfo(torch.float64).eps * sample.mean(0).abs())
    for name, latent in space.latents.items():
        part = sample[:, space.spans[name]]
        reach = torch.inf if latent.unbounded or latent.hierarchical else _UNDERFLOW
        if blurred[space.spans[name]].any() or ((part.abs() > 0.9 * reach).double().mean(0) > _MOST_AT_THE_EDGE).any():
            return check(
                False,
                "precision",
                f"Floating point cannot hold the posterior of {name!r}: it lies too near a bound, or is too narrow for "
                "its size. Sample its logarithm or logit, or its distance from a typical value.",
            )
    return Diagnostics()
