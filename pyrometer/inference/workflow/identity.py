"""Which of a call's latents are the fitted ones, which are new, and where that cannot be told."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from pyrometer.errors import InputError, unknown
from pyrometer.inference.workflow.probing import Probe, free_dims, plates_of, stem
from pyrometer.inference.workflow.roster import (
    Argument,
    Axis,
    Elements,
    Roster,
    axes,
    checksums,
    head,
    levels,
    row_counts,
)


@dataclass(frozen=True)
class Settled:
    """The user's word: the arguments of `fit.predictive`."""

    fresh: tuple[str, ...] = ()
    same: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in set(self.fresh) & {*self.same, *self.keep}:
            raise InputError(f"{name!r} cannot be fresh and also {'the same' if name in self.same else 'kept'}.")

    def require_known(self, probe: Probe) -> None:
        known = dict.fromkeys(label for name in probe.sites for label in labels(probe, name))
        for name in (*self.fresh, *self.same):
            if name not in known:
                raise unknown("plate or site", name, known)
        observed = dict.fromkeys(label for name in probe.given for label in _own_labels(name))
        for name in self.keep:
            if name not in observed:
                raise unknown("observed site", name, observed)

    def call(self, **more: Collection[str]) -> str:
        """The call that adds `more` to what has been settled."""
        options = {option: [*names, *more.get(option, ())] for option, names in vars(self).items()}
        listed = ", ".join(f"{option}={names}".replace("'", '"') for option, names in options.items() if names)
        return f"fit.predictive({listed})(...)"


def _own_labels(name: str) -> list[str]:
    """`obs_mask` and reparameterisers add a suffix to the name that the user wrote."""
    written = [name.removesuffix(suffix) for suffix in ("_observed", "_unobserved", "_decentered", "_base")]
    return [name, stem(name), *written]


def labels(probe: Probe, name: str) -> list[str]:
    """The names by which a user can mean a site."""
    return [*(each.name for each in probe.sites[name]["cond_indep_stack"]), *_own_labels(name)]


def is_named(name: str, names: Collection[str]) -> bool:
    return any(label in names for label in _own_labels(name))


class Doubt(Exception):
    """Why the elements could be either the fitted ones or new ones."""


def fresh_latents(
    probe: Probe, roster: Roster | None, settled: Settled, inferred: Collection[str], counts_targets: Callable[[], bool]
) -> set[str]:
    """The latents that are wholly new. The others keep the elements that were fitted, by position or by name.

    inferred: those that an encoder gives. counts_targets: whether the model cannot run without its targets.
    """
    fresh = {name for name in probe.latents if set(labels(probe, name)) & set(settled.fresh)}
    doubts: list[tuple[Axis, Doubt]] = []
    pairs = _pairs(probe, roster) if roster and roster.arguments else []
    for axis in axes(probe):
        is_same = set(axis.names) <= set(settled.same)
        members = [name for name in axis.members if name not in inferred and not is_named(name, settled.same)]
        if is_same or set(members) <= fresh:
            continue
        try:
            if _is_new(axis, roster, pairs, counts_targets):
                within = [name for name in probe.latents if set(axis.names) <= set(labels(probe, name))]
                fresh |= {name for name in within if not is_named(name, settled.same)}
        except Doubt as doubt:
            doubts.append((replace(axis, members=members), doubt))
    for axis, why in doubts:
        if not set(axis.members) <= fresh:
            names = [name for name in axis.names if name not in settled.same]
            raise InputError(
                f"predict cannot tell whether the elements of {' and '.join(map(repr, axis.names))} are the fitted "
                f"ones, as {why}. If they are, in the fitted order, use {settled.call(same=names)}. If they are new, "
                f"use {settled.call(fresh=names[:1])}, which draws {axis.members[0]!r} from the model."
            )
    for name in set(probe.latents) & probe.values.keys() - fresh - set(inferred):
        _require_same_layout(probe, name, settled)
    return fresh - set(inferred)


def _require_same_layout(probe: Probe, name: str, settled: Settled) -> None:
    """Only dimensions whose elements no constraint ties together may change their lengths."""
    site = probe.sites[name]
    old, new, free = probe.values[name].shape, site["fn"].shape(), free_dims(site)
    if len(old) != len(new) or old[free:] != new[free:]:
        raise InputError(
            f"With these arguments {name!r} has shape {tuple(new)}, but it was fitted with {tuple(old)}. Pass the "
            f"same columns and groups as in training, or draw it anew by {settled.call(fresh=[name])}."
        )


@dataclass(frozen=True)
class _Pair:
    """An argument as it was fitted, and as it is now."""

    name: str
    old: Argument
    new: Argument
    array: np.ndarray
    is_other: bool
    is_optional: bool

    def is_along(self, elements: Elements) -> bool:
        return any(abs(size - count) <= 1 for size in self.old.shape for count in elements.shape)


def _pairs(probe: Probe, roster: Roster) -> list[_Pair]:
    arrays, optional = probe.arguments
    return [
        _Pair(name, old, Argument.of(arrays[name]), arrays[name], not old.agrees(arrays[name]), name in optional)
        for name, old in roster.arguments.items()
        if name in arrays and arrays[name].size
    ]


def _is_new(axis: Axis, roster: Roster | None, pairs: list[_Pair], counts_targets: Callable[[], bool]) -> bool:
    """What the model's distributions show, provided that its raw arguments do not say otherwise."""
    old = roster.elements.get(axis.key) if roster else None
    if roster is None or old is None:
        return _is_new_by_shape(axis, axis.described()[0])
    if old.role == "rows":
        return _is_new_row(axis, old, roster, pairs, counts_targets)
    others = [each for each in pairs if each.is_other and each.old.shape]
    if _fills_other_gaps(axis, old, others):
        return True
    if old.shape != axis.shape or old.inputs:
        _require_unchanged(axis, old, _changed(old, axis.described()[1]))
        _require_same_grid(axis, old, pairs)
    _require_same_kernel(axis, old, others)
    if old.role != "coefficients" and len(old.shape) == 1:
        _require_same_groups(axis, old, roster, others)
    return False


def _is_new_row(
    axis: Axis, old: Elements, roster: Roster, pairs: list[_Pair], counts_targets: Callable[[], bool]
) -> bool:
    now, values = axis.described()
    seen = {key: digest for key, digest in old.inputs.items() if key in values}
    if len(seen) < len(old.inputs) or now.role != "rows":
        seen |= {key: digest for key, digest in old.computed.items() if key in values}
    old = replace(old, inputs=seen)
    changed, distinct, is_fewer = _changed(old, values), _distinct(old), _is_fewer(axis, old)
    if changed and old.linked:
        raise Doubt("they depend on one another, as in a series, and these inputs do not start with the fitted ones")
    if changed:
        _require_other_rows(old, values, changed, is_fewer)
        _require_other_arguments(old, pairs)
        return True
    if distinct <= 1 and not old.linked and _has_other_targets(axis, roster) and counts_targets():
        given = {name: axis.probe.sites[name]["given"] for name in roster.observed.keys() & set(axis.probe.given)}
        if is_fewer and any(checksums(data)[1] != roster.observed[name][1] for name, data in given.items()):
            return True
        raise Doubt("they have no inputs to be known by, and come with other observations")
    _require_same_arguments(axis, old, pairs, is_seen=distinct > 1)
    if is_fewer and not old.linked and distinct < np.prod(old.shape):
        raise Doubt(f"{_resized(axis)}, and no inputs tell them apart")
    return False


def _changed(old: Elements, values: Mapping[str, np.ndarray]) -> list[str]:
    return [key for key, digest in old.inputs.items() if key in values and not digest.in_place(values[key]).all()]


def _is_fewer(axis: Axis, old: Elements) -> bool:
    return any(new < size for new, size in zip(axis.shape, old.shape, strict=True))


def _require_unchanged(axis: Axis, old: Elements, changed: list[str]) -> None:
    if changed:
        raise Doubt("their own inputs have changed")
    if (old.role == "coefficients" and old.shape != axis.shape) or (old.role == "groups" and _is_fewer(axis, old)):
        raise Doubt(_resized(axis))


def _fills_other_gaps(axis: Axis, old: Elements, others: list[_Pair]) -> bool:
    """Whether they stand for the missing values of other rows, as in `x[x.isnan()] = imputed`."""
    for each in others:
        if any((old.shape, axis.shape) == ((a,), (b,)) for a, b in zip(each.old.gaps, each.new.gaps, strict=False)):
            if old.shape == axis.shape or each.old.head.anywhere(head(each.array)).mean() > 0.5:
                raise Doubt(f"they are as many as the gaps in {each.name!r}, which has changed")
            return True
    return False


def _require_other_arguments(old: Elements, pairs: list[_Pair]) -> None:
    """A model that rescales its inputs by all the rows makes the fitted ones look new."""
    along = [each for each in pairs if each.is_along(old)]
    arrays = [each for each in along if not each.is_optional] or along or [each for each in pairs if each.old.shape]
    if pairs and not any(each.is_other for each in arrays):
        raise Doubt("the arguments start as they did in the fit, but the model makes other inputs of them")


def _require_same_arguments(axis: Axis, old: Elements, pairs: list[_Pair], is_seen: bool) -> None:
    """is_seen: whether the sites show their inputs. Then rounding, or an optional argument, is no cause to ask."""
    for each in pairs:
        is_harmless = is_seen and (each.is_optional or each.old.head.in_place(head(each.array)).all())
        if each.is_other and each.is_along(old) and not is_harmless:
            raise Doubt(f"{each.name!r} does not start as it did in the fit")
    integers = [each for each in pairs if each.is_other and each.old.sizes != each.old.shape]
    if old.linked and not old.shared and len(integers) > np.not_equal(old.shape, axis.shape).sum():
        raise Doubt(f"{' and '.join(repr(each.name) for each in integers)} changed, so they may start elsewhere")
    if not is_seen:
        _require_same_grid(axis, old, pairs)


def _require_same_grid(axis: Axis, old: Elements, pairs: list[_Pair]) -> None:
    sizes = [(a, b) for each in pairs for a, b in zip(each.old.sizes, each.new.sizes, strict=False) if a > 1]
    for (a, b), (c, d) in combinations(set(sizes), 2):
        if old.shape == (a * c,) and axis.shape == (b * d,) and (a, c) != (b, d):
            raise Doubt("they seem to be a flattened grid, whose sides have changed")


def _require_same_kernel(axis: Axis, old: Elements, others: list[_Pair]) -> None:
    """Only the form of a square matrix tells a Gaussian process, `L @ z`, from a regression, `X @ w`."""
    for each in others:
        for was, now in zip(old.shape, axis.shape, strict=True):
            is_square = each.old.shape[-2:] == (was, was) and each.new.shape[-2:] == (now, now)
            if is_square and was > 1 and each.array.dtype.kind != "U" and (was != now or _is_kernel(each)):
                raise Doubt(f"{each.name!r} has changed, and may be a kernel matrix or its factor at other locations")


def _is_kernel(matrix: _Pair) -> bool:
    """Triangular, symmetric, or an eigenvector root. A diagonal one counts if the fitted one started as a triangle."""
    above, below = np.triu(matrix.array, 1), np.tril(matrix.array, -1).swapaxes(-1, -2)
    if above.any() or below.any():
        gram = matrix.array.swapaxes(-1, -2).astype(float) @ matrix.array
        is_symmetric = np.allclose(above, below, atol=1e-5 * np.abs(above).max())
        is_orthogonal = np.allclose(np.triu(gram, 1), 0, atol=1e-5 * gram.max())
        return not above.any() or not below.any() or is_symmetric or is_orthogonal
    is_zero = matrix.old.head.in_place(np.zeros(matrix.old.head.hashes.shape))
    return is_zero.ndim == 2 and is_zero[0, 1] != is_zero[1, 0]


def _require_same_groups(axis: Axis, old: Elements, roster: Roster, others: list[_Pair]) -> None:
    is_left_out = bool(roster.observed.keys() - axis.probe.sites.keys())
    may_be_rows = old.shape[0] in roster.rows and (is_left_out or axis.shape[0] in row_counts(axis.probe))
    for each in others:
        is_along = each.old.shape[:1] == old.shape and each.new.shape[:1] == axis.shape
        if is_along and not (may_be_rows and _stays_in_its_row(axis.probe, each)):
            raise Doubt(f"their own inputs, {each.name!r}, have changed")
    for each in others:
        if each.old.labels and each.array.ndim == 1 and each.old.labels.hashes.shape[1:] == old.shape != (1,):
            labels, rows = levels(each.array), len(each.array)
            has_same_set, has_same_order = map(all, each.old.labels.in_place(labels))
            is_other = not has_same_set or (not has_same_order and _heeds_order(axis.probe, rows))
            if is_other and labels.shape[1:] == axis.shape and (axis.shape == (1,) or _counts_labels(axis, rows)):
                raise Doubt(f"the model numbers them by the values in {each.name!r}, which have changed")


def _stays_in_its_row(probe: Probe, argument: _Pair) -> bool:
    """Whether a row reads only its own entry of the argument, as in `a[group] + x` but not `(a + u)[group]`."""
    count = len(argument.array)
    with suppress(Exception):  # the model need not run on such rows
        for start, row in ((probe, 0), (probe, -1), (probe.rotated(count), 0)):  # in one, its group is elsewhere
            one, other = start.outputs, start.altered(argument.name, but=row).outputs
            for key, each in one.items():
                at = row if len(each) == count else slice(None)
                if len(each) > 1 and not np.allclose(each[at], other[key][at], rtol=1e-4, atol=1e-6, equal_nan=True):
                    return False
        return True
    return False


def _heeds_order(probe: Probe, rows: int) -> bool:
    """Whether reversing the rows does more than reverse the observed sites, as under `pandas.factorize`."""
    with suppress(Exception):
        turned = probe.with_rows(rows, lambda _: np.arange(rows)[::-1])
        one, other = (each.parameters(lambda _, value: value) for each in (probe, turned))
        return any(
            each.shape[:1] == (rows,) and not np.allclose(each[::-1], other[name][key], rtol=1e-4, equal_nan=True)
            for name in one
            if not probe.is_latent(name) and not probe.is_computed(name)
            for key, each in one[name].items()
        )
    return True


def _counts_labels(axis: Axis, rows: int) -> bool:
    """Whether there are fewer of them when all the rows have the highest label, as under `unique` but not `max`."""
    for count in (rows, 2):

        def highest(array: np.ndarray, count: int = count) -> np.ndarray:
            is_label = array.ndim == 1 and (array.dtype.kind != "f" or (array == array.round()).all())
            return np.full(count, array.argsort()[-1]) if is_label else np.arange(count)

        with suppress(Exception):  # the model need not run on such rows
            if any(
                each.key == axis.key and each.shape < axis.shape for each in axes(axis.probe.with_rows(rows, highest))
            ):
                return True
    return False


def _require_other_rows(old: Elements, values: Mapping[str, np.ndarray], changed: list[str], is_fewer: bool) -> None:
    """They must not look like the fitted ones rearranged or edited."""
    if set(changed) <= set(old.shared) and not is_fewer:
        raise Doubt("each has several observations, whose inputs have changed")
    are_told_apart = _distinct(old) > 0.9 * np.prod(old.shape)
    digests = [(old.inputs[key], values[key]) for key in changed]
    if all(digest.is_shuffle(new) or (are_told_apart and digest.anywhere(new).all()) for digest, new in digests):
        raise Doubt("they have the inputs of fitted rows, in other places")
    if all(digest.in_place(new).mean() > (0.5 if are_told_apart else 0.9) for digest, new in digests):
        raise Doubt("most have the fitted inputs, and some do not")


def _distinct(elements: Elements) -> int:
    """How many different sets of inputs they have."""
    columns = [each.hashes.ravel() for each in elements.inputs.values() if each.hashes.shape == elements.shape]
    return np.unique(columns, axis=1).shape[1] if columns else 1


def _has_other_targets(axis: Axis, roster: Roster) -> bool:
    """Whether the observations are not the fitted ones, nor do they start with them."""
    probe, old = axis.probe, roster.elements[axis.key]
    for name in set(probe.given) & roster.observed.keys() - probe.inputs:
        site = probe.sites[name]
        data = site["given"]
        for plate in plates_of(site) if axis.kind == "plates" else ():
            dim = plate.dim - site["fn"].event_dim
            if plate.name in axis.names and -dim <= data.ndim:
                data = data.narrow(dim, 0, min(data.shape[dim], old.shape[axis.names.index(plate.name)]))
        if checksums(data)[0] != roster.observed[name][0]:
            return True
    return False


def _resized(axis: Axis) -> str:
    name = axis.members[0]
    if axis.kind == "steps" or name not in axis.probe.values:
        return "their number has changed"
    new, old = tuple(axis.probe.sites[name]["fn"].shape()), tuple(axis.probe.values[name].shape)
    return f"{name!r} has shape {new} but was fitted with {old}"


def _is_new_by_shape(axis: Axis, now: Elements) -> bool:
    """For a file of format 1, which has no digests."""
    probe = axis.probe
    fitted = [name for name in axis.members if name in probe.values]
    if not fitted:
        return False
    old, new = probe.values[fitted[0]].numel(), probe.sites[fitted[0]]["value"].numel()
    if now.role != "rows":
        if new != old and (now.role == "coefficients" or (now.role == "groups" and new < old)):
            raise Doubt(_resized(axis))
        return False
    if new < old and not now.linked:
        return True
    raise Doubt("this fit holds no record of the inputs that it was fitted on")
