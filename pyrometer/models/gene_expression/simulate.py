"""Expression levels in correlated blocks of genes, of which a few drive the trait."""

import numpy as np
import pandas as pd


def expression(
    seed: int = 0, samples: int = 100, genes: int = 5000, active: int = 5, block: int = 50, correlation: float = 0.6
) -> tuple[pd.DataFrame, pd.Series]:
    """A table with the genes and the trait `y`, whose noise has sd 1, and each gene's true coefficient."""
    random = np.random.default_rng(seed)
    shared = random.normal(size=(samples, -(-genes // block))).repeat(block, 1)[:, :genes]
    x = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * random.normal(size=(samples, genes))
    truth = pd.Series(0.0, [f"gene_{number:04d}" for number in range(genes)], name="coefficient")
    effects = random.choice([-1, 1], active) * random.uniform(0.8, 1.6, active)
    truth.iloc[random.choice(genes, active, replace=False)] = effects
    y = pd.Series(x @ truth.to_numpy() + random.normal(size=samples), name="y")
    return pd.concat([y, pd.DataFrame(8 + x, columns=truth.index)], axis=1), truth
