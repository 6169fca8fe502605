"""Where a trace repeats itself.

It is cut at each occurrence of one short run of calls, the anchor. The best anchor leaves the fewest distinct calls,
and cuts where the fewest values are in flight. Steps need not be all alike, nor come in any pattern.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np

from pyrometer.inference.engine.compiler.loops.wiring import Wiring

_FEWEST_STEPS = 6
_FEWEST_SAVED = 60  # calls; shorter stretches are faster unrolled, and soon compiled
_ANCHOR = 4  # calls
_MOST_ANCHORS = 24
_NEAR = 40  # calls; a value that is read so soon could have stayed in a register
_CUT = 0.03  # what a value that crosses a cut costs each time, in calls to compile


def stretches(wiring: Wiring) -> list[np.ndarray]:
    """For each stretch in order, the calls at which its steps begin, and then the one after its last."""
    kinds, crossings = wiring.kinds.copy(), _crossings(wiring)
    anchors = kinds.astype(np.uint64)
    for ahead in range(1, _ANCHOR):
        anchors = anchors * np.uint64(1_000_003) + np.roll(kinds, -ahead).astype(np.uint64)
    found: list[np.ndarray] = []
    while True:
        options = [_cut(kinds, cuts, crossings) for cuts in _candidates(anchors, kinds, crossings)]
        _, best = max(options, key=lambda option: option[0], default=(0, []))
        if not best:
            return sorted((_after_updates(wiring, cuts) for cuts in found), key=lambda cuts: cuts[0])
        for cuts in best:
            kinds[cuts[0] : cuts[-1]] = 0
        found += best


def _crossings(wiring: Wiring) -> np.ndarray:
    """How many short-lived values a cut before each call would send through memory, and two for the cut itself."""
    makers, size = wiring.maker[wiring.reads], len(wiring.calls) + 1
    near = (makers >= 0) & (wiring.readers - makers <= _NEAR)
    opened, closed = (np.bincount(ends[near] + 1, minlength=size) for ends in (makers, wiring.readers))
    return 2 + np.cumsum(opened - closed)


def _candidates(anchors: np.ndarray, kinds: np.ndarray, crossings: np.ndarray) -> Iterator[np.ndarray]:
    """The places of each anchor worth a try: of those that are equally common, the one that cuts the least."""
    free = np.flatnonzero(kinds)
    _, which, counts = np.unique(anchors[free], return_inverse=True, return_counts=True)
    order = np.lexsort((np.bincount(which, crossings[free]), -counts))
    order = order[counts[order] >= _FEWEST_STEPS]
    for anchor in order[np.flatnonzero(np.diff(counts[order], prepend=0))][:_MOST_ANCHORS]:
        yield free[which == anchor]


def _cut(kinds: np.ndarray, cuts: np.ndarray, crossings: np.ndarray) -> tuple[float, list[np.ndarray]]:
    """What cutting at these places would gain, and the stretches that it gives."""
    text, width = kinds.tobytes(), kinds.itemsize
    steps = [text[start:stop] for start, stop in pairwise((cuts * width).tolist())]
    counts, lengths = Counter(steps), np.diff(cuts)
    repeats = np.array([counts[step] > 1 for step in steps])
    fits = np.diff(np.concatenate([[0], np.cumsum(kinds == 0)])[cuts]) == 0
    fits &= lengths <= 2 * lengths[repeats & fits].max(initial=0)  # an odd step may lie among the others
    gain, found, start = 0.0, [], 0
    for is_fit, run in groupby(fits.tolist()):
        first, start = start, start + len(list(run))
        repeated = first + np.flatnonzero(repeats[first:start])
        if is_fit and len(repeated) >= _FEWEST_STEPS:
            low, high = repeated[0], repeated[-1] + 1
            total, distinct = cuts[high] - cuts[low], sum(map(len, set(steps[low:high]))) // width
            if total >= 2 * distinct and total - distinct >= _FEWEST_SAVED:
                gain += max(total - distinct - _CUT * crossings[cuts[low:high]].sum(), 1)
                found.append(cuts[low : high + 1])
    return gain, found


def _after_updates(wiring: Wiring, cuts: np.ndarray) -> np.ndarray:
    """A step makes its updates last, so it must end after any whose result it would go on to read."""
    operands = np.arange(wiring.first[cuts[0]], wiring.first[cuts[-1]])
    makers, readers = wiring.maker[wiring.reads[operands]], wiring.readers[operands]
    in_step = makers >= cuts[np.searchsorted(cuts, readers, "right") - 1]
    return np.union1d(cuts, makers[in_step & wiring.updates[makers] & ~wiring.targets[operands]] + 1)
