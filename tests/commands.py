"""Runs the `jac-proto` command in processes of its own."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

COMMAND = [sys.executable, "-m", "jac_bindings.cli"]
KEY = "command-key"


def environment(**changes):
    """Ours, with the key. None removes a variable."""
    merged = {**os.environ, "JAC_API_KEY": KEY, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def command(*words, stdin=b"", cwd=None, **env):
    """The `status`, `out` and `err` of one run."""
    done = subprocess.run(
        [*COMMAND, *map(str, words)],
        input=stdin,
        capture_output=True,
        cwd=cwd,
        env=environment(**env),
        timeout=100,
    )
    return SimpleNamespace(
        status=done.returncode, out=done.stdout.decode(), err=done.stderr.decode()
    )


@contextlib.contextmanager
def serving(*words, stderr=None, **env):
    """`jac-proto serve` on a free port, with its `process`, `port`, `url` and `ws_url`."""
    with subprocess.Popen(
        [*COMMAND, "serve", "--port", "0", *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=stderr,
        encoding="utf-8",
        env=environment(**env),
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on http"), line
            url = line.split()[-1]
            port = int(url.rpartition(":")[2])
            yield SimpleNamespace(process=process, port=port, url=url, ws_url="ws" + url[4:])
        finally:
            process.terminate()
