"""Which genes matter."""

import numpy as np
import pandas as pd

from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.fit import Fit
from pyrometer.models.gene_expression.scenario import GeneExpression


def genes(fit: Fit, threshold: float = 0.05) -> pd.DataFrame:
    """The genes, likeliest first, with their `probability` of mattering.

    A gene matters if one sd of it moves the trait by more than `threshold` of the trait's sd. `effect` is
    the change in the trait for one unit of the gene, with its 90% interval from `lower` to `upper`.
    """
    scenario = fit.scenario
    if not isinstance(scenario, GeneExpression) or not scenario.matrix:
        raise Unsupported("genes needs a fit of gene_expression.")
    if not threshold > 0:
        raise InputError(f"threshold must be above 0, such as 0.05, not {threshold!r}.")
    beta = fit.posterior.pooled("beta")
    unit = scenario.scale / scenario.matrix.scale
    lower, upper = np.quantile(beta, [0.05, 0.95], axis=0) * unit
    table = pd.DataFrame(
        {
            "probability": (np.abs(beta) > threshold).mean(0) * (unit > 0),
            "effect": beta.mean(0) * unit,
            "lower": lower,
            "upper": upper,
        },
        pd.Index(scenario.matrix.names, name="gene"),
    )
    return table.iloc[np.lexsort((-np.abs(beta.mean(0)), -table["probability"]))]
