"""What a site needs of a database, and the rows in which it keeps a response there.

A response is one row, with its own items and its parent's id, so a chain grows in step with its
length. Only this module reads and writes the `content` of a row. Its form is part of the stored
format, whose version the database keeps.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

import msgspec

from jac_proto._support import jsontext
from jac_proto.model import Memo
from jac_proto.responses.server.event_log import Batch
from jac_proto.responses.server.store import ItemList, StoredResponse

Stop: TypeAlias = Literal["cancelled", "deleted", "lapsed"]
"""Why a background response must stop. `lapsed` means that its lease has been revoked."""


class Row(NamedTuple):
    """One response in a database."""

    id: str
    parent: str | None
    fields: bytes | None
    """The response's JSON without its output. It is None once its user may not fetch it."""
    content: bytes | None
    """Its items. It is None for a background response that has not ended."""


class Unfinished(NamedTuple):
    """A background response that has not ended."""

    fields: bytes
    """The JSON of the keys that do not depend on how it ends."""
    alive: bool
    """False if its worker has stopped renewing its lease, so that it never will end."""
    batches: Sequence[Batch] = ()
    """Its next events, if they were asked for."""


class Database(Protocol):
    """Keeps responses beyond the process. `jac_bindings.store.database.open_database` makes one.

    Each method blocks, is one transaction, and may be called on any thread. Times are seconds since
    1970. A method raises `StoreError` if it fails.
    """

    def find(
        self, user: str, response_id: str, is_known: Callable[[str], bool], now: float
    ) -> list[Row]:
        """Return a response that `user` may fetch, and then its ancestors until one `is_known`.

        The list is empty if there is no such response. A row that is known needs no `content`.
        """

    def find_items(self, user: str, item_ids: Collection[str], now: float) -> Mapping[str, str]:
        """Return the id of the latest response of `user` that holds each of these output items."""

    def keep(
        self,
        user: str,
        row: Row,
        item_ids: Collection[str],
        ancestor: Callable[[str], Row],
        background: bool,
        now: float,
    ) -> bool:
        """Store a response that has ended, with each `ancestor` that is missing.

        Return False if it is not kept: it does not fit, or it ran in the `background` and has been
        deleted or has lost its lease.
        """

    def delete(self, user: str, response_id: str, now: float) -> bool:
        """Delete a response and every item that no other uses. Return False if there is none."""

    def begin(self, user: str, response_id: str, fields: bytes, lease: float, now: float) -> None:
        """Store a background response that is starting, with a lease until the time `lease`."""

    def renew(
        self, news: Mapping[str, Sequence[Batch]], ids: Collection[str], lease: float
    ) -> Mapping[str, Stop]:
        """Append events to each background response in `news`, and renew its lease.

        Return those of the running responses `ids` that must stop, each with its reason.
        """

    def follow(
        self, user: str, response_id: str, first: int | None, now: float
    ) -> Unfinished | None:
        """Return a background response that has not ended, with its events from number `first`.

        A lease that has run out is revoked here, so that the response cannot end after all.
        """

    def cancel(self, user: str, response_id: str) -> None:
        """Ask the worker of a background response to cancel it."""


class _Items(msgspec.Struct, array_like=True):
    text: bytes
    from_client: bool
    start: int


class _Content(msgspec.Struct):
    input: list[_Items]
    output: bytes
    memos: list[tuple[int, bytes]]
    summary: bytes | None
    status: str
    events: list[Batch] | None


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Content).decode


def as_row(stored: StoredResponse, fetchable: bool) -> Row:
    """Return the row that holds `stored`."""
    content = _Content(
        [_Items(each.text, each.from_client, each.start) for each in stored.input],
        stored.output.text,
        list(stored.output.memos),
        stored.summary.text if stored.summary else None,
        stored.status,
        stored.events,
    )
    parent = stored.parent.id if stored.parent else None
    return Row(stored.id, parent, stored.fields if fetchable else None, _encode(content))


def from_row(row: Row, parent: StoredResponse | None) -> StoredResponse:
    """Return the response in `row`, which continues `parent`. Raises ValueError for damage."""
    content = _decode(row.content or b"")
    return StoredResponse(
        row.id,
        parent,
        [_item_list(each.text, each.from_client, each.start) for each in content.input],
        jsontext.parse(content.output),
        [(index, Memo(jsontext.parse(text))) for index, text in content.memos],
        row.fields or b"",
        None if content.summary is None else _item_list(content.summary, False, 0),
        content.status,
        content.events,
    )


def _item_list(text: bytes, from_client: bool, start: int) -> ItemList:
    return ItemList(jsontext.parse(text), from_client, start, text)
