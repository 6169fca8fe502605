"""Decisions, each a function of a fit."""
