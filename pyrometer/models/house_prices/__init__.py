"""House prices: additive regression on log price."""
