"""Where SVI starts: a rough Gaussian fit to each mode that spread-out optimisations reach."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pyrometer.guides.whitening import Mode, Whitening
from pyrometer.inference.engine import Packed
from pyrometer.inference.mcmc.metric import DENSE_UP_TO, diagonal
from pyrometer.inference.method import Refit
from pyrometer.inference.target.density import Target
from pyrometer.inference.target.lbfgs import Climbed, maximise

Density = Callable[[Tensor], tuple[Tensor, Tensor]]
_NECK = 1e-5  # of a latent's size: an sd so small is more often a funnel's than a posterior's
_PATIENT, _HASTY = 300, 6  # iterations of L-BFGS
_DIAGONALISED_UP_TO = 50  # latents; beyond, eigenvectors take most of a fit, and a Cholesky factor is tried first
_SHARPNESS = 10  # the power that narrows a mode threefold
_INFLATED = 0.02  # a standardised element, whose lower quartile should be 0.3
_REMOTE = 20.0  # a coordinate whose exp is large enough for that
_SEAM = 15.0  # its sigmoid is an interval's end, to seven digits
_MOST_MODES = 8  # one for each chain, or for each component of a mixture
_TINY_WORK = 30_000  # about a thousand rows
_SCANNED_UP_TO = 100  # latents, at a hundred evaluations each
_MINOR = 7.0  # a mode this many nats below the heaviest holds under a thousandth of the mass


def is_tiny(target: Target) -> bool:
    """Whether hundreds of restarts cost little, and could cover its space."""
    return target.size <= 20 and target.work < _TINY_WORK


def find_modes(target: Target, thorough: bool = False) -> list[Mode]:
    """A Gaussian for each distinct mode that matters, the heaviest first, in centred coordinates."""
    modes = _search(target, thorough, _PATIENT)
    _open_circles(target, modes[0])
    # A funnel that no centring removed draws an optimiser down its neck, where there is no mass. Then one that
    # stops early does better.
    spread = target.space.flat(lambda latent: latent.spread)
    if (modes[0].conditional_sd() < _NECK * (spread + modes[0].loc.abs())).any():
        modes = _distinct(modes + _search(target, thorough, _HASTY)[:1])
    for _ in range(3 if target.is_fast and target.size <= _SCANNED_UP_TO and target.work < _TINY_WORK else 0):
        heaviest, modes = modes[0], _distinct(modes + _neighbours(target, modes))
        if modes[0].elbo < heaviest.elbo + 1:
            break
    return modes


def _neighbours(target: Target, modes: list[Mode]) -> list[Mode]:
    """The modes reached from wherever the density rises again on the way out from the heaviest, along each latent.

    Restarts from afar all stop at the first of a row of modes, and step over a spike at a prior's centre.
    """
    mode, centre = modes[0], target.space.flat(lambda latent: latent.centre)
    sd = mode.factor.norm(dim=1)
    radii = torch.logspace(0, 2.5, 48, dtype=sd.dtype, device=sd.device)
    steps = (
        torch.cat([torch.cat([-radii, radii]).expand(len(sd), -1), ((centre - mode.loc) / sd)[:, None]], 1)
        .sort()
        .values
    )
    points = mode.loc + steps[..., None] * mode.whitening.forward(mode.factor / sd[:, None])[:, None]
    levels = target(points.flatten(0, 1)).log_density.nan_to_num(-torch.inf, -torch.inf).reshape(steps.shape)
    inner = levels[:, 1:-1]
    humps = (inner > torch.maximum(levels[:, :-2], levels[:, 2:])) & (
        inner > torch.minimum(levels[:, :-2], levels[:, 2:]) + 0.1
    )
    humps &= (steps[:, 1:-1].abs() > 1.01) | (inner > levels[:, :-2].maximum(levels[:, 2:]) + 1)
    if not humps.any():
        return []
    starts = points[:, 1:-1][humps][inner[humps].argsort(descending=True)]
    ends = _climb(target, starts[torch.arange(16) % len(starts)], iterations=100)
    peaks = [peak for peak in _peaks(_density(target), ends) if ends.converged[peak]]
    return [_local(_density(target), ends.position[peak], ends.scale[peak]) for peak in peaks]


def _open_circles(target: Target, mode: Mode) -> None:
    """An interval at whose two ends the density is the same is a circle. If the mode lies at that seam, move it."""
    space, turns = target.space, {}
    for name, latent in space.latents.items():
        span = space.spans[name]
        if latent.interval is None or latent.transform is None or name in target.context.rotations:
            continue
        share = mode.loc[span].sigmoid()
        outer = ((share - 0.5).abs() > 0.25).nonzero()[:64, 0]
        if not len(outer):
            continue
        ends = mode.loc.repeat(2, len(outer), 1)
        ends[:, torch.arange(len(outer)), span.start + outer] = mode.loc.new_tensor([[-_SEAM], [_SEAM]])
        low, high = target(ends.flatten(0, 1)).log_density.reshape(2, -1)
        # Where the seam holds no mass, it does no harm. The map's own Jacobian is -_SEAM there.
        joined = ((low - high).abs() < 1e-3) & (low + _SEAM > target(mode.loc[None]).log_density - 10)
        if joined.any():
            turn = torch.zeros_like(share).index_put([outer[joined]], share[outer[joined]] - 0.5)
            turns[name] = turn.reshape(latent.shape).to(latent.dtype)
    if turns:
        raise Refit(replace(target.context, rotations={**target.context.rotations, **turns}))


def _search(target: Target, thorough: bool, iterations: int) -> list[Mode]:
    # Centred, a hierarchical model's density grows without bound as its scale shrinks. Non-centred it does not.
    elements = target.hierarchical
    target.centre(torch.zeros(len(elements), dtype=torch.float64, device=target.space.device))
    count = (
        (max(128, 1024 // max(target.size, 4) // 8 * 8) if thorough else 16)
        if is_tiny(target)
        else min(target.abreast, 16)
    )
    ends = _climb(target, target.starts(count, from_priors=target.size <= DENSE_UP_TO).position, iterations)
    peaks, scales, centred = _peaks(_density(target), ends), ends.scale, ends.position
    if len(elements):
        found = target(ends.position)
        scales[:, elements] *= found.log_scale.exp()
        centred = target.recentred(found, torch.ones(len(elements), dtype=torch.float64, device=scales.device)).position
    # Starts that are all still climbing may be on their way down a funnel, as where a series can be fitted exactly.
    endless = iterations > _HASTY and target.size <= DENSE_UP_TO and not ends.converged.any()
    modes = _search(target, thorough, _HASTY)[:1] if endless else []
    modes += _fitted_modes(target, centred[peaks], scales[peaks], modes[0].elbo if modes else -torch.inf)
    # But where the data pin the elements down, it grows with their scale, and ends far above the posterior's.
    if len(elements) and ends.position[0, elements].abs().quantile(0.25) < _INFLATED:
        ends = _climb(target, centred[:8], iterations)
        if ends.converged.any():
            modes += _fitted_modes(target, ends.position[ends.converged][:1], ends.scale[ends.converged][:1])
    return _distinct(modes)


def _density(target: Target) -> Density:
    def density(position: Tensor) -> tuple[Tensor, Tensor]:
        found = target(position)
        return found.log_density, found.gradient

    return density


def _climb(target: Target, starts: Tensor, iterations: int) -> Climbed:
    """Where L-BFGS ends from each start, the highest first."""
    positions, values, scales, converged = maximise(target, starts, iterations, tolerance=1e-3 * target.size**0.5)
    # An optimiser is drawn to where rounding makes up heights, as at a concentration of 1e300.
    unsound = positions.abs().amax(1) > _REMOTE
    if unsound.any():
        remote = positions[unsound]
        places, place = (remote * 10).round().unique(dim=0, return_inverse=True)  # most starts end together
        one_each = remote.new_empty(places.shape).index_copy_(0, place, remote)
        unsound[unsound.clone()] = ((target.rounding(one_each) > 1) | target.past_rounding(one_each))[place]
    values, converged = torch.where(unsound & ~unsound.all(), -torch.inf, values), converged & ~unsound
    order = values.nan_to_num(-torch.inf).argsort(descending=True)
    return Climbed(positions[order], values[order], scales[order], converged[order])


def _fitted_modes(target: Target, peaks: Tensor, scales: Tensor, rival: float = -torch.inf) -> list[Mode]:
    modes, density = [], _density(target)
    for number, (peak, scale) in enumerate(zip(peaks, scales, strict=True)):
        mode, others = _fitted(density, peak, scale, rival), [*peaks[:number], *peaks[number + 1 :]]
        spans_a_valley = not len(target.hierarchical) and any(_within(mode, other) for other in others)
        modes.append(_local(density, peak, scale) if spans_a_valley else mode)
    return modes


def _distinct(modes: list[Mode]) -> list[Mode]:
    kept: list[Mode] = []
    for mode in sorted(modes, key=lambda mode: -mode.elbo):
        if not kept or (mode.elbo > kept[0].elbo - _MINOR and not any(_same(mode, other) for other in kept)):
            kept.append(mode)
    return kept


def metric_of(mode: Mode) -> Whitening:
    return mode.whitening if mode.whitening.dense else diagonal(mode.factor)


def searched_start(target: Target, chains: int) -> tuple[Packed, Whitening]:
    """Chains shared out among the modes that restarts reach, and a metric fitted to the heaviest."""
    modes = find_modes(target, thorough=True)
    noise = torch.randn(chains, target.size, dtype=torch.float64, device=target.space.device)
    noise *= 1 + 1 / target.size**0.5  # wider than the posterior, so that R-hat has something to see
    state = target(torch.stack([modes[chain % len(modes)](each) for chain, each in enumerate(noise)]))
    usable = state.log_density.isfinite().all() and state.gradient.isfinite().all()
    return state if usable else target.starts(chains), metric_of(modes[0])


def _same(first: Mode, second: Mode) -> bool:
    """A spike inside a slab is a mode of its own."""
    alike = (first.conditional_sd() / second.conditional_sd()).log().abs().max() < 2.5
    return bool(alike) and _within(second, first.loc)


def _within(mode: Mode, position: Tensor) -> bool:
    return bool(mode.whitened(position).norm() < 2 + len(position) ** 0.5 / 2)


def _local(density: Density, loc: Tensor, scale: Tensor) -> Mode:
    """A fit to the top of one mode alone, made on the density raised to a power."""

    def sharpened(position: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = density(position)
        return _SHARPNESS * values, _SHARPNESS * gradients

    top = _fitted(sharpened, loc, scale)
    mode = Mode(top.loc, top.factor * _SHARPNESS**0.5)
    return replace(mode, elbo=(density(top.loc[None])[0][0] - len(loc) / 2 + mode.log_det()).item())


def _peaks(density: Density, ends: Climbed) -> list[int]:
    """Of end points sorted by height: the first, and each that converged with a valley before every higher one."""
    positions, values, _, converged = ends
    size, peaks = positions.shape[1], [0]
    shares = torch.linspace(0.1, 0.9, 8, dtype=torch.float64, device=positions.device)[:, None]
    left = (converged & (values > values[0] - 25 - 2 * size)).nonzero()[:, 0]
    left = left[left > 0] if size <= DENSE_UP_TO else left[:0]
    while len(left) and len(peaks) < _MOST_MODES:
        lines = torch.lerp(positions[left, None], positions[peaks[-1]], shares)
        lowest = density(lines.flatten(0, 1))[0].reshape(len(left), -1).amin(1)
        left = left[~(lowest > values[left] - 0.3)]
        peaks, left = peaks + left[:1].tolist(), left[1:]
    return peaks


def _fitted(density: Density, loc: Tensor, scale: Tensor, rival: float = -torch.inf) -> Mode:
    """Newton's method on the ELBO of a Gaussian, over a fixed set of draws.

    By Stein's lemma the mean Hessian is the regression of gradients on draws, so a Gaussian posterior is found
    in one step, however it is scaled. Past a size, only the diagonal's scales are fitted. It gives up once it
    is gaining too slowly to come near a `rival`'s ELBO.
    """
    size, dense = len(loc), len(loc) <= DENSE_UP_TO
    half = torch.randn(4 * (max(size, 16) // 4 + 1) if dense else 8, size, dtype=torch.float64, device=loc.device)
    half = torch.linalg.qr(half).Q * len(half) ** 0.5 if dense else half.sign()
    noise = torch.cat([half, -half])

    def scored(mode: Mode) -> tuple[Mode, Tensor]:
        values, gradients = density(mode(noise))
        elbo = (values.mean() + mode.log_det() + gradients.sum() * 0).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        return replace(mode, elbo=elbo.item()), mode.whitening.transposed(gradients)

    mode, whitened = scored(Mode(loc, (0.01 * scale).diag() if dense else 0.01 * scale))
    length = 1.0
    for _ in range(60 if dense else 12):
        if not whitened.isfinite().all() or length < 1e-3:
            break
        if dense:
            hessian = whitened.T @ noise / len(noise)
            moved = _newton_step(mode, whitened.mean(0), -(hessian + hessian.T) / 2, length)
        else:
            curvatures = (whitened[:8] - whitened[8:]).square().mean(0).sqrt().clamp(min=2e-6) / 2
            moved = Mode(mode.loc, mode.factor * curvatures ** (-length / 2))
        trial, trial_gradients = scored(moved)
        gain = trial.elbo - mode.elbo
        if gain > 0:
            mode, whitened = trial, trial_gradients
        if abs(gain) < 0.02 * length * size**0.5 or 0 < 20 * gain < rival - _MINOR - mode.elbo:
            break
        length = min(1, 2 * length) if gain > 0 else length / 3
    return mode


def _newton_step(mode: Mode, gradient: Tensor, precision: Tensor, length: float) -> Mode:
    """A share of the way to the Gaussian with this gradient and precision, both in `mode`'s coordinates."""
    if len(gradient) > _DIAGONALISED_UP_TO:
        eye = torch.eye(len(gradient), dtype=gradient.dtype, device=gradient.device)
        root, failed = torch.linalg.cholesky_ex(eye.lerp(precision, length))
        if not failed and root.diagonal().min() > max(1e-3, 1e-6 * root.diagonal().max()):
            step = torch.cholesky_solve(gradient[:, None], root)[:, 0]
            return Mode(mode(length * step), torch.linalg.solve_triangular(root.T, mode.factor, upper=True, left=False))
    curvatures, axes = torch.linalg.eigh(precision)
    # A direction that is flat to rounding is improper, and widening it would never end.
    flat = curvatures.abs() < 1e-13 * curvatures.abs().max()
    curvatures = torch.where(flat, 1, curvatures.abs().clamp(min=1e-6))
    step = axes @ (gradient @ axes / curvatures)
    return Mode(mode(length * step), mode.factor @ (axes * curvatures ** (-length / 2)) @ axes.T)
