"""Hands the core's access records to `logging` and to the user's callback."""

import logging
import re
from operator import attrgetter

import attrs

from jac_bindings._driver.runtime.base import Runtime, log
from jac_bindings._driver.work.callbacks import Reports
from jac_proto.access import AccessRecord, OnRecord
from jac_proto.errors import ModelError

access_log = logging.getLogger("jac_proto.access")

_MOST_WAITING = 100_000
_FIELDS = [name for name in attrs.fields_dict(AccessRecord) if name != "kind"]
_values = attrgetter(*_FIELDS)
_PLAIN = re.compile(r"[\w.:@/+-]+")


class Records:
    """Takes records on any thread. The callback gets them in order, outside every lock."""

    def __init__(self, callback: OnRecord | None) -> None:
        self._callback = callback
        self._reports: Reports[AccessRecord] | None = None
        self._behind = False

    def run_on(self, rt: Runtime) -> None:
        """Call the callback on `rt` from now on."""
        if self._callback and not (self._reports and self._reports.rt is rt):
            self._reports = Reports(rt, self._callback, "on_record")

    def admit(self) -> None:
        """Raise ModelError while the callback is so far behind that no more work should begin."""
        if self._reports and self._reports.waiting >= _MOST_WAITING // 2:
            text = "the server is too far behind with its records"
            raise ModelError(text, status=503, code="records_behind", retry_after=1.0)

    def add(self, record: AccessRecord) -> None:
        """Log `record`, and queue it for the callback."""
        if access_log.isEnabledFor(logging.INFO):
            # `info` would search the stack for its caller, which is always the same.
            line, extra = describe(record), {"access": record}
            name, level = access_log.name, logging.INFO
            access_log.handle(access_log.makeRecord(name, level, "", 0, line, (), None, "", extra))
        if reports := self._reports:
            # Strangers can cause refusals, so those give way first.
            most = _MOST_WAITING // 10 if record.kind == "refusal" else _MOST_WAITING
            # Only a model's run counts tokens, and `admit` lets no more of those begin.
            if reports.waiting < most or record.input_tokens or record.output_tokens:
                self._behind = self._behind and reports.waiting > 0
                reports.put(record, on_runtime=False)
            elif not self._behind:
                self._behind = True
                log.error("on_record is %d records behind, and will miss some without tokens", most)


def describe(record: AccessRecord) -> str:
    """One line, such as `turn user=ann outcome=completed`. Odd text is quoted and escaped."""
    words: list[str] = [record.kind]
    for name, value in zip(_FIELDS, _values(record), strict=True):
        if type(value) is float:
            value = round(value, 3)
        if value:
            odd = type(value) is str and not _PLAIN.fullmatch(value)
            words.append(f"{name}={value!r}" if odd else f"{name}={value}")
    return " ".join(words)
