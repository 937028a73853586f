"""A model's request as a request to the upstream."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from jac_proto import jsontext
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.limits import Limits
from jac_proto.model import Item, ModelRequest
from jac_proto.responses.gateway.attachments import ReadFile, attachments, files_in, tagged
from jac_proto.responses.gateway.conversation import as_input
from jac_proto.responses.gateway.tools import declarations, with_tools
from jac_proto.responses.gateway.walls import FETCH, Breach, breaches
from jac_proto.responses.history import SEALED, blames_sealing, resendable, with_sealed_reasoning
from jac_proto.responses.operation import Operation
from jac_proto.responses.request import input_items, message
from jac_proto.responses.response import JSONObject, member

_OURS = ("input", "model", "previous_response_id")
_NOT_FOR_A_SUMMARY = ("tools", "tool_choice", "parallel_tool_calls", "text")
# The operator's other options would have a request for a compaction refused.
_FOR_A_COMPACTION = ("instructions", "service_tier", "safety_identifier", "prompt_cache_key")
_LONG = 200  # Items whose translation would hold up an event loop for a millisecond or so.


class Plan(NamedTuple):
    """What to send."""

    body: JSONObject
    compact: JSONObject | None
    """A request for the upstream's own compaction, to be tried first."""
    fetch: Breach | None
    """The first URL that the upstream would fetch."""


class Policy:
    """The operator's settings for one upstream. `Upstream` describes them."""

    def __init__(
        self,
        model: str | Sequence[str] | Mapping[str, str],
        options: Mapping[str, Any],
        allow: Collection[str],
        limits: Limits,
    ) -> None:
        names = [model] if isinstance(model, str) else model
        self.models = dict(names) if isinstance(names, Mapping) else {n: n for n in names}
        """From the name that clients use to the upstream's."""
        if not self.models or not all(
            isinstance(name, str) and name for name in (*self.models, *self.models.values())
        ):
            raise LocalProtocolError("an upstream needs the name of a model, or several")
        if ours := [name for name in _OURS if name in options]:
            raise LocalProtocolError(f"the gateway sets `{ours[0]}` itself")
        try:
            self.options: JSONObject = jsontext.parse(jsontext.dumps_exact(dict(options)))
        except ValueError as error:
            raise LocalProtocolError(f"the upstream's options: {error}") from None
        self._allow = {name.casefold() for name in ([allow] if isinstance(allow, str) else allow)}
        self._limits = limits
        self._unsealed: set[str] = set()  # The models that have refused to seal their reasoning.

    def plan(self, request: ModelRequest, read: ReadFile) -> Plan:
        """The upstream request for `request`. Raises ModelError."""
        model, options = self._select(request.model), self.options
        # Some servers ignore the case of a name, so `Model` could stand in for `model`.
        taken = {"model", "stream", "store", *map(str.casefold, options.keys() - {"tools"})}
        fields = self._client_fields(request, read)
        fields = {name: value for name, value in fields.items() if name.casefold() not in taken}
        fetch = None
        for breach in breaches(fields if request.raw else _from_client(fields), self._allow):
            if breach.reason != FETCH:
                raise breach.error()
            fetch = fetch or breach
        fixed = {name: options[name] for name in _FOR_A_COMPACTION if options.get(name)}
        compact = {**fields, **fixed, "model": model} if request.compact else None
        body = {**fields, "store": False, "stream": True, **options, "model": model}
        body = {name: v for name, v in body.items() if options.get(name, True) is not None}
        if options.get("tools"):
            body["tools"] = [*member(fields, "tools", list), *options["tools"]]
        if compact:
            body = {name: value for name, value in body.items() if name not in _NOT_FOR_A_SUMMARY}
            body["input"] = [*input_items(body["input"]), message("user", request.message.text)]
        elif _we_resend(request) and "include" not in options and model not in self._unsealed:
            asking = {"store": False, "include": member(body, "include", list)}
            body["include"] = with_sealed_reasoning(asking)["include"]
        return Plan(body, compact, fetch)

    def simpler(self, body: JSONObject, error: ModelError) -> JSONObject | None:
        """`body` without the sealed reasoning that `error` objects to, if it does."""
        if error.status != 400:
            return None
        if error.code == "invalid_encrypted_content":  # Another provider has sealed it.
            opened = [
                item | {"encrypted_content": None} if item.get("type") == "reasoning" else item
                for item in member(body, "input", list)
            ]
            simpler = body | {"input": resendable(opened, False, self._limits)}
            return simpler if opened and simpler != body else None
        include = member(body, "include", list)
        rest = [extra for extra in include if extra != SEALED]
        if not blames_sealing(error.param, str(error)) or rest == include:
            return None
        return {n: v for n, v in (body | {"include": rest}).items() if v or n != "include"}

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

    def _client_fields(self, request: ModelRequest, read: ReadFile) -> JSONObject:
        """The request as it came, but for what a model that wraps the upstream has changed."""
        fields = dict(request.raw or {})
        request = attrs.evolve(request, conversation=_without_prompt(request))
        if _changed(request, "options"):
            earlier = request.as_read["options"]
            fields = {name: value for name, value in fields.items() if name not in earlier}
            fields |= request.options
        if _changed(request, "instructions") or request.environment or request.modules:
            _put(fields, "instructions", _instructions(request))
        if _changed(request, "effort"):
            _put(fields, "reasoning", _reasoning(request))
        if _changed(request, "tools"):
            fields = with_tools(fields, request)
        if _changed(request, "conversation"):
            lack = request.objection
            if lack and str(lack.param).startswith(("input", "previous_response_id")):
                raise lack  # It is missing from `conversation`, and would be lost in silence.
            declared = declarations(member(fields, "input", list))
            fields["input"] = [*declared, *self._input(request, fields, read)]
        if isinstance(fields.get("input"), list):
            fields["input"] = resendable(fields["input"], False, self._limits)
        return fields

    def _input(self, request: ModelRequest, fields: JSONObject, read: ReadFile) -> list[JSONObject]:
        conversation = request.conversation
        bare = as_input(conversation, defaultdict(str))
        if not any(files_in(conversation)):
            return bare
        used = len(jsontext.dumps([fields | {"input": bare}, self.options, self.models])) + 100
        files = attachments(request, read, self._limits.max_body_size - used, self._limits)
        return as_input(conversation, files)


def operation_for(request: ModelRequest, body: JSONObject) -> Operation:
    """The operation that sends `body` on behalf of `request`."""
    operation = Operation.create(body)
    if request.raw is None or request.raw.get("stream"):
        return operation
    return attrs.evolve(operation, streamed=False)  # Such a client is owed `reply_timeout`.


def is_slow(request: ModelRequest) -> bool:
    """Whether `Policy.plan` may read files or take long, and so belongs in a thread."""
    if len(request.conversation) > _LONG or any(files_in(request.conversation)):
        return True
    values: list[Any] = [request.raw]  # The walls look at each one, however they are nested.
    for value in values:
        if isinstance(value, dict | list):
            if len(values) + len(value) > 5 * _LONG:
                return True
            values += value.values() if isinstance(value, dict) else value
    return False


def memory_for_files(request: ModelRequest, limits: Limits) -> int:
    """About what the files of `Policy.plan` take: as they are read, as base64 and in the body."""
    if not _changed(request, "conversation"):
        return 0
    return 3 * min(sum(file.size for file in files_in(request.conversation)), limits.max_body_size)


def _changed(request: ModelRequest, name: str) -> bool:
    """Whether the field `name` says something that `raw` does not."""
    if request.raw is None:
        return True
    value, read = getattr(request, name), request.as_read[name]
    return value is not read and value != read


def _from_client(fields: JSONObject) -> JSONObject:
    """A JAC client can write only messages and outputs. The other items are the upstream's own."""
    kinds = "message", "function_call_output"
    items = [item for item in member(fields, "input", list) if item["type"] in kinds]
    return fields | {"input": items}


def _we_resend(request: ModelRequest) -> bool:
    """Whether it is we who keep the history, and not the client."""
    return request.raw is None or request.raw.get("store") is not False


def _without_prompt(request: ModelRequest) -> tuple[Item, ...]:
    return request.conversation[:-1] if request.compact else request.conversation


def _put(fields: JSONObject, name: str, value: object) -> None:
    if value is None:
        fields.pop(name, None)
    else:
        fields[name] = value


def _reasoning(request: ModelRequest) -> JSONObject | None:
    if not request.effort:
        return None
    shown = request.raw is None and request.depth and request.shows_thinking
    summary = {"summary": "auto"} if shown else {}
    return {**member(request.raw, "reasoning", dict), "effort": request.effort, **summary}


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
