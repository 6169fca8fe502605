"""A Pyro model as a log density over one flat unconstrained vector."""
