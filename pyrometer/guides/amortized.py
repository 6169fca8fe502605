"""A network that maps a row's data to that row's latents."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pyrometer.density.joint import Joint
from pyrometer.density.plates import rows
from pyrometer.density.space import Space
from pyrometer.density.substitute import Substitute
from pyrometer.errors import InputError, Unsupported
from pyrometer.guides.base import Guide, Step, standard_log_density
from pyrometer.guides.full_rank import Gaussian
from pyrometer.guides.gumbel import Choices, hard
from pyrometer.guides.whitening import Mode

_PACE = 0.3  # a network's output moves by the sum of its weights' steps, so they take shorter ones


class Amortized(Guide):
    """q(zₙ | xₙ) from one encoder for all rows (Kingma and Welling 2014), and a Gaussian for the other latents.

    Rows are the largest plate that holds both latent and observed sites. The encoder reads what is observed in
    that plate, and each of the model's tensor arguments that has a row for each. Its size does not grow with the
    data, and it serves new rows with no refit: `guide(new_args)`, or `fit.predict(new_args)`. It cannot fit rows
    better than `normal` does.
    """

    def __init__(self, model: Callable[..., Any], hidden: int = 32) -> None:
        super().__init__(model)
        self.hidden = hidden

    def require(self, space: Space) -> None:
        def plates(names: Any) -> set[Any]:
            return {frame for name in names for frame in space.structure(name)[1]}

        shared = plates([*space.latents, *space.discrete]) & plates(space.prototype.observed)
        if not shared:
            raise Unsupported(
                "amortized needs a plate that holds both latent and observed sites, and this model has none. "
                "Use normal, full_rank or nuts."
            )
        self.plate = max(shared, key=lambda frame: (frame.size, frame.name))
        self.local = [name for name in space.latents if self.plate in space.structure(name)[1]]
        self.choices = {name: Choices(space, name, "amortized") for name in space.discrete}
        if any(latent.transform is None for latent in space.latents.values()):
            raise Unsupported("amortized cannot follow a support that depends on another latent. Use normal or nuts.")
        if any(self.plate not in each.frames for each in self.choices.values()):
            raise Unsupported("amortized serves discrete sites only if each row has its own. Use gumbel or nuts.")
        space.require_enumerable(instead="gumbel or gibbs", summed=False)

    def _rows_first(self, space: Space, name: str, value: Tensor) -> Tensor:
        return value.movedim(self.plate.dim - space.structure(name)[0], 0)

    def _features(self, space: Space) -> Tensor:
        observed = [
            self._rows_first(
                space, name, site["value"].expand(torch.broadcast_shapes(site["fn"].shape(), site["value"].shape))
            )
            for name, site in space.prototype.observed.items()
            if any(frame.name == self.plate.name for frame in site["cond_indep_stack"]) and site["value"].numel()
        ]
        if not observed:
            raise InputError("The amortized guide reads each row's observations, and these rows have none.")
        count = len(observed[0])
        given = [each for each in tree_leaves((space.args, space.kwargs)) if isinstance(each, Tensor)]
        parts = [*observed, *(each for each in given if each.shape[:1] == (count,))]
        return torch.cat([each.detach().reshape(count, -1).double() for each in parts], 1).nan_to_num(0)

    def build(self, modes: Sequence[Mode]) -> None:
        space, mode, features = self.space, modes[0], self._features(self.space)
        spread = features.std(0, correction=0)
        self.centre, self.unit = nn.Buffer(features.mean(0)), nn.Buffer(torch.where(spread > 0, spread, 1))
        self.features = (features - self.centre) / self.unit
        self.shared = [name for name in space.latents if name not in self.local]
        kept = space.where(lambda latent: self.plate not in latent.frames)
        sd = mode.conditional_sd()
        factor = torch.linalg.qr(mode.factor[kept].T).R.T if mode.whitening.dense and kept.any() else sd[kept]
        self.gaussian = Gaussian(Mode(mode.loc[kept], factor, mode.shrink), correlated=0 < int(kept.sum()) <= 100)
        starts = self._starts(mode.loc, (sd * mode.shrink).log())
        self.shapes = [each.shape[1:] for each in starts]
        wanted = torch.cat([each.reshape(len(features), -1) for each in starts], 1)
        # The network adds to the best linear map from features to the start, in units of each output's own size.
        design = torch.cat([self.features, torch.ones_like(features[:, :1])], 1)
        self.linear = nn.Buffer(torch.linalg.pinv(design, rtol=1e-8) @ wanted)
        self.reach = nn.Buffer((wanted.std(0, correction=0) + 0.3) * _PACE)
        self.direct = nn.Linear(features.shape[1], wanted.shape[1]).double()
        self.network = nn.Sequential(
            nn.Linear(features.shape[1], self.hidden), nn.Tanh(), nn.Linear(self.hidden, wanted.shape[1])
        ).double()
        for weight in (*self.direct.parameters(), *self.network[-1].parameters()):
            nn.init.zeros_(weight)

    def _starts(self, loc: Tensor, log_scale: Tensor) -> list[Tensor]:
        """What the encoder should first give, rows first: locations and log scales, then each site's logits."""
        space = self.space
        starts = [
            self._free_rows_first(name, space.part(flat, name).double())
            for name in self.local
            for flat in (loc, log_scale)
        ]
        if self.choices:
            even = {
                name: torch.ones(each.shape).softmax(-1).double().requires_grad_()
                for name, each in self.choices.items()
            }
            with rows():
                density = Joint(space.trace(Substitute(space, loc))).weighted(even)
            for logits in torch.autograd.grad(density, list(even.values())):
                starts.append(logits.log_softmax(-1).clamp(min=-20).movedim(self.plate.dim - 1, 0))
        return starts

    def _row_dim(self, name: str) -> int:
        """Where the rows lie in a continuous site's unconstrained shape, counted from the left."""
        latent: Any = self.space.latents[name]
        return len(latent.transform.forward_shape(latent.shape)) - latent.event_dim + self.plate.dim

    def _free_rows_first(self, name: str, free: Tensor) -> Tensor:
        return free.movedim(self._row_dim(name), 0)

    def _encode(self, batches: Mapping[str, Tensor]) -> tuple[Substitute, Tensor, dict[str, Tensor], float]:
        """A draw of the continuous sites, its log density, each discrete site's logits, and the batch's scale."""
        features = self.features[batches[self.plate.name]] if self.plate.name in batches else self.features
        scale = len(self.features) / len(features)
        flat = (
            features @ self.linear[:-1]
            + self.linear[-1]
            + self.reach * (self.direct(features) + self.network(features))
        )
        parts = flat.split([shape.numel() for shape in self.shapes], 1)
        outputs = iter(part.reshape(-1, *shape) for part, shape in zip(parts, self.shapes, strict=True))
        substitute = Substitute(self.space, flat[0, :0])
        whitened = self.gaussian.whitened(torch.randn_like(self.gaussian.shift))
        log_q = flat.new_zeros(())
        for name in self.local:
            loc, log_scale = next(outputs), next(outputs)
            deviation = log_scale.exp() * torch.randn_like(loc)
            fixed = log_scale.detach()
            log_q = log_q + standard_log_density((deviation / fixed.exp()).flatten()) - fixed.sum()
            self._map(substitute, name, (loc + deviation).movedim(0, self._row_dim(name)))
        log_q, substitute.log_jacobian = (
            scale * log_q + self.gaussian.log_density(whitened),
            scale * substitute.log_jacobian,
        )
        sizes = [self.space.latents[name].shape.numel() for name in self.shared]
        for name, free in zip(self.shared, self.gaussian.mode(whitened).split(sizes) if sizes else [], strict=True):
            self._map(substitute, name, free.reshape(self.space.latents[name].shape))
        logits = {name: next(outputs).movedim(0, self.plate.dim - 1).log_softmax(-1) for name in self.choices}
        return substitute, log_q, logits, scale

    def _map(self, substitute: Substitute, name: str, free: Tensor) -> None:
        substitute.map(name, self.space.latents[name].transform, free.to(self.space.latents[name].dtype))

    def propose(self, batches: Mapping[str, Tensor]) -> tuple[Substitute, Tensor]:
        substitute, log_q, tables, scale = self._encode(batches)
        for name, logits in tables.items():
            chosen = hard(logits)
            substitute.values[name], log_q = (self.choices[name].value(chosen), log_q + scale * (chosen * logits).sum())
        return substitute, log_q

    def objective(self, step: Step) -> Tensor:
        substitute, log_q, tables, scale = self._encode(step.batches)
        log_q = log_q + scale * sum((logits.exp() * logits).sum() for logits in tables.values())
        with rows(step.batches):
            density = Joint(self.space.trace(substitute)).weighted({name: each.exp() for name, each in tables.items()})
        return density + substitute.log_jacobian - log_q

    def _enter(self, *args: Any, **kwargs: Any) -> None:
        before = tree_leaves((self.space.args, self.space.kwargs)) if self.ready else None
        now = tree_leaves((args, kwargs))
        if before is not None and [id(each) for each in before] != [id(each) for each in now]:
            self.read(Space(self.models[0], *args, **kwargs))
        super()._enter(*args, **kwargs)

    def read(self, space: Space) -> None:
        """Serve the rows of `space` from now on."""
        self.space, self.features = space, (self._features(space) - self.centre) / self.unit

    def encoder(self) -> dict[str, Tensor]:
        """The trained encoder, as tensors that `restored` takes."""
        return {name: each.cpu().clone() for name, each in self.state_dict().items() if not name.startswith("gaussian")}

    @classmethod
    def restored(cls, space: Space, encoder: Mapping[str, Tensor]) -> "Amortized":
        """A guide whose rows are those of `space`. Only its draws of the rows' own latents mean anything."""
        guide = cls(space.model, hidden=len(encoder["network.0.bias"]))
        guide.require(space)
        guide.setup(space)
        if len(guide.centre) != len(encoder["centre"]):
            raise InputError(
                f"The encoder reads {len(encoder['centre'])} numbers a row, and these rows have {len(guide.centre)}."
            )
        guide.load_state_dict(encoder, strict=False)
        guide.read(space)
        return guide
