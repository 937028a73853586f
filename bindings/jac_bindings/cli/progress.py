"""Shows transfers on stderr, with progress bars if that is a terminal.

This is apart from `terminal.py` so that a command without transfers need not import tqdm.
"""

import sys
from typing import Any

from tqdm import tqdm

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


def say(line: str, stdout: bool = False) -> None:
    """Print a line without breaking the bars."""
    stream = sys.stdout if stdout else sys.stderr
    tqdm.write(one_line(line), file=stream)
    stream.flush()
