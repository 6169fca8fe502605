"""A normalising flow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from zuko.flows.autoregressive import MaskedAutoregressiveTransform
from zuko.transforms import MonotonicRQSTransform

from pyrometer.guides.base import Guide, standard_log_density
from pyrometer.guides.full_rank import Gaussian
from pyrometer.guides.whitening import Mode

_SPLINES_UP_TO = 12  # latents; splines have 35 outputs for each, where affine layers have 2
_BINS = 12
_PACE = 0.25  # a network's output moves by the sum of its weights' steps, so they take shorter ones


class Flow(Guide):
    """Standard normal noise through Zuko's autoregressive layers, then a Gaussian's affine map.

    With x = f(ε), log q(x) = log N(ε) - log |det ∂f/∂ε|.
    Layers run in the sampling direction (Kingma et al. 2016), and for small models half are rational-quadratic
    splines (Durkan et al. 2019). It starts as one Gaussian over all the modes found, and can learn skew, funnels
    and modes that are not far apart. It needs more steps than a Gaussian, and its gradients are noisier.
    """

    largest = 1000
    multimodal = True

    def __init__(self, model: Callable[..., Any], hidden: int = 32) -> None:
        super().__init__(model)
        self.hidden = hidden

    def build(self, modes: Sequence[Mode]) -> None:
        size = self.space.size
        # The split of mass between modes moves the ELBO very little, so it takes a quiet gradient and time to settle.
        self.particles, self.annealing = (512, 300) if size <= 2 else (8, 0)
        self.gaussian = Gaussian(_covering(modes), correlated=size <= 100)
        spline: dict[str, Any] = {"univariate": MonotonicRQSTransform, "shapes": [(_BINS,), (_BINS,), (_BINS - 1,)]}
        kinds = [spline, {}, {}, spline] if size <= _SPLINES_UP_TO else [{}, {}]
        orders = [torch.arange(size), torch.arange(size).flip(0)]
        layers: Any = nn.ModuleList(
            MaskedAutoregressiveTransform(
                size, order=orders[number % 2], hidden_features=[self.hidden], activation=nn.Tanh, **kind
            )
            for number, kind in enumerate(kinds)
        ).double()
        self.layers = layers
        for layer in layers:  # start at the identity
            for weight in layer.hyper[-1].parameters() if size > 1 else layer.parameters():
                nn.init.zeros_(weight)
            if size > 1:
                layer.hyper.register_forward_hook(lambda _module, _inputs, output: _PACE * output)

    def draw(self) -> tuple[Tensor, Tensor]:
        value = torch.randn_like(self.gaussian.shift)
        log_q = standard_log_density(value) - self.gaussian.log_stretch.sum() - self.gaussian.mode_log_det
        for layer in self.layers:
            value, log_det = layer().call_and_ladj(value)
            log_q = log_q - log_det
        return self.gaussian.mode(self.gaussian.whitened(value)), log_q


def _covering(modes: Sequence[Mode]) -> Mode:
    """The Gaussian with the mean and covariance of the modes' mixture."""
    if len(modes) == 1 or not modes[0].whitening.dense:
        return modes[0]
    weights = torch.tensor([mode.elbo for mode in modes], dtype=torch.float64).softmax(0)
    loc = weights @ torch.stack([mode.loc for mode in modes])
    parts = [torch.cat([mode.factor, (mode.loc - loc)[:, None]], 1) for mode in modes]
    root = torch.cat([weight.sqrt() * part for weight, part in zip(weights, parts, strict=True)], 1)
    return Mode(loc, torch.linalg.qr(root.T).R.T)
