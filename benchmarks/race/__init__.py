"""pyrometer beside NumPyro, nutpie and Pyro: `python -m benchmarks.race --help`."""
