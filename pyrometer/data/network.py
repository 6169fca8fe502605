"""A discrete Bayesian network, as plain names and arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

import numpy as np

from pyrometer.data.records import stored
from pyrometer.errors import InputError


@stored("node")
@dataclass(frozen=True, eq=False)
class Node:
    """`table[i, j, k]` is the probability of state k, given two parents in states i and j."""

    states: tuple[str, ...]
    parents: tuple[str, ...]
    table: np.ndarray


Network = dict[str, Node]  # parents come before their children


def ordered(nodes: Mapping[str, Node]) -> Network:
    """`nodes` with parents first."""
    try:
        order = list(TopologicalSorter({name: node.parents for name, node in nodes.items()}).static_order())
    except CycleError as error:
        raise InputError(f"The network has a cycle: {' -> '.join(error.args[1])}. Remove one of these arcs.") from None
    return {name: nodes[name] for name in order}
