"""Each module has `run(data)`, which must never raise, and `SEEDS` to start from."""

import pkgutil

TARGETS = [name for _, name, _ in pkgutil.iter_modules(__path__) if not name.startswith("test_")]
