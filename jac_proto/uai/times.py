"""RFC 3339 times, and seconds since 1970."""

import re
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_rfc3339 = re.compile(
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:[0-5]\d)", re.ASCII | re.IGNORECASE
).fullmatch


def parse_time(text: str) -> float:
    """Seconds since 1970. Raises ValueError, also for a time that names no zone."""
    try:
        if _rfc3339(text):
            return datetime.fromisoformat(text.upper()).timestamp()
    except ValueError:
        pass
    raise ValueError("expected a time with a zone, such as 2026-04-22T16:00:00Z")


def format_time(seconds: float) -> str:
    """The time in UTC, to the millisecond where that is needed."""
    moment = _EPOCH + timedelta(seconds=seconds)
    return moment.isoformat(timespec="milliseconds")[:-6].removesuffix(".000") + "Z"
