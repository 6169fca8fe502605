"""What a model does with its arguments, seen by running it at fixed values of its sites."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import cached_property
from inspect import BoundArguments, signature
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.distributions import Unit
from pyro.distributions.hmm import HiddenMarkovModel
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, Transform, biject_to

from pyrometer.density.influence import Influence
from pyrometer.density.joint import Site
from pyrometer.density.supports import innermost, own_device, own_dtype, support_of, unwrapped
from pyrometer.errors import InputError
from pyrometer.inference.method import Context
from pyrometer.inference.posterior import Sites
from pyrometer.inference.problem import Problem
from pyrometer.inference.state.snapshot import is_users_object
from pyrometer.inference.workflow.forward import Forward, is_random, shape_of

Edit = Callable[[Site, Tensor], Tensor]
_DEEPEST, _WIDEST = 4, 1000  # of the containers in which arguments are looked for
_NUMBER = re.compile(r"\d+(?=\D*$)")


def stem(name: str) -> str:
    """What the sites of a run of steps share: `z_*` for `z_0`, `z_1` and so on."""
    return _NUMBER.sub("*", name)


def plates_of(site: Site) -> tuple[Any, ...]:
    """Its vectorised plates, from left to right."""
    return tuple(sorted((each for each in site["cond_indep_stack"] if each.vectorized), key=lambda each: each.dim))


def free_dims(site: Site) -> int:
    """How many of its dimensions, from the left, have elements that no constraint ties together."""
    support = innermost(support_of(site["fn"]))
    tied = site["fn"].event_dim if torch.distributions.constraints.is_dependent(support) else support.event_dim
    return len(site["fn"].shape()) - tied


class Probe:
    """Runs of a model with its latents at `values`, cut or padded to the shapes that the model now wants.

    Observed sites get a stand-in, so that no target is read, unless they are among the `inputs`.
    """

    def __init__(self, problem: Problem, params: Sites, context: Context, values: Mapping[str, Tensor]) -> None:
        self.values, self.context = values, context
        self.by_stem = {stem(name): value for name, value in reversed(list(values.items()))}
        self.forward, sites = Forward.that_runs(problem, params, context, values, self._as_given)
        self.size = sum(np.prod(np.shape(site["value"]), dtype=int) for site in sites.values())
        self.every, self.sites = sites, {name: site for name, site in sites.items() if is_random(site)}
        self.latents = [name for name in self.sites if self.is_latent(name)]
        self.given = [name for name, site in self.sites.items() if site["is_observed"]]

    @cached_property
    def latent_plates(self) -> set[frozenset[str]]:
        return {frozenset(each.name for each in plates_of(self.sites[name])) for name in self.latents}

    def is_latent(self, name: str) -> bool:
        return not self.every[name]["is_observed"] and stem(name) in self.by_stem

    def is_computed(self, name: str) -> bool:
        return bool(self.every[name]["infer"].get("_deterministic"))

    def with_rows(self, count: int, pick: Callable[[np.ndarray], np.ndarray]) -> "Probe":
        """Of the same call, where each argument with `count` rows has those at the positions `pick(argument)`."""

        def picked(_: str, value: Any) -> Any:
            return _taken(value, pick(_as_array(value)).tolist()) if np.shape(value)[:1] == (count,) else value

        return self._with(picked)

    def altered(self, name: str, but: int) -> "Probe":
        """Of the same call, where each row of one argument has another value, but for one row."""
        array = self.arguments[0][name]
        _, first, level = np.unique(array, axis=0, return_index=True, return_inverse=True)
        rows, others = np.arange(len(array)), np.delete(np.arange(len(array)), but)
        is_distinct = len(first) == len(array) > 2  # then moving them keeps their mean, and their set of labels
        rows[others] = np.roll(others, 1) if is_distinct else np.roll(first, 1)[level.ravel()[others]]

        def change(path: str, value: Any) -> Any:
            if path != name:
                return value
            value = _taken(value, rows.tolist())
            if len(first) == 1 and array.dtype.kind != "U":
                for row in others.tolist():
                    getattr(value, "iloc", value)[row] = (array[row] == 0).all().astype(array.dtype).item()
            return value

        return self._with(change)

    def rotated(self, count: int) -> "Probe":
        """Of the same call with its `count` rows moved on by one, be they given as arrays or by where they start."""
        arrays, optional = self.arguments
        has_rows = any(arrays[name].shape[:1] == (count,) for name in arrays.keys() - optional)
        probe = self if has_rows else self._with(lambda _, n: n + 1 if type(n) is int and n != count else n)
        return probe.with_rows(count, lambda _: np.roll(np.arange(count), 1))

    def _with(self, change: Callable[[str, Any], Any]) -> "Probe":
        problem = copy(self.forward.problem)
        if bound := _bound(problem):
            bound.arguments = {name: _mapped(change, each, name) for name, each in bound.arguments.items()}
            problem.args, problem.kwargs = bound.args, bound.kwargs
        else:
            problem.args = tuple(_mapped(change, each, str(place)) for place, each in enumerate(problem.args))
            problem.kwargs = {name: _mapped(change, each, name) for name, each in problem.kwargs.items()}
        return Probe(problem, self.forward.params, self.context, self.values)

    @cached_property
    def arguments(self) -> tuple[dict[str, np.ndarray], set[str]]:
        """By name, the call's arrays, columns and numbers; and which of them are in arguments that default to None."""
        problem, found = self.forward.problem, dict[str, np.ndarray]()
        named, optional = {str(place): each for place, each in enumerate(problem.args)} | problem.kwargs, set()
        if bound := _bound(problem):
            bound.apply_defaults()
            named = bound.arguments
            optional = {name for name, each in bound.signature.parameters.items() if each.default is None}

        def note(path: str, value: Any) -> Any:
            with suppress(ValueError, TypeError):  # it is ragged, or of a type that NumPy lacks
                found[path] = _as_array(value)
            return value

        for name, each in named.items():
            _mapped(note, each, name)
        return found, {path for path in found if path.partition(".")[0] in optional}

    def _as_given(self, site: Site) -> Tensor | None:
        return None if site["is_observed"] else self._value(site)

    def _value(self, site: Site) -> Tensor:
        name, shape = site["name"], shape_of(site)
        value = self.values.get(name, self.by_stem.get(stem(name)))
        if site["is_observed"] or value is None or (name not in self.values and value.ndim != len(shape)):
            return _stand_in(site["fn"], shape)
        if value.shape == shape:
            return value
        free = free_dims(site)
        if value.ndim != len(shape) or value.shape[free:] != shape[free:] or not value.numel():
            return _stand_in(site["fn"], shape)
        for dim, size in enumerate(shape[:free]):
            value = value.index_select(dim, torch.arange(size, device=value.device).clamp(max=value.shape[dim] - 1))
        return value

    def parameters(self, edit: Edit) -> dict[str, dict[str, np.ndarray]]:
        """By site, its distribution's parameters element by element, in a run whose latents `edit` changes."""
        inputs = self.inputs  # finding them takes a run, which cannot start inside another

        def choice(site: Site) -> Tensor | None:
            if site["is_observed"]:
                return None if site["name"] in inputs else self._value(site)
            return edit(site, self._value(site))

        sites = {name: site for name, site in self.forward(choice).items() if name in self.every}
        computed = {name: site["value"] for name, site in sites.items() if self.is_computed(name)}
        return {
            name: _parameters(site)
            for name, site in sites.items()
            if name in self.sites or isinstance(site["fn"], Unit)
        } | {name: {"value": each.numpy(force=True)} for name, each in computed.items() if not each.is_sparse}

    @cached_property
    def outputs(self) -> dict[str, np.ndarray]:
        """The parameters of the sites that are not latents, with those of a run of steps end to end."""
        runs = defaultdict(list)
        for name, site in self.parameters(lambda _, value: value).items():
            for key, each in () if self.is_latent(name) else site.items():
                runs[f"{stem(name)} {key}"].append(np.atleast_1d(each))
        return {key: np.concatenate(run, None if run[1:] else 0) for key, run in runs.items()}

    @cached_property
    def inputs(self) -> set[str]:
        """The observed sites on which other sites depend."""
        if not set(self.given) - set(list(self.sites)[-1:]):
            return set()
        return set(self.given) & set[str]().union(*self.parents.values())

    @cached_property
    def parents(self) -> dict[str, frozenset[str]]:
        """The random sites from which each one's distribution is computed."""
        influence, parents = _OfValues(), {}

        def choice(site: Site) -> Tensor | None:
            name = site["name"]
            parents[name] = influence.escaped.union(*(influence.of(each) for _, each in _tensors(site["fn"])))
            value = site["value"] if site["is_observed"] else self._value(site).clone()
            if isinstance(value, Tensor):
                influence.mark(value, frozenset([name]))
            return None if site["is_observed"] else value

        with influence:
            self.forward(choice)
        return parents


def _bound(problem: Problem) -> BoundArguments | None:
    with suppress(TypeError, ValueError):  # it has no signature
        return signature(getattr(problem.model, "forward", problem.model)).bind(*problem.args, **problem.kwargs)
    return None


def _mapped(change: Callable[[str, Any], Any], value: Any, path: str = "") -> Any:
    """`value`, with `change` applied to each array, column, number and string in it."""
    if path.count(".") > _DEEPEST or (isinstance(value, Tensor) and value.layout is not torch.strided):
        return value
    is_list = isinstance(value, list) or (isinstance(value, tuple) and len(value) > 4)  # a shorter one is a record
    is_array = isinstance(value, Tensor | np.ndarray | pd.Series | range) or (is_list and all(map(np.isscalar, value)))
    if is_array or np.isscalar(value):
        return change(path, value)
    if isinstance(value, list | tuple) and len(value) <= _WIDEST:
        items = [_mapped(change, each, f"{path}.{place}") for place, each in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, Mapping | pd.DataFrame) and len(value.keys()) <= _WIDEST:
        parts = {key: _mapped(change, each, f"{path}.{key}") for key, each in value.items()}
        return pd.DataFrame(parts) if isinstance(value, pd.DataFrame) else parts
    if is_users_object(value) or isinstance(value, SimpleNamespace):
        with suppress(TypeError):  # it has slots
            twin = copy(value)
            vars(twin).update(_mapped(change, vars(value), path))
            return twin
    return value


def _taken(value: Any, rows: list[int]) -> Any:
    if isinstance(value, pd.Series):
        return value.iloc[rows].set_axis(value.index[: len(rows)])
    return type(value)(value[row] for row in rows) if isinstance(value, list | tuple) else value[rows]


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    array = np.asarray(value)
    return array if array.dtype.kind in "biuf" else array.astype(str)


class _OfValues(Influence):
    """A tensor that takes only its shape from another does not depend on it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.endswith("_like") or name in ("new_zeros", "new_ones", "new_full", "new_empty"):
            return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


def _stand_in(fn: Any, shape: torch.Size) -> Tensor:
    """A value in the support that is the same at every run."""
    support, like = support_of(fn), dict[str, Any](dtype=own_dtype(fn), device=own_device(fn))
    with suppress(NotImplementedError):
        if fn.has_enumerate_support:
            return fn.enumerate_support(expand=False)[-1].expand(shape).clone()
        if support.is_discrete:
            return torch.ones(shape, **like)
        transform = biject_to(support)
        return transform(torch.full(transform.inverse_shape(shape), 0.37, **like))
    return torch.ones(shape, **like)


def draw(fn: Any, shape: torch.Size, name: str) -> Tensor:
    batch = shape[: len(shape) - fn.event_dim]
    if isinstance(hmm := unwrapped(fn), HiddenMarkovModel) and hmm.duration is None:
        event = shape[len(shape) - hmm.event_dim :]
        if event[0] == 1:
            raise InputError(f"To draw {name!r}, its {type(hmm).__name__} needs a length: give it duration=.")
        fn, batch = copy(hmm), shape[: len(shape) - hmm.event_dim]
        fn._duration, fn._event_shape = event[0], event
    try:
        return (fn if batch == fn.batch_shape else fn.expand(batch))()
    except NotImplementedError:
        raise InputError(
            f"Predicting needs a draw of {name!r}, and a {type(unwrapped(fn)).__name__} cannot give one. Give it a "
            f"distribution that can; or, if it is observed, use fit.predictive(keep=[{name!r}])(...)."
        ) from None


def _tensors(holder: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in enumerate(holder) if isinstance(holder, list) else vars(holder).items():
        if isinstance(value, Tensor) and name != "_mask":
            yield f"{path}{name}", value
        elif isinstance(value, Distribution | Transform | list) and name != "_inv":
            yield from _tensors(value, f"{path}{name}.")


def _parameters(site: Site) -> dict[str, np.ndarray]:
    """One number an element from each parameter. One that all the elements share keeps its strides of 0."""
    fn = unwrapped(site["fn"])
    shape, tensors = tuple(fn.batch_shape), dict(_tensors(fn))
    if isinstance(fn, MultivariateNormal):  # these stay the same as its dimension grows
        shape, tensors = tuple(fn.loc.shape), {"loc": fn.loc, "first": fn.scale_tril[..., 0], "variance": fn.variance}
    found = {}
    for name, tensor in tensors.items():
        array = tensor.numpy(force=True) if tensor.layout is torch.strided else np.zeros(0)
        if array.shape[: len(shape)] == shape:
            found[name] = array if array.shape == shape else projected(array, len(shape))
        elif array.shape == shape[len(shape) - array.ndim :]:
            found[name] = np.broadcast_to(array, shape)
    return found


def projected(array: np.ndarray, kept: int) -> np.ndarray:
    """A sum with irregular weights over all but the first `kept` dimensions."""
    flat = array.reshape(*array.shape[:kept], int(np.prod(array.shape[kept:])))
    with np.errstate(all="ignore"):
        return flat @ (2 + np.cos(np.arange(flat.shape[-1])))
