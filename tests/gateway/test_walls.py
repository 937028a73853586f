"""What a client may send to the upstream, and what the operator has to allow first."""

import re

import attrs
import pytest

from jac_proto.errors import ModelError
from jac_proto.gateway import Gateway
from jac_proto.model import Image, ModelRequest, ToolResult
from tests.gateway.support import (
    THOUGHT,
    offering,
    refusal_of,
    request_for,
    saying,
    upstream_body,
)
from tests.responses.server.support import key_of, make_site
from tests.responses.support import call, said

URL = "https://a.example/a"
FUNCTION = {"type": "function", "name": "f"}
MCP = {"type": "mcp", "server_label": "docs"}


def giving(*items):
    return {"input": list(items)}


def passed(fields, **settings):
    """What goes upstream for a client's fields, less those that the gateway sets."""
    body = upstream_body(request_for({"input": "hi", "store": False} | fields), **settings)
    return {name: body[name] for name in body.keys() - {"model", "store", "stream"}}


def assert_passes(fields, **settings):
    assert passed(fields, **settings) == {"input": "hi"} | fields


# Each is a request, the place of its first refusal, and every name that it needs in `allow`.
OF_PROVIDERS = [
    # OpenRouter
    (offering({"type": "openrouter:files"}), "tools[0].type", "openrouter:files"),
    (
        {"session_id": "s"} | offering({"type": "openrouter:shell"}),
        "session_id",
        "session_id openrouter:shell",
    ),
    ({"debug": {"echo_upstream_body": True}}, "debug", "debug"),
    ({"models": ["dear"]}, "models", "models"),
    ({"provider": {"order": ["x"]}}, "provider", "provider"),
    (offering({"type": "openrouter:advisor"}), "tools[0].type", "openrouter:advisor"),
    # LiteLLM
    *(
        ({name: value}, name, name)
        for name, value in {
            "router_settings_override": {"fallbacks": [{"m": ["dear"]}]},
            "context_window_fallbacks": [{"m": ["dear"]}],
            "content_policy_fallbacks": [{"m": ["dear"]}],
            "prompt_id": "p",
            "extra_body": {"service_tier": "priority"},
        }.items()
    ),
    ({"metadata": {"tags": ["paid"]}}, "metadata.tags", "tags"),
    ({"metadata": {"Tags": "paid"}}, "metadata.Tags", "Tags"),
    ({"metadata": {"guardrails": ["none"]}}, "metadata.guardrails", "guardrails"),
    (offering(MCP | {"server_url": "litellm_proxy"}), "tools[0].type", "mcp server_url"),
    # Azure
    ({"agent_reference": {"name": "a"}}, "agent_reference", "agent_reference"),
    (
        offering({"type": "memory_search_preview", "scope": "bob"}),
        "tools[0].type",
        "memory_search_preview",
    ),
    # vLLM
    ({"enable_response_messages": True}, "enable_response_messages", "enable_response_messages"),
    ({"kv_transfer_params": {"remote_host": "a"}}, "kv_transfer_params", "kv_transfer_params"),
    ({"priority": -1}, "priority", "priority"),
    # OpenAI
    ({"access_programs": {"a": "b"}}, "access_programs", "access_programs"),
    ({"storage_routing": {"a": "b"}}, "storage_routing", "storage_routing"),
    ({"reasoning": {"effort": "low", "mode": "pro"}}, "reasoning.mode", "mode"),
    ({"prompt_cache_options": {"ttl": "24h"}}, "prompt_cache_options.ttl", "ttl"),
    (
        {"prompt_cache_options": {"comparison_response_id": "resp_1"}},
        "prompt_cache_options.comparison_response_id",
        "comparison_response_id",
    ),
    ({"service_tier": "priority"}, "service_tier", "service_tier"),
    ({"conversation": "conv_1"}, "conversation", "conversation"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt", "prompt"),
    (giving({"type": "configuration_update", "model": "dear"}), "input[0].model", "model"),
    (
        giving({"type": "configuration_update", "reasoning": {"mode": "pro"}}),
        "input[0].reasoning.mode",
        "mode",
    ),
    (
        giving({"type": "additional_tools", "tools": [FUNCTION, MCP | {"tunnel_id": "t"}]}),
        "input[0].tools[1].type",
        "mcp tunnel_id",
    ),
]
OTHERS = [
    ({"Models": ["dear"]}, "Models", "Models"),
    ({"Previous_Response_Id": "resp_1"}, "Previous_Response_Id", "Previous_Response_Id"),
    ({"top_k": {"a": 1}}, "top_k.a", "a"),
    (saying({"type": "input_file", "file_id": "f"}), "input[0].content[0].file_id", "file_id"),
    (saying({"type": "image", "image": "AA=="}), "input[0].content[0].type", "image"),
    (giving({"role": "user", "content": "hi", "x": 1}), "input[0].x", "x"),
    (
        giving(said("a"), {"type": "acme:note", "id": "n", "text": "x"}),
        "input[1].type",
        "acme:note",
    ),
    (
        giving({"type": "image_generation_call", "id": "ig_1", "result": ""}),
        "input[0].type",
        "image_generation id",
    ),
    (
        giving({"type": "code_interpreter_call", "code": "1", "container_id": "cntr_1"}),
        "input[0].type",
        "code_interpreter container_id",
    ),
    (giving({"type": "computer_call", "id": "cu_1"}), "input[0].id", "id"),
    (
        giving({"type": "tool_search_output", "call_id": "c", "tools": [MCP]}),
        "input[0].tools[0].type",
        "mcp",
    ),
    (offering(FUNCTION | {"cache_control": {}}), "tools[0].cache_control", "cache_control"),
    (
        offering({"type": "shell", "environment": {"type": "container_auto"}}),
        "tools[0].environment.type",
        "container_auto",
    ),
    *(
        (offering({"type": kind, **settings}), "tools[0].type", f"{kind} {name}")
        for kind, settings, name in [
            ("file_search", {"vector_store_ids": ["vs_1"]}, "vector_store_ids"),
            ("code_interpreter", {"container": "cntr_1"}, "container"),
            ("code_interpreter", {"container": {"type": "auto", "file_ids": ["f"]}}, "file_ids"),
            ("image_generation", {"model": "dear"}, "model"),
            ("mcp", {"connector_id": "connector_gmail"}, "connector_id"),
            ("x", {"source": {"Collection_IDs": ["c"]}}, "Collection_IDs"),
            ("openrouter:fusion", {"parameters": {"analysis_models": ["a"]}}, "analysis_models"),
        ]
    ),
]
walled = pytest.mark.parametrize(
    ("fields", "param", "names"),
    [pytest.param(*case, id=case[2]) for case in OF_PROVIDERS + OTHERS],
)


@walled
def test_what_is_not_listed_is_refused_by_its_place(fields, param, names):
    error = refusal_of({"input": "hi"} | fields)
    assert (error.status, error.code, error.param) == (400, "not_allowed", param)


@walled
def test_each_refusal_gives_the_name_that_lets_it_through(fields, param, names):
    allow = []
    for _ in names.split():
        error = refusal_of({"input": "hi"} | fields, allow=allow)
        allow.append(re.search(r"allow='(.*)'$", str(error))[1])
    assert sorted(path.rpartition(".")[2] for path in allow) == sorted(names.split())
    assert_passes(fields, allow=allow)


@walled
def test_a_star_allows_every_name(fields, param, names):
    assert_passes(fields, allow=["*"], public=False)


def test_allow_takes_a_path_or_a_whole_field_and_ignores_case():
    for name in ("reasoning.mode", "reasoning", "MODE"):
        assert_passes({"reasoning": {"mode": "pro"}}, allow=name)
    other = {"input": "hi", "text": {"mode": "pro"}}
    assert refusal_of(other, allow="reasoning.mode").param == "text.mode"


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"file_id": "x", "container": "y", "n": 1}, "client_metadata": {"a": "b"}},
        {"service_tier": "default", "stop": ["a", "b"], "logit_bias": {"15": -100}},
        giving({"type": "configuration_update", "reasoning": {"effort": "high"}}),
        giving({"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}),
        offering({"type": "web_search", "filters": {"allowed_domains": ["a.example"]}}),
        offering({"type": "shell", "environment": {"type": "local"}}, {"type": "apply_patch"}),
        giving(
            {"type": "agent_message", "author": "/root", "recipient": "/root/a"}
            | {"content": [{"type": "encrypted_content", "encrypted_content": "opaque"}]}
        ),
        giving({"type": "function_call_output", "name": "wait", "output": "done"}),
    ],
)
def test_what_chooses_no_price_and_names_no_object_passes(fields):
    assert_passes(fields, public=False)


def test_a_schema_may_use_any_name():
    schema = {"properties": {name: {"default": URL} for name in ("model", "a_id", "url", "URL")}}
    tools = [FUNCTION | {"parameters": schema}, {"type": "tool_search", "parameters": schema}]
    text = {"format": {"type": "json_schema", "name": "n", "schema": schema}}
    assert_passes({"tools": tools, "text": text}, public=False)


def test_an_unknown_field_that_is_null_is_dropped():
    assert passed({"prompt": None, "x": None, "top_k": None}) == {"input": "hi", "top_k": None}


@pytest.mark.parametrize("allow", [(), ["*"]])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"Service_Tier": "priority"}, "Service_Tier"),
        ({"tool\u017f": [MCP]}, "tool\u017f"),  # Go reads the long s as an s.
        (offering(FUNCTION | {"Type": "mcp"}), "tools[0].Type"),
        (offering({"type": "local_shell", "TYPE": "mcp"}), "tools[0].TYPE"),
        (saying({"type": "input_audio", "FILE_ID": "f"}), "input[0].content[0].FILE_ID"),
        (giving(said("a") | {"Type": "item_reference"}), "input[0].Type"),
    ],
)
def test_a_listed_key_in_another_case_is_always_refused(fields, param, allow):
    error = refusal_of({"input": "hi"} | fields, allow=allow)
    assert (error.param, "differs only in case" in str(error)) == (param, True)


def test_an_allowed_tool_cannot_have_a_second_type():
    assert refusal_of(offering(MCP | {"Type": "x"}), allow="mcp").param == "tools[0].Type"


def test_an_unknown_key_in_a_past_output_is_dropped_unless_it_is_allowed():
    items = [THOUGHT, said("a"), call("f", "{}")]
    marked = [item | {"x": 1} for item in items]
    assert_passes(giving(*marked), allow="x")
    marked[1]["content"] = [marked[1]["content"][0] | {"parsed": {}}]
    assert passed(giving(*marked))["input"] == items


def test_a_search_that_has_only_an_id_is_left_out_since_a_server_would_look_it_up():
    bare = {"type": "web_search_call", "id": "ws_1", "status": "completed", "x": 1}
    assert passed(giving(bare, said("a")))["input"] == [said("a")]


@pytest.mark.parametrize(
    ("tool", "item"),
    [
        ("file_search", {"type": "file_search_call", "id": "fs_1", "queries": ["q"]}),
        ("image_generation", {"type": "image_generation_call", "id": "ig_1", "result": "AA=="}),
        ("mcp", {"type": "mcp_call", "id": "mcp_1", "name": "f", "arguments": "{}"}),
        ("mcp", {"type": "mcp_approval_response", "approval_request_id": "a", "approve": True}),
        ("memory_search_preview", {"type": "memory_search_call", "id": "m", "results": []}),
        ("acme", {"type": "acme_call_output", "call_id": "c", "output": "x"}),
        ("openrouter:datetime", {"type": "openrouter:datetime", "id": "d", "datetime": "now"}),
    ],
)
def test_a_hosted_tool_admits_its_items_whether_it_is_allowed_or_the_operators(tool, item):
    assert refusal_of(giving(item), allow="other").param == "input[0].type"
    assert_passes(giving(item), allow=tool)
    assert passed(giving(item), fixed={"tools": [{"type": tool}]})["input"] == [item]


def test_the_operators_hosted_tool_is_not_one_that_a_client_may_declare():
    error = refusal_of(offering(MCP), fixed={"tools": [MCP | {"server_label": "ours"}]})
    assert error.param == "tools[0].type"


@pytest.mark.parametrize(
    ("raw", "param"),
    [
        (giving("hi"), "input[0]"),
        (giving({"type": ["message"]}), "input[0].type"),
        (offering({"name": "f"}), "tools[0].type"),
        (offering("tool_1"), "tools[0]"),
        (giving({"id": "msg_1"}), "input[0].id"),
        (giving({"type": "item_reference", "id": "msg_1"}), "input[0].type"),
        ({"input": "hi", "previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": "hi", "background": True}, "background"),
    ],
)
def test_the_walls_judge_the_json_that_a_wrapping_model_has_put_in(raw, param):
    with pytest.raises(ModelError) as caught:
        upstream_body(attrs.evolve(request_for({"input": "hi"}), raw=raw))
    assert (caught.value.status, caught.value.param) == (400, param)


# Addresses

FETCHED = [
    (saying({"type": "input_audio", "input_audio": {"data": URL}}), "data", []),
    (saying({"type": "input_image", "image_url": URL}), "image_url", []),
    (saying({"type": "input_file", "file_url": URL}), "file_url", []),
    (saying({"type": "input_video", "video_url": URL}), "video_url", []),
    (saying({"type": "file", "image": URL}), "image", ["file"]),
    (saying({"type": "file", "file_data": URL}), "file_data", ["file"]),
    (saying({"type": "file", "file_uri": URL}), "file_uri", ["file"]),
    (saying({"type": "file", "source": {"url": URL}}), "url", ["file"]),
    (offering(MCP | {"server_url": URL}), "server_url", ["mcp"]),
]


@pytest.mark.parametrize(("fields", "name", "allow"), FETCHED)
def test_a_private_upstream_is_given_a_url_only_if_its_key_is_allowed(fields, name, allow):
    assert refusal_of(fields, allow=allow, public=False).param.endswith(f".{name}")
    assert_passes(fields, allow=allow, public=True)
    assert_passes(fields, allow=[*allow, name], public=False)


@pytest.mark.parametrize("url", ["file:///a.mp4", "gs://a/a.mp4", "/a.mp4", f" {URL}"])
def test_even_a_public_upstream_is_given_only_web_addresses(url):
    error = refusal_of(saying({"type": "input_video", "video_url": url}), public=True)
    assert "is not a web address" in str(error)


def test_a_url_from_a_jac_clients_tool_is_judged_too():
    request = ModelRequest(user="u", conversation=(ToolResult("c", "", False, (Image(URL),)),))
    assert upstream_body(request, public=True)["input"][0]["output"][0]["image_url"] == URL
    with pytest.raises(ModelError, match="allow='image_url'"):
        upstream_body(request, public=False)


def test_data_and_citations_are_not_addresses():
    cited = {"type": "output_text", "text": "a", "annotations": [{"url": URL}]}
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
    body = giving({"role": "assistant", "content": [cited]}, *saying(image)["input"])
    assert not Gateway("m").start(request_for(body)).needs_addresses


@pytest.mark.parametrize(
    ("addresses", "private"),
    [
        (["127.0.0.1"], True),
        (["10.1.2.3"], True),
        (["fd00::1"], True),
        (["1.2.3.4", "10.1.2.3"], True),
        ([], True),
        (["1.2.3.4"], False),
    ],
)
def test_an_upstream_is_public_only_if_all_its_addresses_are(addresses, private):
    call = Gateway("m").start(request_for(saying({"type": "input_image", "image_url": URL})))
    call.resolved(addresses)  # They are only judged, never contacted.
    assert call.needs_addresses is private


def test_a_driver_that_gives_no_addresses_gets_the_refusal():
    call = Gateway("m").start(request_for(saying({"type": "input_image", "image_url": URL})))
    with pytest.raises(ModelError, match="inside its own network"):
        call.next_attempt()


# Headers


@pytest.mark.parametrize(
    ("allow", "expected"),
    [
        ([], {}),
        (["*"], {}),
        (["Session-ID", "absent"], {"session-id": "s1"}),
        (["*", "x-team"], {"x-team": "a"}),
        (["authorization", "cookie", "host"], {}),
    ],
)
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/responses/compact"])
def test_a_header_passes_only_by_its_own_name_and_credentials_never_do(allow, expected, path):
    headers = {b"session-id": b"s1", b"x-team": b"a", b"*": b"1", b"cookie": b"c", b"host": b"h"}
    exchange = make_site().route("POST", path, [*key_of("ann"), *headers.items()], 0)
    exchange.receive_body(b'{"model": "m", "input": "hi"}', 0)
    call = Gateway("m", allow=allow).start(exchange.end_body(0).request)
    assert call.next_attempt().operation.headers == expected


def test_the_operators_header_wins_over_a_clients():
    request = attrs.evolve(request_for({"input": "hi"}), headers={"x-team": "theirs"})
    call = Gateway("m", allow=["x-team"], headers={"X-Team": "ours"}).start(request)
    assert call.next_attempt().operation.headers == {"x-team": "ours"}
