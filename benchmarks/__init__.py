"""Timings of thinstream beside its peers. Run `python -m benchmarks --help`."""
