"""Customer segments: a Gaussian mixture with a discrete latent for each customer."""
