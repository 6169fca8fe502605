"""Approve, decline or send to a person."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betainc

from pyrometer.errors import InputError, Unsupported
from pyrometer.inference.fit import Fit
from pyrometer.models.regression.yes_no import YesNoRegression


def triage(
    fit: Fit, data: Any, cost_default: float = 5.0, cost_decline: float = 1.0, budget: float = 0.1, level: float = 0.9
) -> pd.DataFrame:
    """A decision for each row, from the costs of approving a defaulter and of declining a payer.

    Approval is cheaper where the chance of default is below cost_decline / (cost_default + cost_decline).
    The `budget`, a share of the rows, goes to review: those for whom settling the uncertainty about the
    probability would save the most (the expected value of perfect information; Howard 1966).

    Columns: decision, probability, lower, upper, expected_cost (of the better of approve and decline),
    flip_probability (that the other is the better) and review_value.
    """
    if not isinstance(fit.scenario, YesNoRegression):
        raise Unsupported("triage needs the probability of a yes/no outcome: fit credit_risk or ctr.")
    return decide(fit.predict(data, level), cost_default, cost_decline, budget)


def decide(predicted: pd.DataFrame, cost_default: float, cost_decline: float, budget: float) -> pd.DataFrame:
    """`triage` on predictions. Each probability's posterior is taken as the Beta with its mean and sd."""
    for name, cost in (("cost_default", cost_default), ("cost_decline", cost_decline)):
        if not 0 < cost < np.inf:
            raise InputError(f"{name} must be a number above 0, not {cost!r}.")
    if not 0 <= budget <= 1:
        raise InputError(f"budget is the share of rows to review, from 0 to 1, such as 0.1, not {budget!r}.")
    threshold = cost_decline / (cost_default + cost_decline)
    mean, sd = predicted["mean"].to_numpy(), predicted["epistemic_sd"].to_numpy()
    approve = mean < threshold
    # Mirrored where the decision is to decline, so that a flip is always a small upper tail.
    near, edge = np.where(approve, mean, 1 - mean).clip(1e-12), np.where(approve, threshold, 1 - threshold)
    size = (near * (1 - near) / np.maximum(sd**2, 1e-18) - 1).clip(1e-6, 1e9)
    a, b = near * size, (1 - near) * size
    flip = betainc(b, a, 1 - edge)
    value = (cost_default + cost_decline) * (near * betainc(b, a + 1, 1 - edge) - edge * flip).clip(0)
    decision = np.where(approve, "approve", "decline").astype(object)
    # Far from the threshold the value rounds to 0, and the distance in sds keeps the order.
    order = np.lexsort((np.abs(mean - threshold) / np.maximum(sd, 1e-9), -value))
    decision[order[: int(budget * len(mean) + 1e-9)]] = "review"
    return pd.DataFrame(
        {
            "decision": decision,
            "probability": mean,
            "lower": predicted["lower"].to_numpy(),
            "upper": predicted["upper"].to_numpy(),
            "expected_cost": np.minimum(cost_default * mean, cost_decline * (1 - mean)),
            "flip_probability": flip,
            "review_value": value,
        },
        predicted.index,
    )
