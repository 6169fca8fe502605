"""Sparse regression with far more columns than rows."""
