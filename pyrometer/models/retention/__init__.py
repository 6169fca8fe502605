"""Retention: a rate from counts, with cohorts partly pooled."""
