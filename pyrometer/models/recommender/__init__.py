"""Ratings by Bayesian matrix factorisation."""
