"""Samplers: the loop that they share, warm-up, NUTS, Metropolis and SGLD."""
