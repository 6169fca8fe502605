"""Discrete latents as a factor graph, found from a Pyro model. `exact` and `gibbs` both build on it."""
