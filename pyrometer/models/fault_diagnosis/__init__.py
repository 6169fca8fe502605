"""Which fault explains the symptoms, by a discrete Bayesian network."""
