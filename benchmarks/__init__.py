"""Our speed beside our peers'. Run `python -m benchmarks --help`."""
