"""One point in place of a distribution."""

from collections.abc import Sequence

from torch import Tensor

from pyrometer.density.space import Space
from pyrometer.density.substitute import Substitute
from pyrometer.diagnostics.findings import Diagnostics, check
from pyrometer.guides.base import Guide, Step, parameter
from pyrometer.guides.whitening import Mode


class MAP(Guide):
    """argmax p(x, y): the mode of the posterior density in the model's own space, as Pyro's `AutoDelta` finds it.

    It has no uncertainty, and in a centred hierarchical model it runs off to a scale of zero.
    """

    is_point = True

    def require(self, space: Space) -> None:
        """With no latents but `pyro.param`s, it is maximum likelihood."""
        if space.size or not space.prototype.params:
            space.require_continuous()
        space.require_enumerable(instead="gumbel or gibbs")

    def build(self, modes: Sequence[Mode]) -> None:
        self.mode, self.shift = modes[0], parameter(self.space.size)

    def draw(self) -> tuple[Tensor, Tensor]:
        return self.mode(self.shift), self.shift.new_zeros(())

    def objective(self, step: Step) -> Tensor:
        substitute = Substitute(self.space, self.mode(self.shift))
        return self.space.log_density(substitute, step.batches) - substitute.log_jacobian

    def sample_sites(self) -> tuple[dict[str, Tensor], Tensor]:
        return self.space.constrain(self.mode(self.shift)).values, self.shift.new_zeros(())

    def finish(self) -> Diagnostics:
        return check(
            not self.space.size,
            "point_estimate",
            "map is one point, with no uncertainty. For intervals use laplace, full_rank or nuts.",
        )
