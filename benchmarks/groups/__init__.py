"""One module for each group. Its `run(bench)` takes the measurements."""
