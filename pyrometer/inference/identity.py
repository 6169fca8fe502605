"""Which of a call's latents are the fitted ones, which are new, and where that cannot be told."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pyrometer.errors import InputError, unknown
from pyrometer.inference.probing import Probe, free_dims, plates_of, stem
from pyrometer.inference.roster import Axis, Elements, Roster, axes, checksums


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
    for axis in axes(probe):
        is_same = set(axis.names) <= set(settled.same)
        members = [name for name in axis.members if name not in inferred and not is_named(name, settled.same)]
        if is_same or set(members) <= fresh:
            continue
        try:
            if _is_new(axis, roster, counts_targets):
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


def _is_new(axis: Axis, roster: Roster | None, counts_targets: Callable[[], bool]) -> bool:
    old = roster.elements.get(axis.key) if roster else None
    if old and old.shape == axis.shape and not old.inputs and old.role != "rows":
        return False
    now, values = axis.described()
    if roster is None or old is None:
        return _is_new_by_shape(axis, now, values)
    if old.role == "coefficients" and old.shape != now.shape:
        raise Doubt(_resized(axis))
    is_fewer = any(new < size for new, size in zip(now.shape, old.shape, strict=True))
    compared = {key: digest for key, digest in old.inputs.items() if key in values}
    changed = [key for key, digest in compared.items() if not digest.in_place(values[key]).all()]
    if old.role != "rows" or (now.role != "rows" and now.shape[0] > 1 and not compared.keys() & set(changed)):
        if changed:
            raise Doubt("their own inputs have changed")
        if is_fewer and old.role == "groups":
            raise Doubt(_resized(axis))
        return False
    if old.linked:
        if changed:
            raise Doubt(
                "they depend on one another, as in a series, and these inputs do not start with the fitted ones"
            )
        return False
    if changed:
        return _has_other_rows(old, values, changed, is_fewer)
    distinct = _distinct(old)
    if distinct <= 1 and _has_other_targets(axis, roster) and counts_targets():
        given = {name: axis.probe.sites[name]["given"] for name in roster.observed.keys() & set(axis.probe.given)}
        if is_fewer and any(checksums(data)[1] != roster.observed[name][1] for name, data in given.items()):
            return True
        raise Doubt("they have no inputs to be known by, and come with other observations")
    if is_fewer and distinct < np.prod(old.shape):
        raise Doubt(f"{_resized(axis)}, and no inputs tell them apart")
    return False


def _has_other_rows(old: Elements, values: Mapping[str, np.ndarray], changed: list[str], is_fewer: bool) -> bool:
    """True, unless the rows look like the fitted ones rearranged or edited."""
    if set(changed) <= set(old.shared) and not is_fewer:
        raise Doubt("each has several observations, whose inputs have changed")
    are_told_apart = _distinct(old) > 0.9 * np.prod(old.shape)
    digests = [(old.inputs[key], values[key]) for key in changed]
    if all(digest.is_shuffle(new) or (are_told_apart and digest.anywhere(new).all()) for digest, new in digests):
        raise Doubt("they have the inputs of fitted rows, in other places")
    if all(digest.in_place(new).mean() > (0.5 if are_told_apart else 0.9) for digest, new in digests):
        raise Doubt("most have the fitted inputs, and some do not")
    return True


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


def _is_new_by_shape(axis: Axis, now: Elements, values: Mapping[str, np.ndarray]) -> bool:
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
