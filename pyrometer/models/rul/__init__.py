"""Remaining useful life, by a Bayesian Weibull LSTM."""
