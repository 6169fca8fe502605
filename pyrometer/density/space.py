"""A model as a density over one flat unconstrained vector."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.utils._pytree import tree_leaves

from pyrometer.collector import uncollected
from pyrometer.density.arithmetic import Arithmetic, Noted, Widening
from pyrometer.density.coordinates import Coordinates
from pyrometer.density.joint import Joint, Site, log_prob, noise_size, sample_sites
from pyrometer.density.plates import handed, rows
from pyrometer.density.prototype import Prototype, prototype
from pyrometer.density.siblings import FEWEST_SIBLINGS
from pyrometer.density.substitute import Substitute
from pyrometer.density.supports import to_support
from pyrometer.errors import InputError, Unsupported

_WIDENED_UP_TO = 5000  # latents; a larger model is a network, whose time and memory float64 would double
_SMALL_SITE = 16  # but one whose sites are no larger on average is a long loop


def is_widened(sizes: Sequence[int]) -> bool:
    """Whether a model whose latent sites have these sizes runs in float64."""
    return sum(sizes) <= max(_WIDENED_UP_TO, _SMALL_SITE * len(sizes))


def placing(device: torch.device) -> AbstractContextManager[Any]:
    """For the user's code: on a GPU, the tensors that it makes go there too."""
    return nullcontext() if device.type == "cpu" else device


class Space(Coordinates):
    """The continuous latents of `model(*args, **kwargs)`, end to end, on all of its rows.

    Each site is mapped to its support as the model runs, so a support may depend on other latents. Discrete
    sites that are given no value are summed out.
    """

    widening: Widening = "none"
    absorbing = False  # whether 0 × ∞ is 0, in the density and in its gradient
    nudge = 0.0  # as `Tails` takes it
    as_written = False  # whether only its densities are computed so, which spares a long loop half of its time
    chained = False  # whether it has many discrete sites, whose steps are likely to repeat each other's work

    def __init__(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self.device = tensors[0].device if tensors else torch.get_default_device()
        double = any(tensor.dtype == torch.float64 for tensor in tensors)
        self.batches: dict[str, int] = {}  # the plates whose data is one batch, and its length
        self.faults: dict[bool, str | None] = {}
        with poutine.block(), rows() as self.plates:
            super().__init__(self._prototype_or_batch(double))
        self.chained = len(self.discrete) >= FEWEST_SIBLINGS
        self.padded: set[str] = set()  # `_is_padding` runs the model, which reads this
        self.padded = {name for name, site in self.prototype.masked.items() if self._is_padding(site)}
        self.short = set(self.subsamples)  # the plates in which the same few rows always stand for more
        for _ in range(3 if self.short else 0):
            before = self.subsamples
            with poutine.block(), rows():
                self.trace(Substitute(self, self.anywhere()))
            self.short = {name for name in self.short if torch.equal(before[name], self.subsamples[name])}

    def _prototype_or_batch(self, double: bool) -> Prototype:
        """A model that cannot run on all the rows of its plates may have been handed one batch of them."""
        try:
            return self._prototype(double)
        except (ValueError, IndexError) as error:
            self.batches = {name: asked for name, (_, asked) in self.plates.items() if asked}
            if self.batches:
                self.plates.clear()
                with suppress(ValueError, IndexError):
                    return self._prototype(double)
            raise error

    def _prototype(self, double: bool) -> Prototype:
        """If the model's data is in float64, so are its latents, unless the model cannot run so."""
        failure: Exception | None = None
        # Data in a closure is not seen until the model runs, so the other dtype always gets its turn.
        for dtype in [torch.float64, None] * 5 if double else [None] * 8 + [torch.float64] * 2:
            try:
                return prototype(self.call, dtype, self.device)
            except ZeroDivisionError as error:
                raise InputError(f"The model does not run: {error}. Look for a plate with no rows.") from error
            except RuntimeError as error:  # such as a matrix that is singular at this point
                failure = failure or error
        raise InputError(f"The model does not run: {failure}") from failure

    def _is_padding(self, site: Site) -> bool:
        """Whether nothing depends on a latent's masked-out elements, as under `obs_mask`.

        Masked, they would be flat for ever, and no method would settle. Their prior changes nothing else.
        """
        values = {name: value.detach() for name, value in self.constrain(self.anywhere()).values.items()}
        value = values[site["name"]].requires_grad_()
        given = values | {name: each["value"] for name, each in self.discrete.items()}
        with torch.enable_grad(), poutine.block():
            density = self.log_density(Substitute(self, value.new_zeros(0), given=given))
        grad = torch.autograd.grad(density, value, materialize_grads=True)[0] if density.requires_grad else 0 * value
        kept = torch.as_tensor(site["mask"], device=self.device)[(..., *[None] * site["fn"].event_dim)]
        return not torch.where(kept, 0, grad.nan_to_num(0)).any()

    def call(self) -> Any:
        arithmetic = Arithmetic(self.widening, self.absorbing, self.nudge)
        with (
            arithmetic.twins if self.chained and torch.is_grad_enabled() else nullcontext(),
            nullcontext() if self.as_written else arithmetic,
            Noted(arithmetic),
        ):
            return self.run(self.model)

    def run(self, fn: Callable[..., Any]) -> Any:
        """The model or a guide, on the model's arguments."""
        with placing(self.device), handed(self.batches) as self.subsamples:
            return fn(*self.args, **self.kwargs)

    def in_float64(self) -> "Space":
        """The same, with every float32 tensor widened: a second opinion on what is only rounding."""
        twin = copy(self)
        twin.widening = "all"
        twin.latents = {name: replace(latent, dtype=torch.float64) for name, latent in self.latents.items()}
        return twin

    def trace(self, substitute: Messenger | None = None) -> Any:
        """A run of the model under `substitute`, with each discrete site that has no value enumerated."""
        with poutine.trace() as tracer, self.enumeration(), substitute or Messenger():
            self.call()
        return tracer.trace

    def enumeration(self) -> Messenger:
        return _Enumerate(self) if self.discrete else _Mark(self)

    def log_density(self, substitute: Substitute, batches: Mapping[str, Tensor] | None = None) -> Tensor:
        """The log density at `substitute`'s vector, with the Jacobian of its map to the sites."""
        with rows(batches):
            return Joint(self.trace(substitute)).summed() + substitute.log_jacobian

    def constrain(self, flat: Tensor, centring: Tensor | None = None) -> Substitute:
        return self.resolve(Substitute(self, flat, centring))

    def resolve(self, substitute: Substitute) -> Substitute:
        """Fill in the sites' values and the log Jacobian. The model runs only if a map depends on it."""
        missing = {name: latent for name, latent in self.latents.items() if name not in substitute.values}
        if substitute.centring is None and all(latent.transform is not None for latent in missing.values()):
            for name, latent in missing.items():
                substitute.map(name, latent.transform, substitute.part(name))
        else:
            with poutine.block(), rows(), self.enumeration(), substitute, _Until(missing):
                self.call()
        return substitute

    def unconstrain(self, values: Mapping[str, Tensor]) -> Tensor:
        """The vector at which the continuous sites take `values`."""
        transforms: dict[str, Any] = {name: latent.transform for name, latent in self.latents.items()}
        if None in transforms.values():
            given = poutine.condition(data=dict(values))
            with poutine.block(), rows(), poutine.trace() as tracer, self.enumeration(), given, _Until(transforms):
                self.call()
            transforms = {name: to_support(tracer.trace.nodes[name]["fn"]) for name in transforms}
        return torch.cat([transform.inv(values[name]).flatten().double() for name, transform in transforms.items()])

    def complete(
        self, values: Mapping[str, Tensor], wanted: list[str], uniforms: Tensor | None = None
    ) -> dict[str, Tensor]:
        """`values`, with the `wanted` deterministic sites, and the missing discrete ones drawn given the rest.

        `uniforms`, if given, are the `noise_size` random numbers that they are drawn by.
        """
        values, missing = dict(values), [name for name in self.discrete if name not in values]
        if missing:
            with poutine.block(), rows():
                drawn = Joint(self.trace(Substitute(self, torch.zeros(0, device=self.device), given=values))).drawn(
                    uniforms
                )
            values |= {name: drawn[name].reshape(self.discrete[name]["value"].shape) for name in missing}
        if wanted:
            sites = self._sites(poutine.condition(self.call, data=values))
            values |= {name: sites[name]["value"] for name in wanted}
        return values

    @cached_property
    def noise_size(self) -> int:
        return sum(noise_size(site, len(site["fn"].enumerate_support(False))) for site in self.discrete.values())

    def _sites(self, run: Callable[[], Any]) -> Any:
        with poutine.block(), rows():
            return poutine.trace(run).get_trace().nodes

    def settle_hierarchy(self) -> None:
        """A site whose place or width depends on a discrete one has no one centre, and stays as it is written."""
        names = {name for name, latent in self.latents.items() if latent.hierarchical}
        if not (names and self.discrete):
            return
        with poutine.block(), rows():
            sites = self.trace(Substitute(self, self.anywhere())).nodes
        for name in names:
            if sites[name]["fn"].batch_shape[: -self.prototype.batch_dims or None].numel() > 1:
                self.latents[name] = replace(self.latents[name], hierarchical=False)

    def require_continuous(self) -> None:
        if not self.size:
            advice = "Use exact or gibbs." if self.discrete else "So there is nothing to infer."
            raise Unsupported(f"The model has no continuous latent site. {advice}")

    def enumeration_fault(self, summed: bool = True) -> str | None:
        """Why the discrete sites cannot be enumerated (and `summed` out), or would be wrongly. None if they can."""
        if summed not in self.faults:
            self.faults[summed] = self._enumeration_fault(summed) if self.discrete else None
        return self.faults[summed]

    @uncollected()
    def _enumeration_fault(self, summed: bool) -> str | None:
        if bounded := sorted(self.prototype.switching & self.latents.keys()):
            return f"the support of {bounded[0]!r} depends on them"
        try:
            drawn = {name: site["value"] for name, site in self.discrete.items()}
            supports = {name: _support(site) for name, site in self.discrete.items()}
            exact = all(latent.dtype == torch.float64 for latent in self.latents.values()) and self.widening != "none"
            with poutine.block(), rows(), torch.no_grad():
                # Where the density is least extreme, its rounding hides least.
                places = self.anywhere(), self.from_priors(self.anywhere()[None])[0]
                levels = [Joint(self.trace(Substitute(self, at, given=drawn))).summed() for at in places]
                flat, level = min(zip(places, levels, strict=True), key=lambda pair: pair[1].abs().nan_to_num().item())
                joint = Joint(self.trace(Substitute(self, flat)))
                # A model that takes, say, z.max() is right at some values, so one draw would not show it.
                for given in (
                    drawn,
                    *(
                        {n: _pattern(each, kind, self.structure(n)[0]) for n, each in supports.items()}
                        for kind in range(4)
                    ),
                ):
                    direct = (
                        level if given is drawn else Joint(self.trace(Substitute(self, flat, given=given))).summed()
                    )
                    weighted = joint.weighted({n: _one_hot(given[n], supports[n], self.discrete[n]) for n in given})
                    if direct.isfinite() and not torch.isclose(
                        weighted, direct, rtol=1e-8 if exact else 1e-5, atol=1e-4
                    ):
                        return "the model's density changes when they gain a dimension on the left"
            if summed:
                joint.summed()
        except (ValueError, RuntimeError, IndexError, NotImplementedError) as error:
            return str(error)
        return None

    def require_enumerable(self, instead: str, summed: bool = True) -> None:
        if fault := self.enumeration_fault(summed):
            raise Unsupported(
                f"The discrete sites {', '.join(list(self.discrete)[:5])} cannot be enumerated: {fault}. Put each in "
                f"plates and index from the right (pyro.ops.indexing.Vindex), or use {instead}."
            )

    def require_subsampling(self, sizes: Mapping[str, int]) -> None:
        """Refuse mini-batches of a plate whose rows the model does not select, since all would be scaled up."""
        for name, size in sizes.items():
            advice = (
                f"The model does not take its data from the rows that plate {name!r} chooses. Index by them "
                "(`with pyro.plate(...) as rows`) or use pyro.subsample; or leave batch_size out."
            )
            try:
                with poutine.block(), rows({name: torch.arange(size, device=self.device)}):
                    trace = self.trace(Substitute(self, self.anywhere()))
                for site in sample_sites(trace):
                    shape = log_prob(site).shape
                    if any(f.name == name and f.vectorized and shape[f.dim] != size for f in site["cond_indep_stack"]):
                        raise ValueError(f"site {site['name']!r} has shape {tuple(shape)}")
            except (ValueError, RuntimeError, IndexError) as error:
                raise Unsupported(advice) from error


class WideSpace(Space):
    """A `Space` in float64 whatever the model's own dtype, unless the model is a network or cannot run so."""

    def _prototype(self, double: bool) -> Prototype:
        self.widening = "mixed"
        with suppress(Exception):  # a fault of the model's own is about to raise again
            found = prototype(self.call, torch.float64, self.device)
            if is_widened([latent.shape.numel() for latent in found.latents.values()]):
                return found
        self.widening = "none"
        return super()._prototype(double)


def _support(site: Site) -> Tensor:
    fn = site["fn"]
    if not fn.has_enumerate_support:
        raise ValueError(f"{site['name']!r} has no finite list of values")
    plates = {frame.dim for frame in site["cond_indep_stack"] if frame.vectorized}
    if any(n > 1 and dim not in plates for dim, n in enumerate(fn.batch_shape, -len(fn.batch_shape))):
        raise ValueError(f"{site['name']!r} has a dimension that no plate declares")
    return fn.enumerate_support(expand=True)


def _pattern(support: Tensor, kind: int, event_dim: int) -> Tensor:
    """A value for each element: all the first, all the last, the two by turns, or any."""
    shape = support.shape[1 : support.ndim - event_dim]
    turns = torch.arange(shape.numel()).reshape(shape) % 2
    index = [0 * turns, 0 * turns - 1, -turns, torch.randint(len(support), shape)][kind] % len(support)
    return support.gather(0, index.to(support.device).reshape(1, *shape, *[1] * event_dim).expand_as(support[:1]))[0]


def _one_hot(value: Tensor, support: Tensor, site: Site) -> Tensor:
    matches = (support == value).reshape(len(support), *site["fn"].batch_shape, -1).all(-1)
    return F.one_hot(matches.long().argmax(0), len(support))


_PARALLEL = {"enumerate": "parallel", "expand": False}


class _Until(Messenger):
    """Ends a run once it has met these sites, and so spares it the likelihood."""

    class Met(BaseException):
        """No `except Exception` in a model holds it up."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__()
        self.left = set(names)

    def __exit__(self, kind: Any, *rest: Any) -> bool:
        super().__exit__(kind, *rest)
        return kind is self.Met

    def _pyro_post_sample(self, site: Site) -> None:
        self.left.discard(site["name"])
        if not self.left:
            raise self.Met


class _Mark(Messenger):
    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space

    def _pyro_sample(self, site: Site) -> None:
        if site["name"] in self.space.padded:
            site["mask"] = None
        if site["name"] in self.space.prototype.moving:
            site["infer"] = site["infer"] | {"moving_support": True}
        if site["name"] in self.space.discrete:
            site["infer"] = site["infer"] | (_PARALLEL if site["value"] is None else {"enumerate": None})


class _Enumerate(poutine.enum_messenger.EnumMessenger):
    def __init__(self, space: Space) -> None:
        super().__init__(first_available_dim=-1 - space.prototype.batch_dims)
        self.mark = _Mark(space)

    def _pyro_sample(self, site: Site) -> None:
        self.mark._pyro_sample(site)
        super()._pyro_sample(site)
