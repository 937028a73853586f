"""Importing a client in a new interpreter."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.harness import Timed

PEERS = {
    "openai": "from openai import AsyncOpenAI",
    "websockets": "from websockets.asyncio.client import connect",
}


def imported(statement, cache):
    # As after an install, every contender has its bytecode.
    env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return Timed(float(subprocess.check_output([sys.executable, "-c", code], env=env)), None)


def run(bench):
    with tempfile.TemporaryDirectory() as cache:
        imported("; ".join([*PEERS.values(), "from jac_bindings.threads import *"]), cache)
        imported("from jac_bindings.asyncio import *", cache)
        compare(bench, cache)


def compare(bench, cache):
    for runtime, name in [("asyncio", "connect"), ("asyncio", "Responses"), ("threads", "connect")]:
        statements = {"ours": f"from jac_bindings.{runtime} import {name}", **PEERS}
        bench.compare(
            f"{name} on {runtime}",
            {who: partial(imported, statement, cache) for who, statement in statements.items()},
            amount=1,
            unit="imports",
            expected=None,
        )
