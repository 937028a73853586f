"""Runs the commands under Wine as on a Chinese Windows, whose code page is 936 (GBK).

    python -m tests.manual.wine_gbk PYTHON PREFIX

The folders are those that `tests.manual.wine` has prepared. This also needs Debian's `locales`.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import tempfile
import tty
from functools import partial
from pathlib import Path

from tests.cli.terminals import on_terminal
from tests.manual.wine import environment

TEXT = "三叶虫🦖"  # GBK lacks the last character.
NAME = "化石🦖.txt"


def piped(command, env, *words, stdin=b""):
    done = subprocess.run([*command, *words], input=stdin, capture_output=True, env=env)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def check_pipes(run, url):
    assert run("demo")[0] == 0
    for address in (url, "ws" + url[4:]):
        assert run("ask", address, TEXT + "\r\n!")[:2] == (0, TEXT + "\r\n!\n")
        assert run("ask", address, stdin=TEXT.encode())[:2] == (0, TEXT + "\n")
    status, _, err = run("ask", address, stdin="化石".encode("gbk"))
    assert status == 1 and "stdin is not UTF-8" in err
    assert run("send", address, NAME)[1].endswith(f" {NAME}\n")
    assert run("ask", address, f"/send {NAME}", "--files", "收件", "--trace", "记录")[0] == 0
    assert Path("收件", NAME).read_bytes() == TEXT.encode()
    assert NAME in run("trace", "show", "记录")[1]
    assert json.loads(run("check", address, "--json")[1])["ok"]
    draft = run("uai", "draft", "uai.intent.request.v1")[1].replace("your-subject", TEXT)
    Path("包.json").write_bytes(run("uai", "seal", "-", stdin=draft.encode())[1].encode())
    assert run("uai", "validate", "包.json")[1].startswith("包.json: valid")
    assert "没有🦖" in run("send", address, "没有🦖")[2]


def check_console(console, url):
    for address in (url, "ws" + url[4:]):
        with console("ask", address) as user:
            user.expect(">")
            tty.setraw(user.fd)  # Wine does this too, but a moment after the prompt.
            user.type("化石\r")
            user.expect("化石")  # The console shows what is typed, and then comes the answer.
            user.expect("化石")
            user.expect("[tokens")
            user.expect(">")
            user.type("一\r二\r")  # A paste is one question, so both lines come before the usage.
            assert user.expect("[tokens").count("二") >= 2
            user.expect(">")
            user.type("\x1a\r")
            assert user.process.wait(30) == 0
    # Ctrl-C at a prompt is left out: on Wine it makes any `input` fail with an invalid handle.
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        console("ask", f"ws://127.0.0.1:{silent.getsockname()[1]}", "hi") as user,
        silent.accept()[0],
    ):
        user.type("\x03")
        assert user.process.wait(5) == 130
    for words, shown in (
        (["send", address, NAME], "化石"),
        (["trace", "show", "记录"], "化石"),
        (["uai", "convert", "包.json", "--to", "keyed"], "三叶虫"),
        (["uai", "validate", "包.json"], "包.json"),
    ):
        with console(*words) as user:
            user.expect(shown)
            assert user.process.wait(30) == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path)
    parser.add_argument("prefix", type=Path)
    args = parser.parse_args()
    python = ["wine", str(args.python.resolve() / "python.exe")]
    command = [*python, "-m", "jac_bindings.cli"]
    env = environment(args.python.resolve(), args.prefix.resolve())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        subprocess.run(["localedef", "-i", "zh_CN", "-f", "UTF-8", "./zh_CN.UTF-8"], check=True)
        env |= {"LOCPATH": folder, "LANG": "zh_CN.UTF-8", "JAC_API_KEY": os.urandom(8).hex()}
        assert piped(python, env, "-c", "import sys; print(sys.stdout.encoding)")[1] == "gbk\r\n"
        Path(NAME).write_bytes(TEXT.encode())

        def console(*words):
            return on_terminal([*command, *words], env)

        with console("serve", "--port", "0", "--files", "文件", "--store", "库🦖.sqlite") as server:
            server.expect("http://127.0.0.1:")
            url = "http://127.0.0.1:" + server.expect("\n").split()[0]
            check_pipes(partial(piped, command, env), url)
            assert Path("库🦖.sqlite").stat().st_size
            print("Pipes: demo, ask, send, check, trace and uai pass")
            check_console(console, url)
            server.type("\x03")
            assert server.process.wait(30) == 0
            print("Console: serve, ask, send, trace and uai pass, and so does Ctrl-C")


if __name__ == "__main__":
    main()
