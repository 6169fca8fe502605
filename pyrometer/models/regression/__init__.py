"""The additive regression that `house_prices`, `ctr` and `credit_risk` share."""
