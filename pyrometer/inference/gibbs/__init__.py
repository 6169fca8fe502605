"""Gibbs sampling: each group of sites in turn, from its conditional given the rest."""

from pyrometer.inference.gibbs.method import Conditionals, Gibbs

__all__ = ["Conditionals", "Gibbs"]
