"""Lets `python -m jac_bindings.cli` stand for `jac-proto`."""

from jac_bindings.cli import main

raise SystemExit(main())
