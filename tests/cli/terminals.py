"""Runs the command on a terminal of its own."""

import contextlib
import os
import select
import subprocess
import sys

import pytest

from tests.commands import COMMAND, environment

# Opening its terminal by name makes it the controlling one, which turns ^C into a signal.
_ATTACH = "import os, sys; open(os.ttyname(0)).close(); os.execvp(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, process, fd):
        self.process, self.fd = process, fd
        self.screen, self._read_to = b"", 0

    def type(self, text):
        """Write `text`, and meanwhile read its echo, which would otherwise fill the terminal."""
        data = text.encode()
        while data:
            readable, writable, _ = select.select([self.fd], [self.fd], [], 30)
            if readable:
                self.screen += os.read(self.fd, 65536)
            else:
                assert writable, self.screen[-2000:]
                data = data[os.write(self.fd, data[:1024]) :]

    def expect(self, text, timeout=30):
        """Wait for `text`, and return what came before it."""
        while (found := self.screen.find(text.encode(), self._read_to)) < 0:
            assert select.select([self.fd], [], [], timeout)[0], self.screen[-2000:]
            self.screen += os.read(self.fd, 65536)
        before, self._read_to = self.screen[self._read_to : found], found + len(text.encode())
        return before.decode(errors="replace")

    def interrupt_prompt(self, text):
        """CPython overlooks a signal that comes just before `input` reads, so press again."""
        self.type("\x03")
        try:
            self.expect(text, timeout=3)
        except AssertionError:
            self.type("\x03")
            self.expect(text)


def terminal(*words, **env):
    return on_terminal([*COMMAND, *map(str, words)], environment(**{"TERM": "dumb", **env}))


@contextlib.contextmanager
def on_terminal(arguments, env):
    termios = pytest.importorskip("termios", reason="needs a POSIX terminal")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with subprocess.Popen(
        [sys.executable, "-c", _ATTACH, *arguments],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=env,
        start_new_session=True,
    ) as process:
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
