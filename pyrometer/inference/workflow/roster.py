"""What a fit remembers of its latents' elements, so that it can tell them from new ones without keeping any rows.

An element is known by its inputs, and these are seen in the distributions of the sites that lie beside it. So it
does not matter whether they came as tensors, tables or Python numbers.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from zlib import crc32

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrometer.data.records import stored
from pyrometer.density.joint import Site
from pyrometer.density.supports import unwrapped
from pyrometer.inference.workflow.probing import Probe, free_dims, plates_of, projected, stem

_ROUNDING = 4e-6  # of the largest value: a few dozen roundings in float32
_HEAD = 32  # elements, by which a shorter argument is known
_FIRST, _LAST, _ALL = slice(1), slice(-1, None), slice(None)


@stored("digest")
@dataclass(frozen=True)
class Digest:
    """A hash for each element, of its value rounded down to a multiple of `step`."""

    step: float
    hashes: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Digest":
        finite = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
        largest, spread = np.abs(finite).max(), np.ptp(finite)
        step = min(_ROUNDING * largest, spread / 100 if spread > 1e-9 * largest else np.inf) or 1e-12
        return cls(float(step), _hashed(values, step, 0))

    def in_place(self, values: np.ndarray) -> np.ndarray:
        """Whether each element that both have is the same, give or take rounding."""
        if values.ndim != self.hashes.ndim:
            return np.zeros(1, bool)
        both = tuple(slice(min(sizes)) for sizes in zip(values.shape, self.hashes.shape, strict=True))
        return np.any([_hashed(values[both], self.step, shift) == self.hashes[both] for shift in (-1, 0, 1)], 0)

    def anywhere(self, values: np.ndarray) -> np.ndarray:
        return np.any([np.isin(_hashed(values, self.step, shift), self.hashes) for shift in (-1, 0, 1)], 0)

    def is_shuffle(self, values: np.ndarray) -> bool:
        return np.array_equal(np.sort(_hashed(values, self.step, 0), None), np.sort(self.hashes, None))


def _hashed(values: np.ndarray, step: float, shift: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        bits = np.atleast_1d(np.nan_to_num(np.floor(values.astype(float) / step)) + shift + 0.5).view(np.uint64)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(factor)
    return (bits >> np.uint64(32)).astype(np.uint32)


@stored("argument")
@dataclass(frozen=True)
class Argument:
    """An array or a number that the model was given, before the model did anything with it.

    sizes: its shape, or its value if it is an integer. gaps: how many are missing, or are true and false.
    labels: its `levels`, if they are as many as the elements of some latent.
    """

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    checksum: int
    head: Digest
    gaps: tuple[int, ...]
    labels: Digest | None = None

    @classmethod
    def of(cls, array: np.ndarray, counts: Collection[int] = ()) -> "Argument":
        sizes = (int(array),) if array.ndim == 0 and array.dtype.kind in "iu" else array.shape
        gaps = (array.sum(), (~array).sum()) if array.dtype == bool else (pd.isna(array.ravel()).sum(),)
        labels = levels(array) if array.ndim == 1 and counts else None
        known = Digest.of(labels) if labels is not None and labels.shape[1] in counts else None
        return cls(array.shape, sizes, _checksum(array), Digest.of(head(array)), tuple(map(int, gaps)), known)

    def agrees(self, array: np.ndarray) -> bool:
        """Whether one of the two starts with the other."""
        if array.ndim != len(self.shape) or not self.head.in_place(head(array)).all():
            return False
        start = np.asarray(array[tuple(slice(size) for size in self.shape)])
        return start.shape != self.shape or start.size == self.head.hashes.size or _checksum(start) == self.checksum


def head(array: np.ndarray) -> np.ndarray:
    return _numbers(np.atleast_1d(array)[(slice(_HEAD), *[slice(2)] * (array.ndim - 1))])


def levels(array: np.ndarray) -> np.ndarray:
    """Its distinct values: a row of them sorted, and a row in the order in which they first come."""
    distinct, first = np.unique(array, return_index=True)
    return _numbers(np.stack([distinct, array[np.sort(first)]]))


def _numbers(array: np.ndarray) -> np.ndarray:
    is_text = array.dtype.kind == "U"
    return (pd.util.hash_array(array.ravel().astype(object)) % 2**24).reshape(array.shape) if is_text else array


def _checksum(array: np.ndarray) -> int:
    with np.errstate(all="ignore"):
        return crc32(np.ascontiguousarray(_numbers(array), np.float32).ravel().data)


@stored("elements")
@dataclass(frozen=True)
class Elements:
    """The elements that some latents share: those of their plates, of a site with no plate, or of a run of steps.

    role: "rows" if each has observations of its own; "groups" if it shares a plate with many; "coefficients" if
        each reaches every observation; else "indexed", as in `a[group]`.
    linked: whether one element reaches the others' sites, as in a series or a Gaussian process.
    inputs: a digest of each parameter of the sites beside them. Those that are `shared` hold several
        observations an element, so that other values may mean new elements or only new observations.
    computed: the same of deterministic sites, for a call that leaves the observed ones out.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    role: str = "indexed"
    linked: bool = False
    inputs: Mapping[str, Digest] = field(default_factory=dict)
    shared: tuple[str, ...] = ()
    computed: Mapping[str, Digest] = field(default_factory=dict)


@stored("roster")
@dataclass(frozen=True)
class Roster:
    """`values` are the latents at which the model was probed, and `observed` has each site's `checksums`.

    arguments: all but the targets. inputs: the observed sites that fed others. rows: the observed sites' lengths.
    """

    values: Mapping[str, Tensor]
    elements: Mapping[str, Elements]
    observed: Mapping[str, tuple[int, int]]
    arguments: Mapping[str, Argument]
    inputs: tuple[str, ...]
    rows: tuple[int, ...]

    @classmethod
    def of(cls, probe: Probe) -> "Roster":
        elements = {axis.key: axis.described()[0] for axis in axes(probe)}
        observed = {name: checksums(probe.sites[name]["given"]) for name in probe.given}
        counts = {each.shape[0] for each in elements.values() if each.role == "indexed"}
        targets = {observed[name][0] for name in observed.keys() - probe.inputs}
        arrays = probe.arguments[0] if elements else {}
        arguments = {name: Argument.of(each, counts) for name, each in arrays.items() if each.size}
        arguments = {name: each for name, each in arguments.items() if each.checksum not in targets}
        values = {name: probe.values[name].cpu() for name in probe.latents}
        return cls(values, elements, observed, arguments, tuple(sorted(probe.inputs)), row_counts(probe))


def row_counts(probe: Probe) -> tuple[int, ...]:
    """The lengths of the sites that are not latents, and the counts of their runs of steps."""
    data = [name for name in probe.every if not probe.is_latent(name) and not probe.is_computed(name)]
    steps = Counter(stem(name) for name in data if stem(name) != name)
    return tuple(sorted({size for name in data for size in probe.every[name]["fn"].shape()} | {*steps.values()}))


def checksums(data: Tensor) -> tuple[int, int]:
    """Of all the data, and of its first number."""
    flat = np.ascontiguousarray(torch.as_tensor(data).float().numpy(force=True)).ravel()
    return crc32(flat.data), crc32(flat[:1].data)


@dataclass
class Axis:
    """The latents `members`, along the plates, the dimension or the steps that they share."""

    probe: Probe
    names: tuple[str, ...]
    members: list[str]
    shape: tuple[int, ...]
    kind: str  # "plates", "dimension" or "steps"
    dim: int = 0

    @property
    def key(self) -> str:
        return f"{self.kind} {' '.join(self.names)} {self.dim}"

    def described(self) -> tuple[Elements, dict[str, np.ndarray]]:
        """Its elements, and the values behind their digests.

        With all the elements given one value, what differs among their sites comes from the inputs. Changing the
        last element then shows which sites are its own, and changing the first whether it reaches the others'.
        """
        if not all(self.shape):
            return Elements(self.names, self.shape), {}
        level, last = self._run(), self._run(_LAST)
        is_gated = any(self.probe.sites[name]["fn"].has_enumerate_support for name in self.members)
        flipped = self._run(_ALL) if is_gated else {}  # at one of a switch's values, the inputs may have no effect
        beside, shared, role = {}, [], "indexed"
        for key, (name, values) in level.items():
            moved = _differs(values, last[key][1]) if key in last else np.zeros(values.shape, bool)
            own = self._leading(name, values, moved)
            is_data = not self.probe.is_latent(name) and not self.probe.is_computed(name)
            if own is not None and not self._is_own(name) and key in self._routed:
                own = None
            if own is not None:
                count = len(self.shape)
                several = own.size > np.prod(own.shape[:count]) or self._is_stepped(name)
                other = self._leading(name, flipped[key][1], moved) if key in flipped else None
                for label, each in ((key, own), (f"{key} flipped", other)):
                    if each is not None:
                        beside[label] = each[tuple(_ALL if dim < count else 0 for dim in range(each.ndim))]
                        shared += [label] if several and not self.probe.is_latent(name) else []
                role = "rows" if is_data else role
            elif is_data and role != "rows" and self._is_within(name):
                role = "groups"
            elif is_data and role == "indexed" and moved.size > 1 and moved.all():
                role = "coefficients"
        if role == "coefficients":  # whose priors are often scaled by the data
            return Elements(self.names, self.shape, role), {}
        digests = {key: Digest.of(each) for key, each in beside.items() if each.size and any(each.strides)}
        keys = tuple(key for key, (name, _) in level.items() if self.probe.is_computed(name))
        computed = {key: digests.pop(key) for key in list(digests) if key.removesuffix(" flipped") in keys}
        linked = role == "rows" and self._is_linked(level, last, beside)
        return Elements(self.names, self.shape, role, linked, digests, tuple(shared), computed), beside

    @cached_property
    def _routed(self) -> set[str]:
        """The parameters that the arguments lead the elements to, as in `a[group]` or `X @ w`.

        With one element a row these look like the rows' own, until the rows are put in another order.
        """
        with suppress(Exception):  # the model may need its rows in order
            rolled = replace(self, probe=self.probe.rotated(self.shape[0]))
            level, last = rolled._run(), rolled._run(_LAST)
            moved = {key: _differs(level[key][1], last[key][1]) for key in level.keys() & last.keys()}
            return {
                key for key, each in moved.items() if each.any() and self._leading(level[key][0], each, each) is None
            }
        return set()

    def _is_own(self, name: str) -> bool:
        return name in self.members or (self.kind == "plates" and self._is_within(name))

    def _is_linked(self, level: Mapping, last: Mapping, beside: Mapping[str, np.ndarray]) -> bool:
        fn = unwrapped(self.probe.sites[self.members[0]]["fn"])
        if self.kind == "dimension" and self.dim >= len(fn.batch_shape):
            return True
        first = self._run(_FIRST)
        for key in beside.keys() & first.keys() & last.keys():
            name, values = level[key]
            if self.probe.is_computed(name):  # a running total does not tie the rows together
                continue
            reached = self._leading(name, _differs(values, first[key][1]), _differs(values, last[key][1]))
            if reached is not None and reached.reshape(int(np.prod(reached.shape[: len(self.shape)])), -1)[1:].any():
                return True
        return False

    def _is_stepped(self, name: str) -> bool:
        return self.kind != "steps" and stem(name) != name

    def _is_within(self, name: str) -> bool:
        plates = {each.name for each in self.probe.every[name]["cond_indep_stack"]}
        return set(self.names) <= plates and not self.probe.is_computed(name)  # whose value ignores its plates

    def _leading(self, name: str, values: np.ndarray, moved: np.ndarray) -> np.ndarray | None:
        """A site's `values` with this axis first, if it lies along it. `moved` is where the last element reaches."""
        site = self.probe.every[name]
        if self.kind == "plates" and self._is_within(name):
            others = frozenset(each.name for each in plates_of(site)) - set(self.names)
            dims = self._dims(site, len(site["fn"].batch_shape))
            if others and (self.probe.is_latent(name) or others not in self.probe.latent_plates):
                return None
            return np.moveaxis(values, dims, range(len(dims))) if max(dims) < values.ndim else None
        if self.kind == "steps" and name in self.members:
            return values
        if self.kind == "dimension" and name in self.members:
            return np.moveaxis(values, self.dim, 0) if self.dim < values.ndim else None
        for dim, size in enumerate(values.shape if len(self.shape) == 1 else ()):
            is_near = size == self.shape[0] or (self.shape[0] > 3 and abs(size - self.shape[0]) == 1)
            along = np.moveaxis(moved, dim, 0)
            if is_near and along[-1].any() and not along[:-1].any():
                return np.moveaxis(values, dim, 0)
        return None

    def _dims(self, site: Site, batch_dims: int) -> list[int]:
        dims = {each.name: batch_dims + each.dim for each in plates_of(site)}
        return [dims[name] for name in self.names if name in dims]

    def _run(self, changed: slice | None = None) -> dict[str, tuple[str, np.ndarray]]:
        """By parameter, its site and values. The elements are all like the first, but for the `changed` ones."""
        members, runs = set(self.members), defaultdict(list)
        for member in self.members:
            runs[stem(member)].append(member)

        def edit(site: Site, value: Tensor) -> Tensor:
            name = site["name"]
            if self.kind == "steps":
                steps = runs[stem(name)] if name in members else []
                first = self.probe.sites[steps[0]]["value"] if steps else value
                if not steps or first.shape != value.shape:
                    return value
                is_changed = changed is not None and name in steps[changed]
                return _another(site, first, [self.probe.sites[s]["value"] for s in steps]) if is_changed else first
            if name not in members:
                return value
            dims = self._dims(site, value.ndim - site["fn"].event_dim) if self.kind == "plates" else [self.dim]
            first = value[tuple(slice(1 if dim in dims else None) for dim in range(value.ndim))]
            level = first.expand(value.shape).clone()
            if changed is not None:
                where = tuple(changed if dim in dims else slice(None) for dim in range(value.ndim))
                level[where] = _another(site, first, [value[where], value.flip(dims)[where]])
            return level

        found = self.probe.parameters(edit)
        if self.kind == "steps":
            return self._stacked(found)
        return {f"{name} {key}": (name, each) for name, site in found.items() for key, each in site.items()}

    def _stacked(self, found: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, tuple[str, np.ndarray]]:
        """The steps' parameters end to end, of sites that have no more elements a step than the latents have."""
        most = max(self.probe.sites[name]["value"].numel() for name in self.members)
        runs: dict[str, list[tuple[str, np.ndarray]]] = defaultdict(list)
        for name, site in found.items():
            for key, each in site.items() if stem(name) != name else ():
                if 0 < each.size <= most:
                    runs[f"{stem(name)} {key}"].append((name, projected(each, 0) if most == 1 else each.flat[0]))
        return {key: (run[0][0], np.array([each for _, each in run])) for key, run in runs.items()}


def _another(site: Site, value: Tensor, others: list[Tensor]) -> Tensor:
    """A value in the site's support that differs from `value`."""
    fn = unwrapped(site["fn"])
    if fn.has_enumerate_support and not fn.event_shape:
        low, high = (each.flatten()[0].to(value) for each in fn.enumerate_support(expand=False)[[0, -1]])
        return torch.where(value == low, high, low)
    other = next((each for each in others if each.shape == value.shape and not torch.equal(each, value)), None)
    if other is not None or free_dims(site) < value.ndim:
        return value if other is None else other
    return value + 1 if fn.support.is_discrete else torch.where(value == 0, 0.01, 0.99 * value)


def _differs(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (one != other) & (one == one) if one.shape == other.shape else np.ones(one.shape, bool)


def axes(probe: Probe) -> Iterator[Axis]:
    """Each set of plates that holds latents, each dimension of a latent with no plate, and each run of steps."""
    plated: dict[tuple[str, ...], Axis] = {}
    stepped: dict[str, list[str]] = defaultdict(list)
    for name in probe.latents:
        site = probe.sites[name]
        if plates := plates_of(site):
            names, shape = tuple(each.name for each in plates), tuple(each.size for each in plates)
            plated.setdefault(names, Axis(probe, names, [], shape, "plates")).members.append(name)
        if stem(name) != name:
            loops = [each.name for each in site["cond_indep_stack"] if not each.vectorized]
            stepped[loops[0] if loops else stem(name)].append(name)
    for label, members in stepped.items():
        count = sum(stem(each) == stem(members[0]) for each in members)
        yield Axis(probe, (label,), members, (count,), "steps")
    yield from plated.values()
    alike = [each for each in stepped.values() if len({probe.sites[name]["fn"].shape() for name in each}) == 1]
    in_runs = {name for members in alike if len(members) > 2 for name in members}  # too many to probe one by one
    for name in probe.latents:
        site = probe.sites[name]
        if name not in in_runs and not plates_of(site):
            whole = Axis(probe, (name,), [name], (), "dimension")
            sizes = site["fn"].shape()[: free_dims(site)]
            yield from (replace(whole, shape=(size,), dim=dim) for dim, size in enumerate(sizes))
