"""A Bayesian network: each node is categorical, given the states of its parents."""

from collections.abc import Mapping

import pyro
import pyro.distributions as dist
from pyro.ops.indexing import Vindex
from torch import Tensor


def network(
    parents: Mapping[str, tuple[str, ...]], tables: Mapping[str, Tensor], evidence: Mapping[str, Tensor]
) -> None:
    """`parents` lists each node after its own. A table has an axis for each parent, then one for the node."""
    state: dict[str, Tensor] = {}
    for node, causes in parents.items():
        row = Vindex(tables[node])[(*[state[cause] for cause in causes], slice(None))]
        state[node] = pyro.sample(node, dist.Categorical(logits=row.log()), obs=evidence.get(node))
