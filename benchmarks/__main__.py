"""Run the benchmark groups and print a table."""

import argparse
import importlib
import json
import os
import pkgutil
import platform
from importlib.metadata import version
from pathlib import Path

from benchmarks import groups
from benchmarks.harness import Bench

PACKAGES = (
    "jac-proto aiohttp httptools httpx httpx-sse msgspec numpy openai picows pydantic rfc8785"
    " starlette trio uvicorn uvloop websockets wsproto"
)


def main():
    known = [module.name for module in pkgutil.iter_modules(groups.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(known))
    parser.add_argument("--quick", action="store_true", help="tiny inputs: checks results only")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each contender")
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose name has TEXT")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(known):
        parser.error(f"no group {', '.join(unknown)}; choose from {', '.join(known)}")

    bench = Bench(args.quick, args.rounds, args.only)
    for bench.group in args.groups or known:
        print(f"\n== {bench.group}", flush=True)
        importlib.import_module(f"benchmarks.groups.{bench.group}").run(bench)
    if args.json:
        report = {
            "python": platform.python_version(),
            "machine": f"{platform.machine()}, {os.cpu_count()} cores",
            "versions": {name: version(name) for name in PACKAGES.split()},
            "rows": bench.rows,
        }
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
