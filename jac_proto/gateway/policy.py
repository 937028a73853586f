"""Turns a model's request into the body of an upstream request.

Three parties have a say, and each wins over the one before: the client, a model that wraps the
upstream, and the operator. What the first two have written then passes the walls. The items that
an upstream made, and that the gateway adds back from its own history, are not judged.

A Responses request is normally sent without its strings having been decoded. The plain form is
read only for the fields that a wrapping model has changed, and for a JAC client.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import attrs
from msgspec import Raw

from jac_proto._support import jsontext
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
    SEALED,
    Resender,
    blames_sealing,
    build_request,
    encode_request,
    is_object,
    message,
    resendable,
    with_sealed_reasoning,
)
from jac_proto.responses.response import JSONObject, joined_name, member
from jac_proto.responses.server.body import FunctionCallItem, ReasoningItem, UsualItem, UsualTool
from jac_proto.responses.server.source import RequestSource
from jac_proto.responses.server.store import DECLARATIONS, ItemList
from jac_proto.responses.server.writer import OUR_REASONING, is_our_id

_OURS = ("input", "model", "previous_response_id")
_SET_BY_US = frozenset({"input", "model", "store", "stream"})
_INSPECTED = frozenset({FunctionCallItem, ReasoningItem})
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
    """Its values may be Structs and `Raw` text."""
    compaction: JSONObject | None
    """The body of a request for the upstream's own compaction, which is tried first."""
    headers: dict[str, str]
    fetch: ModelError | None
    """The refusal of the first URL that the upstream would fetch."""
    private: frozenset[str]
    """The fields of the upstream's response that the client must not see."""
    confidential: bool
    """The request holds text that the client must not see, and that an error may quote."""
    over_jac: bool
    streamed: bool
    """Whether the client streams. One that does not is owed the longer `reply_timeout`."""


class Policy:
    """The operator's settings, checked. `Gateway` describes them."""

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
        """From the name that clients use to the upstream's."""
        if not self.models or not _are_names([*self.models, *self.models.values()]):
            raise LocalProtocolError("an upstream needs the name of a model, or several")
        if not _are_names(allow := [allow] if isinstance(allow, str) else list(allow)):
            raise LocalProtocolError("allow must be a list of names")
        if ours := [name for name in _OURS if name in options]:
            raise LocalProtocolError(f"the gateway sets `{ours[0]}` itself")
        try:
            self.options: JSONObject = jsontext.parse(jsontext.dumps_exact(dict(options)))
        except ValueError as error:
            raise LocalProtocolError(f"the upstream's options: {error}") from None
        self.limits = limits
        self._headers = {name.lower(): value for name, value in headers.items()}
        self.fixed = frozenset(map(str.casefold, self.options))
        self.tools = member(self.options, "tools", list)
        self.allowed = Allowed(allow, [member(tool, "type", str) for tool in self.tools])
        self._unsealed: set[str] = set()  # The models that have refused to seal their reasoning.

    def plan(self, request: ModelRequest, read: ReadFile) -> Plan:
        """The upstream request for `request`. Raises ModelError."""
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
            compaction = {name: fields[name] for name in fields if name in _FOR_A_COMPACTION}
            compaction |= {n: options[n] for n in _OPTIONS_FOR_A_COMPACTION if options.get(n)}
            compaction["model"] = model
            body = {name: value for name, value in body.items() if name not in _NOT_FOR_A_SUMMARY}
            items = jsontext.decoded(body.get("input"))
            items = [message("user", items)] if isinstance(items, str) else items
            body["input"] = [*items, message("user", request.message.text)]
        elif draft.we_resend and "include" not in options and model not in self._unsealed:
            asking = {"store": False, "include": member(body, "include", list)}
            body["include"] = with_sealed_reasoning(asking)["include"]
        wanted = self.allowed.names and (self.allowed.names - {"*"}).intersection(request.headers)
        return Plan(
            body,
            compaction,
            {name: request.headers[name] for name in wanted} | self._headers,
            next(iter(draft.walls.fetches), None),
            frozenset() if draft.over_jac else _PRIVATE & draft.fixed,
            any(map(options.get, _PRIVATE)) or request.changed("instructions"),
            draft.over_jac,
            draft.streamed,
        )

    def learn(self, planned: JSONObject, answered: JSONObject) -> None:
        """Note which form of a request was answered. A client could provoke a mere refusal."""
        if planned.get("include") and "include" not in answered:
            self._unsealed.add(planned["model"])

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
        """The fields that the operator or a wrapping model has set. No item may restate one."""
        self._kept_tools: Collection[str] | None = None  # By name, once a model has changed them.
        self._takes_tools = bool(policy.tools or "tools" not in policy.options)
        if request.compact or not self._takes_tools:
            self._kept_tools, self.fixed = (), self.fixed | {"tools"}
        self.over_jac = request.over_jac
        self._fields, self._lists = ({}, []) if self.over_jac else _as_sent(request)
        self.streamed = self.over_jac or bool(self._fields.get("stream"))
        # A wrapping model may have set a field to the value that it had, which shows no change. So
        # in a request that such a model has copied, no item may restate a setting that it saw.
        self._wrapped = isinstance(request.as_read, RequestSource) and not request.unread
        self.we_resend = self._fields.get("store") is not False
        """Whether the gateway keeps the history, and not the client."""

    def finish(self, read: ReadFile) -> JSONObject:
        """The fields that go upstream, before the operator's are added. Raises ModelError."""
        policy, fields = self._policy, self._fields
        self._apply_changes()
        said = fields.pop("input", None)
        if self._kept_tools is not None or policy.tools:
            _put(fields, "tools", self._own_tools(member(fields, "tools", list)) or None)
        if self._changed("tools") and self._takes_tools and (added := self._added_tools()):
            fields["tools"] = [*member(fields, "tools", list), *added]
        if not (self._kept_tools is None or self._kept_tools or policy.tools or "tools" in fields):
            fields.pop("tool_choice", None)  # It could only name a tool that has gone.
        taken = _SET_BY_US | policy.fixed - {"tools"}
        fields = {name: value for name, value in fields.items() if name.casefold() not in taken}
        if not fields.get("background", True):
            del fields["background"]
        if isinstance(nested := fields.get("extra_body"), dict):  # LiteLLM merges it into the rest.
            taken |= self.fixed
            fields["extra_body"] = {n: v for n, v in nested.items() if n.casefold() not in taken}
        fields = self.walls.fields(fields)
        if self._changed("conversation"):
            fields["input"] = self._from_conversation(fields, read)
        elif isinstance(said, str):
            fields["input"] = said
        else:
            fields["input"] = Raw(_joined([self._forwarded(items) for items in self._lists]))
        return fields

    def _changed(self, name: str) -> bool:
        return self.over_jac or self._request.changed(name)

    def _apply_changes(self) -> None:
        request, fields = self._request, self._fields
        if self._changed("options"):
            earlier = {} if self.over_jac else request.as_read["options"]
            options = jsontext.parse(encode_request(dict(request.options)))
            changes = {n for n in {*earlier, *options} if earlier.get(n) != options.get(n)}
            for name in changes:
                _put(fields, name, options.get(name))
            self.fixed |= changes
        if self._changed("instructions") or request.environment or request.modules:
            _put(fields, "instructions", _instructions(request))
            self.fixed |= {"instructions"}
        said = member(fields, "reasoning", dict).get("effort")
        if self._changed("effort") or (self._wrapped and request.effort != said):
            _put(fields, "reasoning", _reasoning(request, fields, self.over_jac))
            self.fixed |= {"reasoning"}
        if self._changed("tools"):
            # A tool that the client declared keeps its form, in which its calls must come back.
            theirs = {} if self.over_jac else {t.name: t for t in request.as_read["tools"]}
            if self._kept_tools is None:
                self._kept_tools = {t.name for t in request.tools if theirs.get(t.name) == t}
            self.fixed |= {"tools"}

    # Tools

    def _own_tools(self, tools: list[Any], namespace: str | None = None) -> list[Any]:
        """The client's tools that a wrapping model has kept, and that the operator has not set."""
        names, kept = self._kept_tools, []
        restated = () if namespace else set(map(_identity, self._policy.tools))
        for tool in tools:
            kind, name, _ = identity = _identity(tool)
            if identity in restated:
                continue
            if names is None or (
                kind in ("function", "custom") and joined_name(namespace, name) in names
            ):
                kept.append(tool)
            elif kind == "namespace" and namespace is None:
                inner = self._own_tools(member(tool, "tools", list), name)
                kept += [tool | {"tools": inner}] if inner else []
        return kept

    def _added_tools(self) -> list[JSONObject]:
        added = [
            attrs.evolve(tool, name=upstream_name(tool.name))
            for tool in self._request.tools
            if tool.name not in (self._kept_tools or ())
        ]
        return member(build_request(tools=added), "tools", list)

    # Items

    def _forwarded(self, items: ItemList) -> bytes:
        """The JSON array of a list's items as they go upstream."""
        # The verdict depends only on the operator's settings, unless a model has changed something.
        unchanged = not (self._wrapped or self._request.compact or self._changed("tools"))
        lasting = unchanged and self.fixed == self._policy.fixed
        resender = self._resender
        settings = self._policy, resender.dropped
        if lasting and items.forwarded and items.forwarded[0] == settings:
            _, text, resender.dropped = items.forwarded
            return text
        fetches, given = len(self.walls.fetches), items.read()
        passed = self._passed(given, items.start if items.from_client else None)
        text = items.text if passed == given else jsontext.dumps(passed)
        # The store has not counted a second copy, so a client must not be able to leave one there.
        affordable = text is items.text or not items.from_client
        if lasting and affordable and len(self.walls.fetches) == fetches:
            items.forwarded = settings, text, resender.dropped
        return text

    def _passed(self, items: Iterable[Any], start: int | None) -> list[Any]:
        """`items` as they go upstream. With a `start`, they are the client's, from that index."""
        limits, resender, passed = self._policy.limits, self._resender, []
        for index, item in enumerate(items, start or 0):
            if isinstance(item, UsualItem):
                plain = not item.id and type(item) not in _INSPECTED  # Most need no call.
                if not resender.dropped and (plain or _needs_no_change(item, limits)):
                    passed.append(item)
                    continue
                item = jsontext.decoded(item)
            if start is not None:
                item = self._without_restatements(item)
                item = item and self.walls.item(item, f"input[{index}]")
            if item := item and resender.item(_without_our_marks(item)):
                passed.append(item)
        return passed

    def _without_restatements(self, item: Any) -> Any:
        """`item` without what would override the operator or a wrapping model, or else None."""
        kind = member(item, "type", str)
        if kind == "configuration_update":
            fixed = self.fixed.union(self._request.options if self._wrapped else ())
            item = {name: v for name, v in item.items() if name.casefold() not in fixed}
            return item if item.keys() - {"type", "id", "status"} else None
        if kind in DECLARATIONS and "tools" in self.fixed:
            item = item | {"tools": self._own_tools(member(item, "tools", list))}
            # A call that searched for tools needs its output, even an empty one.
            return item if item["tools"] or kind == "tool_search_output" else None
        return item

    def _from_conversation(self, fields: JSONObject, read: ReadFile) -> list[Any]:
        request, policy = self._request, self._policy
        lack = None if self.over_jac else request.objection
        if lack and str(lack.param).startswith(("input", "previous_response_id")):
            raise lack  # It is missing from `conversation`, and would be lost in silence.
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
        declared = self._passed(declared, 0)
        used = len(jsontext.dumps([fields, declared, policy.options, policy.models])) + 100
        items = as_input(conversation, read, policy.limits.max_body_size - used, policy.limits)
        return [*declared, *self._passed(items, None)]


def without_sealing(body: JSONObject, error: ModelError, limits: Limits) -> JSONObject | None:
    """`body` without the sealed reasoning that `error` objects to. None if it objects to none."""
    if error.status != 400:
        return None
    if error.code == "invalid_encrypted_content":  # Another provider has sealed it.
        items = member(jsontext.decoded(body), "input", list)
        opened = [
            item | {"encrypted_content": None} if item.get("type") == "reasoning" else item
            for item in items
        ]
        sealed = any(old.get("encrypted_content") for old in items if old not in opened)
        return body | {"input": resendable(opened, False, limits)} if sealed else None
    include = member(body, "include", list)
    rest = [extra for extra in include if extra != SEALED]
    if not blames_sealing(error.param, str(error)) or rest == include:
        return None
    return {n: v for n, v in (body | {"include": rest}).items() if v or n != "include"}


def _as_sent(request: ModelRequest) -> tuple[JSONObject, list[ItemList]]:
    """The fields and the items of `request.raw`."""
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


def _joined(arrays: list[bytes]) -> bytes:
    """One JSON array with the items of all these."""
    if len(arrays) == 1:
        return arrays[0]
    return b"[%b]" % b",".join([memoryview(text)[1:-1] for text in arrays if text != b"[]"])


def _needs_no_change(item: Any, limits: Limits) -> bool:
    """Whether a usual item can go upstream as it is. `_passed` has the rules for the others."""
    if item.id and (is_our_id(item.id) or item.id == getattr(item, "call_id", None)):
        return False
    if type(item) is FunctionCallItem:
        return is_object(item.arguments, limits)
    if type(item) is ReasoningItem:
        sealed = item.encrypted_content
        return sealed != OUR_REASONING if sealed else bool(item.content)
    return True


def _without_our_marks(item: JSONObject) -> JSONObject:
    """`item` without an id or a seal that no upstream has given it, and would not know."""
    item_id = member(item, "id", str)
    if item_id and (is_our_id(item_id) or item_id == item.get("call_id")):
        item = {name: value for name, value in item.items() if name != "id"}
    if item.get("encrypted_content") == OUR_REASONING:
        item = {name: value for name, value in item.items() if name != "encrypted_content"}
    return item


def _identity(tool: Any) -> tuple[str, str, str]:
    """What makes two tools the same one to a server: their type, name and label."""
    if type(tool) is UsualTool:
        return "function", tool.name, ""
    kind, name, label = (member(tool, key, str) for key in ("type", "name", "server_label"))
    return "function" if kind == "custom" else tool_family(kind), name, label


def _are_names(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) and value for value in values)


def _put(fields: JSONObject, name: str, value: object) -> None:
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
    """The API has no field for an environment or modules, so they join the instructions."""
    sections = [request.instructions] if request.instructions else []
    if request.environment:
        sections.append(tagged("environment", jsontext.dumps(dict(request.environment)).decode()))
    for module in request.modules:
        sections.append(
            tagged("module", module.content, name=module.name, language=module.language)
        )
    return "\n\n".join(sections) or None
