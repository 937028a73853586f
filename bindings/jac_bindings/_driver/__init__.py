"""Everything that the runtimes share, written once over `Runtime`."""
