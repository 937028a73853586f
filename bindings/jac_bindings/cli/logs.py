"""The server's log on stderr: lines for people, or one JSON object on each."""

import json
import logging
from datetime import UTC, datetime

import attrs

from jac_bindings._driver.service.records import access_log
from jac_bindings.cli.terminal import printable

log = logging.getLogger("jac_proto.command")


def start_logging(as_json: bool) -> None:
    """Print access records, the command's own news, and everyone's warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _TextFormatter("%(asctime)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    access_log.setLevel(logging.INFO)
    log.setLevel(logging.INFO)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # An exception may quote a peer, whose text must not pass for a line of its own.
        return "\n    ".join(printable(super().format(record)).splitlines())


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if access := getattr(record, "access", None):
            fields = attrs.asdict(access) | {"seconds": round(access.seconds, 6)}
        else:
            fields = {"kind": record.levelname.lower(), "message": super().format(record)}
        return json.dumps({"time": when, **fields})
