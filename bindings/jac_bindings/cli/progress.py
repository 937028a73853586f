"""Shows transfers and lost connections on stderr, with progress bars if that is a terminal.

This is apart from `terminal.py` so that a command without transfers need not import tqdm.
"""

import contextlib
import logging
import sys
from collections.abc import Callable
from typing import Any, Self

from tqdm import tqdm

from jac_bindings._driver.runtime.base import log
from jac_bindings.cli.terminal import one_line
from jac_proto.transfer.transfer import FileEvent, FileProgress, FileStarted, Transfer


class Progress:
    """An `on_transfer` callback that keeps a bar for each transfer, and says where one resumed."""

    def __init__(self) -> None:
        self._bars: dict[Transfer, Any] = {}

    def __call__(self, event: FileEvent) -> None:
        """Show one event."""
        transfer = event.transfer
        if isinstance(event, FileProgress):
            if (bar := self._bars.get(transfer)) is not None:
                bar.update(event.offset - bar.n)
            return
        if (bar := self._bars.pop(transfer, None)) is not None:
            bar.close()
        if isinstance(event, FileStarted):
            self._start(transfer, event.offset)

    def _start(self, transfer: Transfer, offset: int) -> None:
        name = one_line(transfer.name)
        if offset:
            say(f"resuming {name} at {offset:,} of {transfer.size:,} bytes")
        if sys.stderr.isatty():
            self._bars[transfer] = tqdm(
                desc=name[:30],
                total=transfer.size,
                initial=offset,
                unit="B",
                unit_scale=True,
                leave=False,
                dynamic_ncols=True,
            )


class Notices(logging.Handler):
    """Inside `with`, gives `show` the library's warnings, and one line for each lost connection.

    The log is the only way to hear of a loss at once. A `Reconnected` event comes when it is over,
    and waiting for one would make an idle session dial a server that may stay down for long.
    """

    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self.reconnecting = False
        """Set at the first attempt, to hide later ones. Clear it when something gets through."""
        self._show = show
        self.addFilter(lambda record: record.name == log.name)

    def __enter__(self) -> Self:
        self._level = log.level
        log.setLevel(logging.INFO)
        log.addHandler(self)
        return self

    def __exit__(self, *error: object) -> None:
        log.removeHandler(self)
        log.setLevel(self._level)

    def emit(self, record: logging.LogRecord) -> None:
        """Show one record."""
        if record.levelno == logging.INFO:
            if self.reconnecting:
                return
            self.reconnecting = True
        with contextlib.suppress(OSError):
            self._show(record.getMessage())


def say(line: str, stdout: bool = False) -> None:
    """Print a line without breaking the bars."""
    stream = sys.stdout if stdout else sys.stderr
    tqdm.write(one_line(line), file=stream)
    stream.flush()
