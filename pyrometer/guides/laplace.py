"""The Gaussian that matches the posterior's curvature at its mode."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyrometer.density.substitute import Substitute
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.guides.base import Guide, parameter, standard_log_density
from pyrometer.guides.whitening import Mode

_FLAT = 1e-5  # curvature below this share of the greatest is lost in float32's rounding


class Laplace(Guide):
    """q(x) = N(x | m, H⁻¹), where m is the mode in unconstrained space and H the Hessian of -log p there.

    See Tierney and Kadane (1986).
    It is a point until `finish()` is called, which the runner does; under Pyro's SVI, call it after training.
    In a direction with no curvature it keeps the spread that it started with, and says so.
    """

    largest = 2000
    is_point = True

    def build(self, modes: Sequence[Mode]) -> None:
        self.mode, self.shift = modes[0], parameter(self.space.size)

    def draw(self) -> tuple[Tensor, Tensor]:
        if self.is_point:
            return self.mode(self.shift), self.shift.new_zeros(())
        noise = torch.randn_like(self.shift)
        return self.mode(self.shift + self.root @ noise), standard_log_density(noise) - self.log_det

    def finish(self) -> Diagnostics:
        def energy(shift: Tensor) -> Tensor:
            return -self.space.log_density(Substitute(self.space, self.mode(shift)))

        hessian = torch.as_tensor(torch.autograd.functional.hessian(energy, self.shift.detach())).nan_to_num(0, 0, 0)
        curvatures, axes = torch.linalg.eigh((hessian + hessian.T) / 2)
        curved = curvatures > _FLAT * curvatures.max().clamp(min=_FLAT)
        curvatures = torch.where(curved, curvatures, 1)
        self.root, self.is_point = axes / curvatures.sqrt(), False
        self.log_det = self.mode.log_det() - curvatures.log().sum() / 2
        return check(
            curved.all(),
            "singular_hessian",
            f"The Hessian is singular in {int((~curved).sum())} directions, where the spread shown is arbitrary. "
            "Give those latents proper priors, or use nuts.",
        )
