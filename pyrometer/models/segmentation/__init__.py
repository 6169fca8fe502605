"""Foreground and doubt for each pixel, by a Bayesian U-Net."""
