"""Checks and scores, on plain arrays."""
