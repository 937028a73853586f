"""Importing a client in a new interpreter."""

import subprocess
import sys
from functools import partial

from benchmarks.harness import Timed

PEERS = {
    "openai": "from openai import AsyncOpenAI",
    "websockets": "from websockets.asyncio.client import connect",
}


def imported(statement):
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return Timed(float(subprocess.check_output([sys.executable, "-c", code])), None)


def run(bench):
    for runtime, name in [("asyncio", "connect"), ("asyncio", "Responses"), ("threads", "connect")]:
        statements = {"ours": f"from jac_bindings.{runtime} import {name}", **PEERS}
        bench.compare(
            f"{name} on {runtime}",
            {who: partial(imported, statement) for who, statement in statements.items()},
            amount=1,
            unit="imports",
            expected=None,
            targets={"openai": 4},
        )
