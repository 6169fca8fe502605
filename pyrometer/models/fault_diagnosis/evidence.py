"""Questions that a network's own tables answer, before any method runs."""

from collections.abc import Mapping

import numpy as np

from pyrometer.data.network import Network
from pyrometer.errors import InputError, unknown
from pyrometer.inference.discrete.elimination import eliminate, ordering
from pyrometer.inference.discrete.exact import MOST_ENTRIES
from pyrometer.inference.discrete.factors import Factor


def match(kind: str, given: object, known: tuple[str, ...]) -> str:
    """The one of `known` that `given` spells, whatever its case and outer spaces."""
    text = str(given).strip()
    near = [text] if text in known else [name for name in known if name.casefold() == text.casefold()]
    if len(near) != 1:
        raise unknown(kind, given, known)
    return near[0]


def spelled(network: Network, evidence: Mapping[str, object]) -> dict[str, str]:
    """`evidence` in the network's own spelling."""
    if not isinstance(evidence, Mapping):
        raise InputError(f"evidence must map nodes to states, as in {{'alarm': 'ringing'}}, not {evidence!r}.")
    found: dict[str, str] = {}
    for given, value in evidence.items():
        name = match("node", given, tuple(network))
        state = match(f"state of {name}", value, network[name].states)
        if found.setdefault(name, state) != state:
            raise InputError(f"The evidence gives {name} two states, {found[name]} and {state}. Keep one.")
    return found


def eliminable(network: Network, evidence: Mapping[str, str]) -> bool:
    """Whether exact elimination fits in memory."""
    return _plan(network, evidence) is not None


def refuse_impossible(network: Network, evidence: Mapping[str, str]) -> None:
    """Name a smallest part of the evidence that cannot happen."""
    clash = dict(evidence)
    for name in evidence:
        if impossible(network, fewer := {node: state for node, state in clash.items() if node != name}):
            clash = fewer
    raise InputError(
        f"The evidence is impossible: the network gives probability zero to "
        f"{' with '.join(f'{node}={state}' for node, state in clash.items())}. "
        "Check these findings, or the zeros in the network's tables."
    )


def impossible(network: Network, evidence: Mapping[str, str]) -> bool:
    needed = set(evidence)
    for name in reversed(network):  # only the evidence's ancestors bear on its probability
        if name in needed:
            needed.update(network[name].parents)
    ancestors = {name: node for name, node in network.items() if name in needed}
    if all(node.table.all() for node in ancestors.values()) or not (plan := _plan(ancestors, evidence)):
        return False
    return bool(eliminate(*plan)[1][0] == -np.inf)


def _plan(network: Network, evidence: Mapping[str, str]) -> tuple[list[Factor], list[int], np.ndarray] | None:
    number = {name: place for place, name in enumerate(network)}
    sizes = np.array([len(node.states) for node in network.values()])
    state = np.array([[node.states.index(evidence.get(name, node.states[0])) for name, node in network.items()]])
    free = frozenset(place for name, place in number.items() if name not in evidence)
    factors = []
    for name, node in network.items():
        scope = [number[each] for each in (*node.parents, name)]
        with np.errstate(divide="ignore"):
            table = np.log(node.table).transpose(np.argsort(scope))[..., None]
        factors.append(Factor(tuple(sorted(scope)), table).given(free, state))
    order, total = ordering([factor.scope for factor in factors], sorted(free), sizes, MOST_ENTRIES)
    return (factors, order, sizes) if len(order) == len(free) and total <= MOST_ENTRIES else None
