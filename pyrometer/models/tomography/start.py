"""Every method starts at the posterior's mode, with its scales measured wave by wave.

The missing wedge leaves some waves a thousand times less certain than others. Voxel by voxel that cannot be
seen, and Langevin would crawl. In the cosine basis the posterior is nearly diagonal.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from pyrometer.density.space import Substitute
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.errors import InputError
from pyrometer.inference.discrete.exact import Exact
from pyrometer.inference.mcmc.sampler import FEWEST_EFFECTIVE
from pyrometer.inference.mcmc.sgld import SGLD
from pyrometer.inference.method import Context, Method, Outcome
from pyrometer.inference.posterior import Draws
from pyrometer.inference.problem import Problem
from pyrometer.inference.svi.method import SVI
from pyrometer.inference.target.density import space_of
from pyrometer.models.restatement import Values, departures, refusal
from pyrometer.models.tomography import model
from pyrometer.models.tomography.cosines import from_waves, to_waves
from pyrometer.models.tomography.linear import GaussianPosterior
from pyrometer.models.tomography.projector import project

_PROBES = 12
_LONG = 16  # waves along z and x
_ITERATIONS = 300
_EXACT_DRAWS, _EXACT_VALUES = 1000, 10_000_000
_MOST_VALUES = 40_000_000  # up to which it takes the draws that a verdict needs
Gradient = Callable[[Tensor], tuple[float, Tensor]]


@dataclass(frozen=True)
class Waves:
    """A metric for flat volumes: x = C' diag(scale) B u, for the cosine transform C.

    B mixes the longest waves in z and x by the symmetric `blocks`, one for each frequency in y.
    """

    scale: Tensor
    blocks: Tensor | None = None

    def forward(self, u: Tensor) -> Tensor:
        return from_waves(self.scale.to(u) * self._mixed(u.unflatten(-1, self.scale.shape))).flatten(-3)

    def transposed(self, gradient: Tensor) -> Tensor:
        waves = to_waves(gradient.unflatten(-1, self.scale.shape))
        return self._mixed(self.scale.to(gradient) * waves).flatten(-3)

    def _mixed(self, waves: Tensor) -> Tensor:
        if self.blocks is None:
            return waves
        mixed = waves.clone()
        long = mixed[:, :_LONG, :, :_LONG].movedim(2, 0)  # a view, as (y, chain, z, x)
        long.copy_((long.flatten(2) @ self.blocks.to(waves)).reshape(long.shape))
        return mixed


@dataclass(frozen=True)
class Started:
    """`method`, from the mode. `guess` is a rough sd for each wave."""

    method: Method
    guess: Tensor

    @property
    def name(self) -> str:
        return self.method.name

    def run(self, problem: Problem, context: Context) -> Outcome:
        method, shape = self.method, self.guess.shape
        if getattr(method, "batch_size", None) is not None:
            raise InputError("tomography uses all the tilts at each step: leave batch_size out.")
        if isinstance(method, Exact) and (departed := _not_gaussian(problem)):
            raise refusal("exact, which needs the Gaussian prior and noise,", departed, "Use sgld.")
        gradient_of = _differentiated(problem, context)
        rough = _measured(gradient_of, self.guess.new_zeros(shape.numel()), Waves(self.guess))
        mode, settled = _mode(gradient_of, rough)
        found = check(
            settled, "mode_not_found", "The search for the mode stopped short. Check that the energy is smooth."
        )
        if isinstance(method, SVI) and method.name == "map":
            found += check(
                False, "point_estimate", "map is one volume, with no uncertainty. For a family of them use sgld."
            )
            return Outcome(Draws({"volume": mode.reshape(1, 1, *shape).numpy()}), found, method=method)
        if isinstance(method, Exact):
            outcome = _exact(problem, mode.reshape(shape), method.draws, context)
            return replace(outcome, diagnostics=found + outcome.diagnostics, method=method)
        waves, init = _measured(gradient_of, mode, rough), {"volume": mode.reshape(shape)}
        if isinstance(method, SVI):
            sd = method.init_scale or float(waves.scale.pow(-2).mean() ** -0.5)  # a voxel's, given all the others
            started: Method = replace(method, init=method.init or init, init_scale=sd, init_unit=sd)
        else:
            assert isinstance(method, SGLD)
            waves = _coupled(gradient_of, mode, waves) if isinstance(problem.args[0], model.Smooth) else waves
            started = replace(method, init=method.init or init, metric=method.metric or waves)
        return replace(started.run(problem, context), method=method)


def _differentiated(problem: Problem, context: Context) -> Gradient:
    """It computes on the context's device, but takes and gives tensors on the CPU, where SciPy's search is."""
    space = space_of(problem, context)

    def gradient_of(flat: Tensor) -> tuple[float, Tensor]:
        flat = flat.detach().to(space.device).requires_grad_()
        value = space.log_density(Substitute(space, flat))
        return value.item(), torch.autograd.grad(value, flat)[0].cpu()

    return gradient_of


def _measured(gradient_of: Gradient, centre: Tensor, waves: Waves) -> Waves:
    """Scales from the gradient's response to random moves of about the posterior's own size."""
    for count in (_PROBES // 3, _PROBES):
        moves = (waves.forward(torch.randn_like(centre).sign()) for _ in range(count))
        changes = (gradient_of(centre - move)[1] - gradient_of(centre + move)[1] for move in moves)
        squares = sum(waves.transposed(change).square() for change in changes)
        curvature = torch.as_tensor(squares / count).sqrt().reshape(waves.scale.shape) / 2
        if not curvature.isfinite().all():
            raise InputError("The prior's gradient is not finite. Look in the energy for a root or a log of 0.")
        waves = Waves(waves.scale / curvature.clamp(min=1e-2).sqrt())
    return waves


def _coupled(gradient_of: Gradient, centre: Tensor, waves: Waves) -> Waves:
    """With the longest waves' exact correlations, without which corners that few rays cross would mix slowly.

    Under the Gaussian prior each frequency in y stands alone, so one move probes them all.
    """
    shape, level = waves.scale.shape, gradient_of(centre)[1]
    sides, columns = (min(shape[0], _LONG), min(shape[2], _LONG)), []
    for z, x in np.ndindex(*sides):
        move = torch.zeros_like(waves.scale)
        move[z, :, x] = 1
        response = waves.transposed(level - gradient_of(centre + waves.forward(move.flatten()))[1])
        columns.append(response.reshape(shape)[:_LONG, :, :_LONG].transpose(0, 1).flatten(1))
    curvatures, axes = torch.linalg.eigh(torch.stack(columns, -1))
    blocks = axes * curvatures.clamp(min=1e-6).rsqrt()[:, None] @ axes.mT
    return Waves(waves.scale, blocks.float())


def _mode(gradient_of: Gradient, waves: Waves) -> tuple[Tensor, bool]:
    def descent(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = gradient_of(waves.forward(torch.from_numpy(u)))
        return -value, -waves.transposed(gradient).numpy()

    start = 1e-3 * torch.randn(waves.scale.numel(), dtype=torch.float64).numpy()  # off any kink at 0
    options = {"maxiter": _ITERATIONS, "maxcor": 6, "gtol": 0.02, "ftol": 0}
    found = minimize(descent, start, jac=True, method="L-BFGS-B", options=options)
    return waves.forward(torch.from_numpy(found.x)), bool(np.square(found.jac).mean() < 0.1**2)


def _not_gaussian(problem: Problem) -> list[str]:
    """The sites at which the model is not the one that `GaussianPosterior` solves."""
    prior, rays, _, noise = problem.args

    def restated(at: Values) -> dict[str, object]:
        images = torch.distributions.Normal(project(rays, at["volume"]), noise)
        return {"prior": -(to_waves(at["volume"]) / prior.sd).square() / 2, "images": images}

    return departures(restated, problem) if isinstance(prior, model.Smooth) else ["volume"]


def _exact(problem: Problem, mode: Tensor, most: int, context: Context) -> Outcome:
    prior, rays, _, noise = problem.args
    posterior = GaussianPosterior(prior.sd, rays, noise)
    fewest = FEWEST_EFFECTIVE if FEWEST_EFFECTIVE * mode.numel() <= _MOST_VALUES else 30
    count = min(most, _EXACT_DRAWS, max(_EXACT_VALUES // mode.numel(), fewest))
    draws = np.empty((1, count, *mode.shape), np.float32)
    with context.bar("exact draws", count) as bar:
        for number in range(count):
            draws[0, number] = (mode + posterior.deviation()).numpy()
            bar.update()
    found = Diagnostics(figures={"ess_bulk": count, "ess_tail": count}) + check(
        count >= FEWEST_EFFECTIVE,
        "ess",
        f"There are only {count} draws, where {FEWEST_EFFECTIVE} are needed, so sds are uncertain by about "
        f"{(2 * count) ** -0.5:.0%}. Ask for more draws if you set them; a large volume has room for no more.",
    )
    return Outcome(Draws({"volume": draws}), found).from_cpu("exact", context)
