"""Fuzz one target in tests/fuzz with atheris.

    pip install atheris
    python -m tests.manual.fuzz sse --seconds 600

An input that fails is saved in the current folder, as crash-*, timeout-* or oom-*.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz import TARGETS


def main():
    parser = argparse.ArgumentParser(description="Fuzz one of our parsers.")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    args = parser.parse_args()
    with atheris.instrument_imports(include=["jac_proto", "jac_bindings"]):
        target = importlib.import_module(f"tests.fuzz.{args.target}")
    corpus = Path(tempfile.mkdtemp(prefix="corpus-"))
    for number, seed in enumerate(target.SEEDS):
        (corpus / str(number)).write_bytes(seed)
    flags = [f"-max_total_time={args.seconds}", "-timeout=20", "-rss_limit_mb=1024"]
    atheris.Setup([sys.argv[0], str(corpus), *flags, "-print_final_stats=1"], target.run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
