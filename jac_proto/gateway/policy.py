"""Turns a model's request into the body of an upstream request.

Three parties have a say, and each wins over the one before: the client, a model that wraps the
upstream, and the operator. What the first two have written must then pass the walls. The items that
an upstream made, and that the gateway adds back from its own history, are not checked.

A Responses request is normally sent on without its strings having been decoded. The decoded fields
of a `ModelRequest` are read only where a wrapping model has changed them, and for a JAC client.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, cast

import attrs
from msgspec import Raw

from jac_proto._support import jsontext
from jac_proto._support.request_ids import TRACEPARENT
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.gateway.conversation import (
    ReadFile,
    as_input,
    attachments_in,
    tagged,
    to_translate,
    upstream_name,
)
from jac_proto.gateway.walls import Allowed, Walls, tool_family
from jac_proto.limits import Limits
from jac_proto.model import Image, ModelRequest
from jac_proto.responses.request import (
    ENCRYPTED_REASONING,
    Resender,
    blames_encrypted_reasoning,
    build_request,
    encode_request,
    is_object,
    message,
    resendable,
    with_encrypted_reasoning,
)
from jac_proto.responses.response import JSONObject, joined_name, member
from jac_proto.responses.server.body import FunctionCallItem, ReasoningItem, UsualItem, UsualTool
from jac_proto.responses.server.source import RequestSource
from jac_proto.responses.server.store import DECLARATIONS, Forwarded, ItemList
from jac_proto.responses.server.writer import OUR_REASONING, is_our_id

_RESERVED_OPTIONS = ("input", "model", "previous_response_id")
_SET_BY_GATEWAY = frozenset({"input", "model", "store", "stream"})
_ITEMS_TO_INSPECT = frozenset({FunctionCallItem, ReasoningItem})
_NOT_FOR_A_SUMMARY = ("tools", "tool_choice", "parallel_tool_calls", "text")
# An upstream refuses a request for a compaction that has any other field.
_OPTIONS_FOR_A_COMPACTION = (
    "instructions",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
)
_FOR_A_COMPACTION = frozenset(
    {*_OPTIONS_FOR_A_COMPACTION, "input", "reasoning", "text", "parallel_tool_calls"}
)
# A response repeats its request. Where the operator has set one of these, it may hold a secret.
_PRIVATE = frozenset(
    {"instructions", "tools", "prompt", "conversation", "metadata"}
    | {"user", "safety_identifier", "prompt_cache_key"}
)


class Plan(NamedTuple):
    """What to send for one request of a model."""

    body: JSONObject
    """The request's JSON. Its values may be msgspec Structs and undecoded `Raw` text."""
    compaction: JSONObject | None
    """The body of a request for the upstream's own compaction, which is tried first."""
    headers: dict[str, str]
    """The client's headers that are allowed, its `traceparent`, and the operator's."""
    url_refusal: ModelError | None
    """The error to raise if the upstream is private, when the request has a URL for it to fetch."""
    private: frozenset[str]
    """The fields of the upstream's response that the client must not see."""
    confidential: bool
    """True if the request holds text that the client must not see, which an error could quote."""
    over_jac: bool
    """True if the client speaks JAC."""
    streamed: bool
    """True if the client streams. One that does not gets the longer `reply_timeout`."""


class Policy:
    """The operator's settings, checked once and applied to each request. See `Gateway`."""

    def __init__(
        self,
        model: str | Sequence[str] | Mapping[str, str],
        options: Mapping[str, Any],
        headers: Mapping[str, str],
        allow: Collection[str],
        limits: Limits,
    ) -> None:
        names = [model] if isinstance(model, str) else model
        self.models = dict(names) if isinstance(names, Mapping) else {n: n for n in names}
        """The upstream's name for each name that clients use."""
        if not self.models or not _are_names([*self.models, *self.models.values()]):
            raise LocalProtocolError("an upstream needs the name of a model, or several")
        if not _are_names(allow := [allow] if isinstance(allow, str) else list(allow)):
            raise LocalProtocolError("allow must be a list of names")
        if ours := [name for name in _RESERVED_OPTIONS if name in options]:
            raise LocalProtocolError(f"the gateway sets `{ours[0]}` itself")
        try:
            self.options: JSONObject = jsontext.parse(jsontext.dumps_exact(dict(options)))
        except ValueError as error:
            raise LocalProtocolError(f"the upstream's options: {error}") from None
        self.limits = limits
        self._headers = {name.lower(): value for name, value in headers.items()}
        self.fixed = frozenset(map(str.casefold, self.options))
        """The names of the fields that the operator sets, case-folded."""
        self.tools = member(self.options, "tools", list)
        self.allowed = Allowed(allow, [member(tool, "type", str) for tool in self.tools])
        # These models have refused to encrypt their reasoning.
        self._cannot_encrypt: set[str] = set()

    def plan(self, request: ModelRequest, read: ReadFile) -> Plan:
        """Return the upstream request for `request`. Raises ModelError if it may not be sent."""
        model, options = self._select(request.model), self.options
        draft = _Draft(self, request)
        fields = draft.finish(read)
        body = {**fields, "store": False, "stream": True, **options, "model": model}
        if self.tools:
            body["tools"] = [*member(fields, "tools", list), *self.tools]
        for name, value in options.items():
            if value is None:
                del body[name]
        compaction = None
        if request.compact:
            if not draft.over_jac:  # A JAC history is plain text, and could not hold its result.
                compaction = {name: fields[name] for name in fields if name in _FOR_A_COMPACTION}
                compaction |= {n: options[n] for n in _OPTIONS_FOR_A_COMPACTION if options.get(n)}
                compaction["model"] = model
            body = {name: value for name, value in body.items() if name not in _NOT_FOR_A_SUMMARY}
            items = jsontext.decoded(body.get("input"))
            items = [message("user", items)] if isinstance(items, str) else items
            body["input"] = [*items, message("user", request.message.text)]
        elif draft.keeps_history and "include" not in options and model not in self._cannot_encrypt:
            asking = {"store": False, "include": member(body, "include", list)}
            body["include"] = with_encrypted_reasoning(asking)["include"]
        wanted = self.allowed.names and (self.allowed.names - {"*"}).intersection(request.headers)
        trace = {TRACEPARENT: request.traceparent} if request.traceparent else {}
        return Plan(
            body,
            compaction,
            {name: request.headers[name] for name in wanted} | trace | self._headers,
            next(iter(draft.walls.url_refusals), None),
            frozenset() if draft.over_jac else _PRIVATE & draft.fixed,
            any(map(options.get, _PRIVATE)) or request.changed("instructions"),
            draft.over_jac,
            draft.streamed,
        )

    def learn(self, planned: JSONObject, answered: JSONObject) -> None:
        """Remember a model that answered only after we stopped asking for encrypted reasoning.

        Later requests to that model do not ask for it. A refusal alone teaches nothing, since a
        client could provoke one.

        Args:
            planned: The body that was sent first.
            answered: The body that the upstream answered.
        """
        if planned.get("include") and "include" not in answered:
            self._cannot_encrypt.add(planned["model"])

    def _select(self, wanted: str | None) -> str:
        if len(self.models) == 1 or not wanted:
            return next(iter(self.models.values()))
        if wanted in self.models:
            return self.models[wanted]
        problem = f"there is no model {wanted[:100]!r}; choose one of: {', '.join(self.models)}"
        raise ModelError(problem, status=404, code="model_not_found", param="model")


class _Draft:
    """The client's part of one upstream request, with a wrapping model's changes."""

    def __init__(self, policy: Policy, request: ModelRequest) -> None:
        self._policy = policy
        self._request = request
        self._resender = Resender(False, policy.limits)
        self.walls = Walls(policy.allowed)
        self.fixed = policy.fixed
        """The fields that the operator or a wrapping model has set. No item may override one."""
        # These are the names of the client's tools that go upstream. None means all of them.
        self._kept_tools: Collection[str] | None = None
        self._takes_tools = bool(policy.tools or "tools" not in policy.options)
        if request.compact or not self._takes_tools:
            self._kept_tools, self.fixed = (), self.fixed | {"tools"}
        self.over_jac = request.over_jac
        self._fields, self._lists = ({}, []) if self.over_jac else _read_raw(request)
        self.streamed = self.over_jac or bool(self._fields.get("stream"))
        # A wrapping model may have set a field to the value that it already had, which shows as no
        # change. So once such a model has copied the request, no item may override a setting that
        # the model saw.
        self._wrapped = isinstance(request.as_read, RequestSource) and not request.unread
        self.keeps_history = self._fields.get("store") is not False
        """True if the gateway keeps the conversation, and False if the client resends it."""

    def finish(self, read: ReadFile) -> JSONObject:
        """Return the fields that go upstream, before the operator's are added.

        Raises ModelError for anything that may not pass the walls.
        """
        policy, fields = self._policy, self._fields
        self._apply_changes()
        said = fields.pop("input", None)
        if self._kept_tools is not None or policy.tools:
            _set_field(fields, "tools", self._client_tools(member(fields, "tools", list)) or None)
        if self._changed("tools") and self._takes_tools and (added := self._added_tools()):
            fields["tools"] = [*member(fields, "tools", list), *added]
        if not (self._kept_tools is None or self._kept_tools or policy.tools or "tools" in fields):
            # The choice could only name a tool that has been removed.
            fields.pop("tool_choice", None)
        taken = _SET_BY_GATEWAY | policy.fixed - {"tools"}
        fields = {name: value for name, value in fields.items() if name.casefold() not in taken}
        if not fields.get("background", True):
            del fields["background"]
        # LiteLLM merges `extra_body` into the request, so it could override a setting too.
        if isinstance(nested := fields.get("extra_body"), dict):
            taken |= self.fixed
            fields["extra_body"] = {n: v for n, v in nested.items() if n.casefold() not in taken}
        fields = self.walls.fields(fields)
        if self._changed("conversation"):
            fields["input"] = self._from_conversation(fields, read)
        elif isinstance(said, str):
            fields["input"] = said
        else:
            fields["input"] = Raw(self._encode_input())
        return fields

    def _changed(self, name: str) -> bool:
        return self.over_jac or self._request.changed(name)

    def _apply_changes(self) -> None:
        """Copy into the fields what a wrapping model has changed, or a JAC client has declared."""
        request, fields = self._request, self._fields
        if self._changed("options"):
            earlier = {} if self.over_jac else request.as_read["options"]
            options = jsontext.parse(encode_request(dict(request.options)))
            changes = {n for n in {*earlier, *options} if earlier.get(n) != options.get(n)}
            for name in changes:
                _set_field(fields, name, options.get(name))
            self.fixed |= changes
        if self._changed("instructions") or request.environment or request.modules:
            _set_field(fields, "instructions", _instructions(request))
            self.fixed |= {"instructions"}
        said = member(fields, "reasoning", dict).get("effort")
        if self._changed("effort") or (self._wrapped and request.effort != said):
            _set_field(fields, "reasoning", _reasoning(request, fields, self.over_jac))
            self.fixed |= {"reasoning"}
        if self._changed("tools"):
            # A tool that the client declared keeps its form, in which its calls must come back.
            theirs = {} if self.over_jac else {t.name: t for t in request.as_read["tools"]}
            if self._kept_tools is None:
                self._kept_tools = {t.name for t in request.tools if theirs.get(t.name) == t}
            self.fixed |= {"tools"}

    # Tools

    def _client_tools(self, tools: list[Any], namespace: str | None = None) -> list[Any]:
        """Return the client's tools, less those that a model dropped or the operator replaces."""
        names, kept = self._kept_tools, []
        restated = () if namespace else set(map(_tool_identity, self._policy.tools))
        for tool in tools:
            kind, name, _ = identity = _tool_identity(tool)
            if identity in restated:
                continue
            if names is None or (
                kind in ("function", "custom") and joined_name(namespace, name) in names
            ):
                kept.append(tool)
            elif kind == "namespace" and namespace is None:
                inner = self._client_tools(member(tool, "tools", list), name)
                kept += [tool | {"tools": inner}] if inner else []
        return kept

    def _added_tools(self) -> list[JSONObject]:
        """Return the tools that a wrapping model has added or changed, as function tools."""
        added = [
            attrs.evolve(tool, name=upstream_name(tool.name))
            for tool in self._request.tools
            if tool.name not in (self._kept_tools or ())
        ]
        return member(build_request(tools=added), "tools", list)

    # Items

    def _encode_input(self) -> bytes:
        """Return the JSON array of all the items as they go upstream.

        A stored conversation is sent with each request, so each of its lists keeps its result.
        """
        # A result can be kept if it depends only on the operator's settings, which is so unless a
        # wrapping model has changed something.
        unchanged = not (self._wrapped or self._request.compact or self._changed("tools"))
        policy = self._policy if unchanged and self.fixed == self._policy.fixed else None
        resender, pieces = self._resender, []
        for items in self._lists:
            kept = items.forwarded
            if kept and kept.settings is policy and kept.dropped_before is resender.dropped:
                resender.dropped = kept.dropped_after
                pieces.append(kept.text)
            else:
                pieces.append(self._encode_list(items, policy))
        return _as_array(list(filter(None, pieces)))

    def _encode_list(self, items: ItemList, policy: Policy | None) -> memoryview:
        """Return one list's items without brackets, and keep them if there is a `policy`."""
        dropped, fetches, given = self._resender.dropped, len(self.walls.url_refusals), items.read()
        passed = self._upstream_items(given, items.start if items.from_client else None)
        text = items.text if passed == given else jsontext.dumps(passed)
        inner = memoryview(text)[1:-1]
        # The store has not counted a second copy against the budget, so a client must not be able
        # to leave one there.
        affordable = text is items.text or not items.from_client
        if policy and affordable and len(self.walls.url_refusals) == fetches:
            items.forwarded = Forwarded(policy, dropped, inner, self._resender.dropped)
        return inner

    def _upstream_items(self, items: Iterable[Any], start: int | None) -> list[Any]:
        """Return `items` as they go upstream.

        Args:
            items: The input items, decoded or as Structs.
            start: The index in the client's `input` of the first item, or None if the items are not
                the client's. Only the client's items have to pass the walls.
        """
        limits, resender, passed = self._policy.limits, self._resender, []
        for index, item in enumerate(items, start or 0):
            if isinstance(item, UsualItem):
                # Most items are recognised here, which saves a function call for each.
                plain = not item.id and type(item) not in _ITEMS_TO_INSPECT
                if not resender.dropped and (plain or _needs_no_change(item, limits)):
                    passed.append(item)
                    continue
                item = jsontext.decoded(item)
            if start is not None:
                item = self._without_overrides(item)
                item = item and self.walls.item(item, f"input[{index}]")
            if item := item and resender.item(_without_local_ids(item)):
                passed.append(item)
        return passed

    def _without_overrides(self, item: Any) -> Any:
        """Return `item` without what would override the operator or a wrapping model.

        The result is None if nothing of the item is left.
        """
        kind = member(item, "type", str)
        if kind == "configuration_update":
            fixed = self.fixed.union(self._request.options if self._wrapped else ())
            item = {name: v for name, v in item.items() if name.casefold() not in fixed}
            return item if item.keys() - {"type", "id", "status"} else None
        if kind in DECLARATIONS and "tools" in self.fixed:
            item = item | {"tools": self._client_tools(member(item, "tools", list))}
            # A call that searched for tools needs its output, even an empty one.
            return item if item["tools"] or kind == "tool_search_output" else None
        return item

    def _from_conversation(self, fields: JSONObject, read: ReadFile) -> list[Any]:
        """Return the `input` for a JAC client, or for a conversation that a model has replaced."""
        request, policy = self._request, self._policy
        objection = None if self.over_jac else request.objection
        if objection and str(objection.param).startswith(("input", "previous_response_id")):
            # `conversation` could not represent some of the input, which would be lost silently.
            raise objection
        conversation = to_translate(request)
        for part in attachments_in(conversation):
            if isinstance(part, Image):
                self.walls.url(part.url, "input.image_url", "image_url")
        declared = [
            item
            for items in self._lists
            if items.declares_tools
            for item in items.read()
            if member(item, "type", str) == "additional_tools"
        ]
        declared = self._upstream_items(declared, 0)
        used = len(jsontext.dumps([fields, declared, policy.options, policy.models])) + 100
        items = as_input(conversation, read, policy.limits.max_body_size - used, policy.limits)
        return [*declared, *self._upstream_items(items, None)]


def without_encrypted_reasoning(
    body: JSONObject, error: ModelError, limits: Limits
) -> JSONObject | None:
    """Return `body` without the encrypted reasoning that `error` objects to.

    The result is None if the error is about something else.
    """
    if error.status != 400:
        return None
    if error.code == "invalid_encrypted_content":  # Another provider has encrypted it.
        items = member(jsontext.decoded(body), "input", list)
        opened = [
            item | {"encrypted_content": None} if item.get("type") == "reasoning" else item
            for item in items
        ]
        sealed = any(old.get("encrypted_content") for old in items if old not in opened)
        return body | {"input": resendable(opened, False, limits)} if sealed else None
    include = member(body, "include", list)
    rest = [extra for extra in include if extra != ENCRYPTED_REASONING]
    if not blames_encrypted_reasoning(error.param, str(error)) or rest == include:
        return None
    return {n: v for n, v in (body | {"include": rest}).items() if v or n != "include"}


def _read_raw(request: ModelRequest) -> tuple[JSONObject, list[ItemList]]:
    """Return the fields and the input items of `request.raw`."""
    source = request.as_read if isinstance(request.as_read, RequestSource) else None
    if source and not request.changed("raw"):
        return dict(source.fields), source.lists
    fields = jsontext.parse(encode_request(request.raw or {}))
    items = fields.pop("input") if isinstance(fields.get("input"), list) else []
    # A model has replaced `raw`. Items that are still just as an upstream made them stay trusted.
    trusted = {
        jsontext.dumps(item)
        for each in (source.lists if source else ())
        if not each.from_client
        for item in each.read()
    }
    lists, start = [], 0
    for from_client, group in groupby(items, lambda item: jsontext.dumps(item) not in trusted):
        lists.append(ItemList(run := list(group), from_client, start))
        start += len(run)
    return fields, lists


def _as_array(pieces: list[memoryview]) -> bytes:
    """Join the insides of JSON arrays into one array. They may be large, so copy at most once."""
    if len(pieces) == 1:
        return cast(bytes, pieces[0].obj)
    parts: list[bytes | memoryview] = [b","] * (2 * len(pieces) - 1)
    parts[::2] = pieces
    return b"".join([b"[", *parts, b"]"])


def _needs_no_change(item: Any, limits: Limits) -> bool:
    """True if an item that was decoded as a Struct can go upstream as it is."""
    if item.id and (is_our_id(item.id) or item.id == getattr(item, "call_id", None)):
        return False
    if type(item) is FunctionCallItem:
        return is_object(item.arguments, limits)
    if type(item) is ReasoningItem:
        sealed = item.encrypted_content
        return sealed != OUR_REASONING if sealed else bool(item.content)
    return True


def _without_local_ids(item: JSONObject) -> JSONObject:
    """Return `item` without an id or encrypted content that our own server made up.

    The upstream would not recognise either.
    """
    item_id = item.get("id")
    if item_id and type(item_id) is str and (is_our_id(item_id) or item_id == item.get("call_id")):
        item = {name: value for name, value in item.items() if name != "id"}
    if item.get("encrypted_content") == OUR_REASONING:
        item = {name: value for name, value in item.items() if name != "encrypted_content"}
    return item


def _tool_identity(tool: Any) -> tuple[str, str, str]:
    """Return the type, name and label by which a server tells one tool from another."""
    if type(tool) is UsualTool:
        return "function", tool.name, ""
    kind, name, label = (member(tool, key, str) for key in ("type", "name", "server_label"))
    return "function" if kind == "custom" else tool_family(kind), name, label


def _are_names(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) and value for value in values)


def _set_field(fields: JSONObject, name: str, value: object) -> None:
    """Set a field, or remove it if `value` is None."""
    if value is None:
        fields.pop(name, None)
    else:
        fields[name] = value


def _reasoning(request: ModelRequest, fields: JSONObject, over_jac: bool) -> JSONObject | None:
    if not request.effort:
        return None
    summary = {"summary": "auto"} if over_jac and request.depth and request.shows_thinking else {}
    return {**member(fields, "reasoning", dict), "effort": request.effort, **summary}


def _instructions(request: ModelRequest) -> str | None:
    """Return the instructions with the environment and modules, for which the API has no field."""
    sections = [request.instructions] if request.instructions else []
    if request.environment:
        sections.append(tagged("environment", jsontext.dumps(dict(request.environment)).decode()))
    for module in request.modules:
        sections.append(
            tagged("module", module.content, name=module.name, language=module.language)
        )
    return "\n\n".join(sections) or None
