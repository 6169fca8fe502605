"""`engine="pyro"`: Pyro's own NUTS behind the same runner, as a cross-check."""

import pyro
import torch
from torch import Tensor

from pyrometer.density.plates import rows
from pyrometer.density.substitute import Substitute
from pyrometer.diagnostics.findings import Diagnostics
from pyrometer.diagnostics.hamiltonian import review_divergences
from pyrometer.inference.mcmc.sampler import Chains, Plan, Record
from pyrometer.inference.posterior import Sites
from pyrometer.inference.target.audit import audit
from pyrometer.inference.target.density import Target

_DENSE_UP_TO = 50  # latents; Pyro fits a dense mass matrix from one chain's draws alone


class PyroChains(Chains):
    """One `pyro.infer.NUTS` kernel for each chain, taking turns."""

    tier, reason = "pyro", 'engine="pyro" was asked for'

    def __init__(self, target: Target, chains: int, warmup: int, target_accept: float, max_depth: int) -> None:
        self.target, space = target, target.space
        self.plan = Plan(draws=2000 // chains + 1, max_draws=8000 // chains + 1)
        settings = {"target_accept_prob": target_accept, "max_tree_depth": max_depth}
        settings["full_mass"] = space.size <= _DENSE_UP_TO
        self.kernels, self.states = [], []
        for position in target.starts(chains).position:
            state = {name: space.part(position, name) for name in space.latents}
            if space.prototype.moving or any(latent.transform is None for latent in space.latents.values()):
                # Pyro would fix such supports where they start, and sample another posterior.
                kernel = pyro.infer.NUTS(potential_fn=self._potential, **settings)
            else:
                start = pyro.infer.autoguide.init_to_value(values=space.constrain(position).values)
                kernel = pyro.infer.NUTS(space.call, init_strategy=start, **settings)
            kernel.initial_params = state
            with rows():
                kernel.setup(warmup)
            self.kernels.append(kernel)
            self.states.append(state)
        with target.context.bar("warm-up", warmup) as bar:
            for _ in range(warmup):
                self.step()
                bar.update()

    def _flat(self, state: dict[str, Tensor]) -> Tensor:
        return torch.cat([state[name].flatten() for name in self.target.space.latents])

    def _potential(self, state: dict[str, Tensor]) -> Tensor:
        flat = self._flat(state)
        return -self.target.space.log_density(Substitute(self.target.space, flat)).to(flat.dtype)

    def _divergences(self) -> Tensor:
        return torch.tensor(
            [
                len(kernel.diagnostics()["divergences"]) if kernel._t > kernel._warmup_steps else 0
                for kernel in self.kernels
            ]
        )

    def step(self) -> Record:
        before = self._divergences()
        with rows():
            self.states = [kernel.sample(state) for kernel, state in zip(self.kernels, self.states, strict=True)]
        position = torch.stack([self._flat(state).detach().double() for state in self.states])
        return {"position": position, "diverged": self._divergences() > before}

    def sites(self, kept: Record) -> Sites:
        return self.target.sites(kept["position"])

    def review(self, kept: Record) -> Diagnostics:
        diverging = kept["diverged"].numpy(force=True)
        found = review_divergences(diverging, kept["position"].numpy(force=True)) + audit(self.target, kept["position"])
        return found + Diagnostics(traces={"diverging": diverging}) + self.target.notes
