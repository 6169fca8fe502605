"""Variational inference: the ELBO, Adam, training, and a guide's verdict."""
