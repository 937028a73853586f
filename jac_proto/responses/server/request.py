"""Checks a request for a response, over either transport, and prepares what a model is asked.

Every field is checked here, before the model runs, so that a bad request gets a 400 that names the
field. Building the plain conversation is left to `RequestSource`, because a gateway never needs it.
The exception is a very large conversation, which is built here in slices.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, cast

import attrs

from jac_proto._support import jsontext
from jac_proto._support.access import AccessRecord, OnRecord
from jac_proto._support.budget import Budget, Hold
from jac_proto._support.request_ids import RequestIds
from jac_proto._transport.http.exchange import Headers
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Memo, ModelRequest, Usage, weigh
from jac_proto.model.meter import Meter
from jac_proto.responses.request import ENCRYPTED_REASONING
from jac_proto.responses.response import JSONObject, member
from jac_proto.responses.server.background import BackgroundRun, BackgroundRuns
from jac_proto.responses.server.body import UsualItem, UsualTool, invalid_json
from jac_proto.responses.server.compaction import Compaction, expand_summary, preserved_items
from jac_proto.responses.server.database import Unfinished
from jac_proto.responses.server.fields import BadField, Unusable, optional, read_settings, required
from jac_proto.responses.server.source import RequestSource
from jac_proto.responses.server.steps import Sleep, Steps
from jac_proto.responses.server.storage import Storage, Unavailable
from jac_proto.responses.server.store import ItemList, StoredResponse
from jac_proto.responses.server.toolset import echo_tools
from jac_proto.responses.server.writer import Writer

# Reading more items than this in one piece, when a model asks for them, would stall the server.
_MANY_ITEMS = 5000
_NOT_STORED = {"code": "store_full", "message": "the response was too large to store"}


class Shared(NamedTuple):
    """What all the requests to one site have in common."""

    limits: Limits
    storage: Storage
    background: BackgroundRuns
    budget: Budget
    model_names: tuple[str, ...]
    started_at: int
    wall_time: Callable[[], float]
    random: Callable[[int], bytes]
    on_record: OnRecord | None
    folder: Callable[[str], Any]

    def new_id(self, prefix: str) -> str:
        """Return an id that nobody can guess."""
        return f"{prefix}_{self.random(16).hex()}"


@attrs.define(kw_only=True)
class ParsedRequest:
    """All that a reply needs to know of its request."""

    shared: Shared
    id: str
    reservation: Hold
    """What the request takes of its user's budget, until its answer has been sent."""
    request: ModelRequest
    source: RequestSource
    parent: StoredResponse | None
    settings: JSONObject
    """The keys that every form of the response repeats."""
    stream: bool
    store: bool
    seals_reasoning: bool
    """Whether the client has asked for `encrypted_content` on reasoning items."""
    compaction: Compaction | None
    websocket: bool
    """Whether it came in WebSocket mode, where even an unstored response is remembered."""
    record: StoredResponse | None = None
    """The response as a later request can continue it, once it has ended without failing."""
    stored: bool = False
    """Whether its user can fetch the response."""

    def report(self, outcome: str, usage: Usage, meter: Meter, started_at: float) -> None:
        """Make the access record of the response, which began at the wall time `started_at`."""
        if on_record := self.shared.on_record:
            request, seconds = self.request, max(0.0, self.shared.wall_time() - started_at)
            record = AccessRecord(
                "response", request.user, outcome, seconds, request.model, id=self.id
            )
            record.request_id = request.request_id
            on_record(meter.fill(record, usage, self.shared.model_names))

    def keep(
        self,
        writer: Writer,
        outcome: JSONObject,
        memos: Iterable[tuple[int, Memo]],
        run: BackgroundRun | None,
        now: float,
    ) -> Steps[bool]:
        """Remember a response that has ended, and return whether its user can fetch it."""
        rest: JSONObject = outcome | {"store": True}
        output, status = rest.pop("output"), rest["status"]
        events = run.log.batches if run else None
        fields = b"".join(writer.response(rest)) if self.store else b""
        parent, own, summary = self.parent, self.source.own, None
        # A request that continues a compaction gets the summary in place of the history.
        if compaction := self.compaction:
            parent, own = None, [ItemList(compaction.preserved, True)]
            summary = ItemList(list(map(expand_summary, output)), False)
        self.record = StoredResponse(
            self.id, parent, own, output, memos, fields, summary, status, events
        )
        try:
            self.stored = self.store and (yield from self._store(self.record, run, now))
        except Unavailable:
            return False
        if run and not self.stored:
            # A client that polls can learn of the end only from the store, so it is told there.
            rest |= {"status": "failed", "error": _NOT_STORED, "completed_at": None}
            fields = b"".join(writer.response(rest))
            failure = StoredResponse(self.id, None, [], [], (), fields, None, "failed", [])
            with suppress(Unavailable):
                yield from self._store(failure, run, now)
        return self.stored

    def _store(self, record: StoredResponse, run: BackgroundRun | None, now: float) -> Steps[bool]:
        """Store `record`. A background response has nowhere else to go, so it tries for a while."""
        give_up_at = self.shared.wall_time() + (self.shared.limits.background_lease if run else 0)
        while not (run and run.stop_wanted in ("deleted", "lapsed")):
            try:
                return (yield from self.shared.storage.keep(self.request.user, record, now))
            except Unavailable:
                if not run or self.shared.wall_time() >= give_up_at:
                    raise
            yield Sleep(1.0)
        return False


def find_previous(
    body: JSONObject, user: str, shared: Shared, now: float
) -> Steps[StoredResponse | None]:
    """Return the stored response that `body` continues, if any. Raises ModelError."""
    previous = optional(body, "previous_response_id", str)
    if previous is None:
        return None
    if not (parent := (yield from shared.background.find(user, previous, now))):
        problem = "names no response that this server still has"
        raise BadField("previous_response_id", problem, "previous_response_not_found")
    if isinstance(parent, Unfinished) or parent.status not in ("completed", "incomplete"):
        problem = "names a background response that is still running, has failed or was cancelled"
        raise BadField("previous_response_id", problem)
    return parent


def reserve_history(stored: StoredResponse, reservation: Hold) -> None:
    """Reserve the memory for parsing a stored conversation. Raises OverBudget."""
    reservation.resize(reservation.size + 2 * stored.conversation_size)


def read_request(
    body: JSONObject,
    parent: StoredResponse | None,
    user: str,
    headers: Headers,
    ids: RequestIds,
    shared: Shared,
    reservation: Hold,
    now: float,
    *,
    compact: bool = False,
    websocket: bool = False,
    generate: bool = True,
) -> Steps[ParsedRequest]:
    """Check every field of `body`, which continues `parent`.

    `compact` is true at `/responses/compact`. `generate` is false for a WebSocket request that only
    stores its input, which may then be empty. Raises BadField or LimitExceeded.
    """
    limits, objections = shared.limits, list[BadField]()
    settings = read_settings(body, objections.append)
    stream, store = optional(body, "stream", bool), optional(body, "store", bool) is not False
    if settings["background"] and (websocket or compact or not shared.background.limiter):
        where = "over a WebSocket" if websocket else "here" if compact else "by this server"
        raise BadField("background", f"is not supported {where}", "unsupported_parameter")
    if settings["background"] and not store:
        raise BadField("background", "needs a response that is stored, so `store` cannot be false")
    given = (optional if parent or not generate else required)(body, "input", str, list)
    if type(given) is str and weigh(given) > limits.max_conversation_size:
        raise limits.exceeded("max_conversation_size")  # This comes before the text is copied.
    items = [{"type": "message", "role": "user", "content": given}] if type(given) is str else given
    if by_trigger := member(items and items[-1], "type", str) == "compaction_trigger":
        items = items[:-1]
    if not (items or parent or not generate):
        raise BadField("input", "must not be empty")
    values = reservation.size // ITEM_SIZE
    if parent:
        reserve_history(parent, reservation)

    own = [ItemList(items, True)] if _are_usual(items) else None
    own = own or (yield from _own_items(items or [], user, shared, reservation, now))
    unwanted = ["previous_response_id", "background", *(("store", "stream") if compact else ())]
    if parent or type(given) is not str:
        unwanted.append("input")
    fields = {name: value for name, value in body.items() if name not in unwanted}
    history = parent.history() if parent else []
    source = RequestSource(
        fields,
        history,
        own,
        headers,
        user,
        shared.budget,
        limits,
        values=values,
        objections=objections,
        compact=compact or by_trigger,
        generate=generate,
    )
    try:
        yield from _check_unusual(source, body, limits)
        size = sum([each.size for each in own]) + (parent.conversation_size if parent else 0)
        size += len(settings["instructions"] or "") + len(jsontext.dumps(body.get("tools")))
        # Text may take four times its bytes in memory. If that could exceed the limit, only
        # building the conversation shows whether it does.
        if 4 * size > limits.max_conversation_size or len(items or ()) > _MANY_ITEMS:
            yield from source.read_conversation()
    except ValueError as error:
        raise invalid_json(error) from None
    request = ModelRequest.reading(
        source,
        user=user,
        model=settings["model"],
        environment={},
        modules=(),
        session_id=None,
        request_id=ids.request_id,
        traceparent=ids.traceparent,
        folder=shared.folder(user),
        takes_files=False,
        shows_thinking=settings["reasoning"] is not None and not source.compact,
        compact=source.compact,
    )
    settings["tools"] = echo_tools(body.get("tools") or [])
    settings["tool_choice"] = source.tool_choice
    settings["model"] = settings["model"] or shared.model_names[0]
    settings["created_at"] = int(shared.wall_time())
    return ParsedRequest(
        shared=shared,
        id=shared.new_id("resp"),
        reservation=reservation,
        request=request,
        source=source,
        parent=parent,
        settings=settings,
        stream=websocket or stream is True,
        websocket=websocket,
        store=store,
        seals_reasoning=ENCRYPTED_REASONING in (body.get("include") or ()),
        compaction=Compaction(by_trigger, preserved_items(source.lists))
        if source.compact
        else None,
    )


def _are_usual(items: list[Any] | None) -> bool:
    return bool(items) and all(issubclass(kind, UsualItem) for kind in set(map(type, items or ())))


def _own_items(
    items: list[Any], user: str, shared: Shared, reservation: Hold, now: float
) -> Steps[list[ItemList]]:
    """Return a request's items, with each reference replaced by the stored item that it names.

    Our own summaries become messages.
    """
    runs: list[tuple[list[Any], bool, int]] = []
    room = (limits := shared.limits).max_conversation_size
    # The references are looked up together, since each visit to a database takes long.
    wanted = {item["id"] for item in items if _is_reference(item) and type(item.get("id")) is str}
    found = (yield from shared.storage.find_items(user, wanted, now)) if wanted else {}
    for index, item in enumerate(items):
        from_client = True
        try:
            if not isinstance(item, UsualItem):
                if (item_id := _reference(item)) is not None:
                    text = found.get(item_id) or _stand_in(item_id)
                    reservation.resize(reservation.size + 2 * weigh(text))
                    # References are counted as they are resolved, since a short id can name a large
                    # item many times.
                    room -= weigh(text)
                    item, from_client = jsontext.parse(text), False
                item = expand_summary(item)
        except BadField as error:
            raise error.inside(f"input[{index}]") from None
        if room < 0:
            raise limits.exceeded("max_conversation_size")
        if not (runs and runs[-1][1] == from_client and runs[-1][2] + len(runs[-1][0]) == index):
            runs.append(([], from_client, index))
        runs[-1][0].append(item)
        yield ITEM_SIZE if from_client else len(text)
    return [ItemList(*run) for run in runs]


def _reference(item: Any) -> str | None:
    """Return the id of the stored item that `item` stands for, if it is a reference."""
    kind = optional(item, "type", str)
    if kind == "compaction_trigger":
        raise BadField("type", "may be compaction_trigger only in the last item")
    return cast(str, required(item, "id", str)) if _is_reference(item) else None


def _is_reference(item: Any) -> bool:
    if type(item) is not dict:
        return False
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and item.keys() - {"type"} == {"id"})


def _stand_in(item_id: str) -> bytes:
    """Return an empty item for reasoning that was never stored, which clients do refer to."""
    if item_id.startswith("rs_"):
        return jsontext.dumps({"type": "reasoning", "id": item_id, "summary": []})
    raise BadField("id", "names no item that this server still has", "item_not_found")


def _check_unusual(source: RequestSource, body: JSONObject, limits: Limits) -> Steps[None]:
    """Refuse a wrong item, tool or `tool_choice`. Those that parsed as Structs need no check."""
    tools, choice = optional(body, "tools", list) or [], body.get("tool_choice")
    names = {tool.name for tool in tools if type(tool) is UsualTool}
    declared = any([items.declares_tools for items in source.own])
    usual = len(names) == len(tools) <= limits.max_tools and not declared
    if usual and choice in (None, "auto", "none"):
        source.tool_choice = choice or "auto"
    else:
        toolset = source.toolset
        try:
            source.tool_choice = toolset.read_choice(body)
        except Unusable as error:
            source.objections.append(error)
    if type(body.get("input")) is str or all([items.all_usual for items in source.own]):
        return
    reader = source.new_reader()
    for items in source.own:
        for index, item in enumerate(items.read() if items.from_client else (), items.start):
            if type(item) is dict:
                try:
                    reader.read(item)
                except BadField as error:
                    raise error.inside(f"input[{index}]") from None
                yield 4 * ITEM_SIZE
    source.release()
