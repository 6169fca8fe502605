"""A volume from noisy projections with a missing wedge."""
