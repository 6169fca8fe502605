"""Cases drawn from a network, and the built-in network of a cooling loop."""

from pathlib import Path

import numpy as np
import pandas as pd

from pyrometer.data.bif import read_bif
from pyrometer.data.network import Network

SYMPTOMS = ("alarm", "vibration", "pressure", "puddle")


def cooling_loop() -> Network:
    return read_bif(Path(__file__).with_name("cooling.bif"))


def cases(network: Network, count: int, seed: int = 0) -> pd.DataFrame:
    """Independent cases, with a column of state names for each node."""
    random = np.random.default_rng(seed)
    codes: dict[str, np.ndarray] = {}
    for name, node in network.items():
        below = node.table[tuple(codes[parent] for parent in node.parents)].cumsum(-1)[..., :-1]
        codes[name] = (below <= random.random((count, 1))).sum(1)
    return pd.DataFrame({name: np.array(network[name].states)[code] for name, code in codes.items()})


def incident(seed: int = 0) -> dict[str, str]:
    """The true state of every node of the cooling loop, at a moment when its alarm rings."""
    history = cases(cooling_loop(), 1000, seed)
    return history[history["alarm"] == "ringing"].iloc[0].to_dict()
