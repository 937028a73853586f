"""Hands the core's access records to `logging` and to the user's callback."""

import inspect
import logging
import re
import threading
from collections import deque

import attrs

from jac_bindings._driver.runtime.base import Runtime, log
from jac_proto.access import AccessRecord, OnRecord
from jac_proto.errors import LocalProtocolError
from jac_proto.tools.callables import is_async

access_log = logging.getLogger("jac_proto.access")

_MOST_WAITING = 100_000
_PLAIN = re.compile(r"[\w.:@/+-]+")


class Records:
    """Takes records on any thread. The callback gets them in order, outside every lock."""

    rt: Runtime
    """Where the callback runs. Its `join` waits for the last record."""

    def __init__(self, callback: OnRecord | None, blocking: bool) -> None:
        if blocking and callback and is_async(callback):
            raise LocalProtocolError("an async on_record needs the asyncio or trio binding")
        self._callback = callback
        self._lock = threading.Lock()
        self._waiting: deque[AccessRecord] = deque()
        self._dropped = 0

    def add(self, record: AccessRecord) -> None:
        """Log `record`, and queue it for the callback."""
        if access_log.isEnabledFor(logging.INFO):
            access_log.info("%s", describe(record), extra={"access": record})
        if self._callback:
            with self._lock:
                if len(self._waiting) >= _MOST_WAITING:
                    self._dropped += 1
                    return
                self._waiting.append(record)
                if len(self._waiting) > 1:
                    return
            self.rt.call_soon(lambda: self.rt.spawn(self._deliver))

    async def _deliver(self) -> None:
        assert self._callback
        more = True
        while more:
            try:
                if inspect.isawaitable(result := self._callback(self._waiting[0])):
                    await result
            except Exception:
                log.exception("on_record failed")
            with self._lock:
                self._waiting.popleft()
                more, dropped, self._dropped = bool(self._waiting), self._dropped, 0
            if dropped:
                log.error("on_record is too slow, and has missed %d records", dropped)


def describe(record: AccessRecord) -> str:
    """One line, such as `turn user=ann outcome=completed`. Odd text is quoted and escaped."""
    fields = attrs.asdict(record) | {"seconds": round(record.seconds, 3)}
    words = [str(fields.pop("kind"))]
    for name, value in fields.items():
        if value:
            words.append(f"{name}={value if _PLAIN.fullmatch(str(value)) else repr(value)}")
    return " ".join(words)
