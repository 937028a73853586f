"""The forms of a Responses request that a model may ask for, each worked out on first use.

A gateway needs only the request's JSON, which it sends on undecoded. A plain model needs the
conversation and the tools. So the server checks a request at once, and leaves the rest to this.
Whatever a request's check has let through can be read here, but for a limit that is only found to
be exceeded now. That raises ModelError, which refuses the request as the check would have.
"""

from collections import deque
from typing import Any

from jac_proto._support import jsontext
from jac_proto._support.budget import Budget, Hold
from jac_proto._transport.http.admission import headers_for_model
from jac_proto._transport.http.exchange import Headers
from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Item, Memo, weigh
from jac_proto.model.request import NOT_OPTIONS
from jac_proto.model.summary import NOT_FOR_A_SUMMARY, PROMPT
from jac_proto.responses.response import JSONObject, member
from jac_proto.responses.server.body import invalid_json
from jac_proto.responses.server.fields import BadField, Unusable, depth_of, required
from jac_proto.responses.server.items import InputReader
from jac_proto.responses.server.steps import Steps, over_limit
from jac_proto.responses.server.store import DECLARATIONS, ItemList
from jac_proto.responses.server.toolset import Toolset

_PART_SIZE = 3 * ITEM_SIZE  # A decoded part is an object, its type and its text.


class RequestSource:
    """The `jac_proto.model.Source` of one request of `user`.

    `fields` are the request's own, as `parse_body` gave them, without `previous_response_id` or an
    `input` that is in `lists`. `lists` holds the `history`, and then the request's `own` items.

    If `generate` is false, no model answers this request, so it has no objection. A model meets any
    objection later, in the request that continues this one.
    """

    def __init__(
        self,
        fields: JSONObject,
        history: list[ItemList],
        own: list[ItemList],
        headers: Headers,
        user: str,
        budget: Budget,
        limits: Limits,
        *,
        values: int,
        objections: list[BadField],
        compact: bool,
        generate: bool,
    ) -> None:
        self.fields = fields
        self.lists = history + own
        self.own = own
        self.values = values
        """About how many JSON values the request holds, which measures the work of checking it."""
        self.compact = compact
        """True if the model is to be asked for a summary, with no tools."""
        self.objections = objections
        """The fields other than `input` that a plain model cannot honour."""
        self.tool_choice: Any = "auto"
        """The request's `tool_choice`, in the names that a plain model sees."""
        self._generate = generate
        self._headers = headers
        self._user = user
        self._budget = budget
        self._limits = limits
        self._toolset: Toolset | None = None
        self._conversation: tuple[Item, ...] | None = None
        self._left_out: BadField | None = None
        self._reservations: list[Hold] = []
        self._parts_reserved = False
        self._refusals: dict[str, ModelError] = {}

    def __getitem__(self, name: str) -> Any:
        """Return the value of a field of `ModelRequest`. Raises ModelError.

        `raw` and `options` are made anew each time, since a model may change its copy.
        """
        # A refusal is remembered, because a second try would reserve the memory again.
        if name not in self._refusals:
            try:
                return self._read(name)
            except LimitExceeded as error:
                self._refusals[name] = over_limit(error)
            # Raw JSON can fail when it is decoded, as with a number that is too large.
            except ValueError as error:
                self._refusals[name] = invalid_json(error)
        raise self._refusals[name]

    @property
    def toolset(self) -> Toolset:
        """The tools that the request declares, in `tools` and in its input. Raises BadField."""
        if self._toolset is None:
            toolset = Toolset(self._limits)
            toolset.declare(jsontext.decoded(self.fields.get("tools") or []))
            for items in self.lists:
                for index, item in enumerate(items.read() if items.declares_tools else ()):
                    if type(item) is dict and item.get("type") in DECLARATIONS:
                        self._declare(toolset, item, items, index)
            self._toolset = toolset
        return self._toolset

    def new_reader(self) -> InputReader:
        """Return a reader of items, whose memory counts against the user until `release`."""
        return InputReader(self._new_reservation(), self._limits)

    def read_conversation(self) -> Steps[None]:
        """Work out the plain conversation. Raises BadField or LimitExceeded."""
        self._reserve_parts()
        reader, left_out = self.new_reader(), None
        reader.reserve(weigh(self._read("instructions") or ""))
        reader.reserve(sum(map(weigh, self.toolset.specs)))
        for items in self.lists:
            memos = deque(items.memos)
            yield len(items.text)
            for index, item in enumerate([*items.read_plain(), None]):
                while memos and memos[0][0] <= index:
                    reader.keep(Memo(jsontext.parse(memos.popleft()[1])))
                if index < items.count and (error := _try_item(reader, item, items)):
                    left_out = left_out or self._with_position(error, items, index)
                yield 4 * ITEM_SIZE
        if not reader.conversation:
            self.objections.append(Unusable("input", "must hold a message"))
        prompt = [PROMPT] if self.compact else []
        self._left_out, self._conversation = left_out, (*reader.conversation, *prompt)

    def release(self) -> None:
        """Stop counting the memory that reading the request has taken."""
        self._refusals.clear()  # Their tracebacks lead back here, and would keep the request.
        while self._reservations:
            self._reservations.pop().release()

    def _read(self, name: str) -> Any:
        fields = self.fields
        match name:
            case "conversation":
                if self._conversation is None:
                    deque(self.read_conversation(), maxlen=0)
                return self._conversation
            case "objection" if self._generate:
                try:
                    self["conversation"]
                except ModelError as error:
                    return error
                return self._left_out or next(iter(self.objections), None)
            case "instructions":
                return jsontext.decoded(fields.get("instructions"))
            case "tools":
                return () if self.compact else self.toolset.specs
            case "effort":
                return self._effort()
            case "depth":
                return depth_of(self._effort())
            case "options":
                return self._options()
            case "headers":
                return headers_for_model(self._headers)
            case "raw":
                self._reserve_parts()
                raw = jsontext.decoded(fields)
                raw.setdefault("input", [item for each in self.lists for item in each.decoded()])
                return raw
        return None

    def _effort(self) -> str | None:
        """The effort in the client's last `configuration_update`, or else in `reasoning`."""
        for items in reversed(self.lists):
            if items.from_client and b'"configuration_update"' in items.text:
                for item in reversed(items.read()):
                    is_update = member(item, "type", str) == "configuration_update"
                    if is_update and (effort := member(item.get("reasoning"), "effort", str)):
                        return effort
        return member(self.fields.get("reasoning"), "effort", str) or None

    def _options(self) -> JSONObject:
        fields = self.fields
        unwanted = NOT_OPTIONS.union(NOT_FOR_A_SUMMARY) if self.compact else NOT_OPTIONS
        options = {n: v for n, v in fields.items() if n not in unwanted and v is not None}
        if "tool_choice" in options and not self.objections:
            options["tool_choice"] = self.tool_choice
        if self.compact or fields.get("store") is False:
            # The wish to store nothing binds the model too, and any server behind it.
            options["store"] = False
        copy: JSONObject = jsontext.decoded(options)
        return copy

    def _declare(self, toolset: Toolset, item: JSONObject, items: ItemList, index: int) -> None:
        try:
            toolset.declare(required(item, "tools", list))
        except BadField as error:
            if items.from_client:
                raise self._with_position(error, items, index) from None

    def _with_position(self, error: BadField, items: ItemList, index: int) -> BadField:
        """Return `error` with the item's position in the request added to its `param`."""
        if items in self.own:
            return error.inside(f"input[{items.start + index}]")
        return Unusable("previous_response_id", f"holds an item whose {error}", "unsupported_value")

    def _reserve_parts(self) -> None:
        """Reserve memory for decoding the parts of items. The request covers only the items."""
        if not self._parts_reserved:
            # Parts are counted by their `type` keys, since counting every value would take ten
            # times as long.
            parts = sum([max(0, each.text.count(b'"type":') - each.count) for each in self.lists])
            self._new_reservation().resize(_PART_SIZE * parts)
            self._parts_reserved = True

    def _new_reservation(self) -> Hold:
        # Each use gets a reservation of its own. A model's thread may read the request while the
        # server changes the request's reservation.
        self._reservations.append(reservation := Hold(self._budget, self._user))
        return reservation


def _try_item(reader: InputReader, item: Any, items: ItemList) -> BadField | None:
    """Read an item, and return any objection. An item that a model made is never objected to."""
    try:
        objection: BadField | None = reader.read(item)
    except BadField as error:
        objection = error
    return objection if items.from_client else None
