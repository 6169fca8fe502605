"""pyrometer beside CmdStan, nutpie and NumPyro: `python -m benchmarks.race --help`."""
