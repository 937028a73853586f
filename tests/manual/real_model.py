"""Has a real model answer two turns of `jac-proto ask`: directly, then through the gateway.

It needs a terminal device, so a Unix, and a model server in an environment of its own:

    pip install torch "transformers[serving]" requests pillow
    python -m tests.manual.real_model PATH/TO/bin/transformers

The second question can be answered only from the first turn.
"""

import argparse
import contextlib
import os
import pty
import socket
import subprocess
import sys
import tempfile
import time

COMMAND = [sys.executable, "-m", "jac_bindings.cli"]
# Closed questions, since a small model rambles on after an open one.
QUESTIONS = ["My name is Rexford. What is the capital of France?", "What is my name?"]
REMEMBERED = "Rexford"


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def model_server(program, model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--device", "cpu", "--dtype", "float32"]
    with tempfile.TemporaryFile("w+") as log, running(command, stdout=log, stderr=log) as server:
        while server.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.5)
        else:
            log.seek(0)
            sys.exit(f"the model server did not start:\n{log.read()}")
        yield f"http://127.0.0.1:{port}"


def converse(*arguments):
    """Types each question at the prompt of `ask`, and tells whether the last answer remembers."""
    print("$ jac-proto ask", *arguments, flush=True)
    keyboard, terminal = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with running([*COMMAND, "ask", *arguments], stdin=terminal, **pipes) as ask:
        until_prompt(ask)
        for question in QUESTIONS:
            os.write(keyboard, f"{question}\n".encode())
            reply = until_prompt(ask)
            print(f"> {question}\n{reply}", end="", flush=True)
        os.write(keyboard, b"\x04")
        status = ask.wait()
    os.close(keyboard)
    os.close(terminal)
    print()
    return status == 0 and REMEMBERED in reply


def until_prompt(ask):
    shown = ""
    while not f"\n{shown}".endswith("\n> "):
        if not (character := ask.stdout.read(1)):
            sys.exit(f"ask ended early:\n{shown}")
        shown += character
    return shown.removesuffix("> ")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("transformers", help="the path of the `transformers` command")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    os.environ["JAC_API_KEY"] = "a-key-for-this-run"
    os.environ.pop("JAC_UPSTREAM_KEY", None)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # More threads crawl on a busy machine.

    with model_server(args.transformers, args.model) as upstream:
        passed = {"directly": converse(upstream, "--model", args.model)}
        serve = ["serve", "--port", "0", "--upstream", upstream, "--model", args.model]
        print("$ jac-proto", *serve)
        with running([*COMMAND, *serve], stdout=subprocess.PIPE) as gateway:
            print(line := gateway.stdout.readline(), end="")
            passed["over JAC"] = converse(line.split()[-1].replace("http", "ws", 1))
    for way, remembered in passed.items():
        print(f"{way}: {'the second turn remembers the first' if remembered else 'FAILED'}")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
