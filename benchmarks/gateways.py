"""Starts each gateway on loopback as its users do, and reads its CPU time. Needs Linux."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import agent
from benchmarks.hosting import KEY, dial

OURS, NGINX, MOCK, PLAIN = "ours", "nginx", "aiohttp", "ours, a plain model"
RUST = {"agentic-api": "agentic-server", "SMG": "smg"}
"""The program of each Rust gateway. `pip install agentic-api smg` gives both."""

_NGINX_CONF = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream behind { server 127.0.0.1:%d; keepalive 64; }
    server {
        listen 127.0.0.1:%d;
        location / {
            proxy_pass http://behind; proxy_buffering off; proxy_request_buffering off;
            proxy_http_version 1.1; proxy_set_header Connection "";
        }
    }
}
"""


class Server(NamedTuple):
    pid: int
    port: int
    home: Path

    def cpu(self):
        """The seconds that its threads have used, including those that have ended."""
        clock = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        return time.clock_gettime(clock.value)


def installed_rust():
    return [name for name, program in RUST.items() if shutil.which(program)]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _command(name, port, behind, home):
    url = f"http://127.0.0.1:{behind}"
    if name in (MOCK, PLAIN):
        host = "host_upstream" if name == MOCK else "host_model"
        return [sys.executable, "-c", f"import {agent.__name__} as m; m.{host}({port})"]
    if name == NGINX:
        Path(home, "nginx.conf").write_text(_NGINX_CONF % (behind, port))
        nginx = shutil.which("nginx", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
        return [nginx or "nginx", "-p", home, "-c", "nginx.conf", "-e", "error.log"]
    if name == OURS:
        words = f"-m jac_bindings.cli serve --port {port} --upstream {url} --model {agent.MODEL}"
        return [sys.executable, *words.split()]
    words = {
        "agentic-api": f"--gateway-host 127.0.0.1 --gateway-port {port} --llm-api-base {url}",
        "SMG": f"launch --host 127.0.0.1 --port {port} --backend openai --worker-urls {url}"
        f" --prometheus-host 127.0.0.1 --prometheus-port {_free_port()}"
        " --disable-tokenizer-autoload --log-level error",
    }[name]
    return [os.path.abspath(shutil.which(RUST[name])), *words.split()]


@contextlib.contextmanager
def started(name, behind=None):
    """Gives the `Server` of that name, once it listens. A gateway's upstream is at `behind`."""
    with tempfile.TemporaryDirectory() as home, open(Path(home, "output"), "w+") as output:
        # The user's own keys, proxies and telemetry settings must not reach a gateway.
        env = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
        env |= {"HOME": home, "RUST_LOG": "error", "JAC_API_KEY": KEY}
        env["JAC_UPSTREAM_KEY"] = "sk-benchmark-" + "7c1e" * 10
        command = _command(name, port := _free_port(), behind, home)
        folder = home if name in RUST else None
        with subprocess.Popen(command, env=env, cwd=folder, stdout=output, stderr=output) as child:
            try:
                deadline = time.monotonic() + 120
                while not _listens(port):
                    if child.poll() is not None or time.monotonic() > deadline:
                        output.seek(0)
                        raise RuntimeError(f"{name} did not start: {output.read()[-2000:]}")
                    time.sleep(0.02)
                yield Server(child.pid, port, Path(home))
            finally:
                child.kill()


def _listens(port):
    with contextlib.suppress(ConnectionError), dial(port):
        return True
    return False
