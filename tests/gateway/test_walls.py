import attrs
import pytest

from jac_proto.errors import ModelError
from jac_proto.model import Image, ModelRequest, ToolResult
from tests.gateway.support import upstream_body, upstream_body as plan, request_for, user
from tests.responses.server.support import Call


def saying(**part):
    return {"input": [{"role": "user", "content": [part]}]}


def offering(**tool):
    return {"tools": [tool]}


WALLED = [
    ({"models": ["dear"]}, "models"),
    ({"Models": ["dear"]}, "Models"),
    ({"provider": {"order": ["x"]}}, "provider"),
    ({"service_tier": "priority"}, "service_tier"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt"),
    ({"Previous_Response_Id": "resp_1"}, "Previous_Response_Id"),
    (saying(type="input_file", file_id="file-1"), "input[0].content[0].file_id"),
    (saying(type="input_audio", FILE_ID="file-1"), "input[0].content[0].FILE_ID"),
    ({"input": [{"type": "image_generation_call", "id": "ig_1"}]}, "input[0].id"),
    (offering(type="file_search", vector_store_ids=["vs_1"]), "tools[0].vector_store_ids"),
    (offering(type="code_interpreter", container="cntr_1"), "tools[0].container"),
    (
        offering(type="code_interpreter", container={"file_ids": ["f"]}),
        "tools[0].container.file_ids",
    ),
    (offering(type="image_generation", model="dear"), "tools[0].model"),
    (offering(type="mcp", connector_id="connector_gmail"), "tools[0].connector_id"),
    (offering(type="mcp", tunnel_id="tunnel_1"), "tools[0].tunnel_id"),
    (offering(type="x", source={"collection_ids": ["c"]}), "tools[0].source.collection_ids"),
    (
        offering(type="openrouter:image_generation", parameters={"model": "dear"}),
        "tools[0].parameters.model",
    ),
    (
        offering(type="function", name="f", Type="x", parameters={"analysis_models": ["dear"]}),
        "tools[0].parameters.analysis_models",
    ),
    (
        {"input": [{"type": "additional_tools", **offering(type="mcp", tunnel_id="t")}]},
        "input[0].tools[0].tunnel_id",
    ),
    ({"input": [{"type": "image_generation_call", "id": "ig_1", "result": ""}]}, "input[0].id"),
    ({"extra_body": {"service_tier": "priority"}}, "extra_body"),
    (
        {"prompt_cache_options": {"comparison_response_id": "resp_1"}},
        "prompt_cache_options.comparison_response_id",
    ),
]
FETCHED = [
    (saying(type="input_audio", input_audio={"data": "http://a.example/a.wav"}), "data"),
    (saying(type="image", image="http://a.example/a.png"), "image"),
    (saying(type="file", file_uri="gs://a/a.pdf"), "file_uri"),
    (saying(type="input_image", image_url="http://a.example/a.png"), "image_url"),
    (saying(type="input_file", file_url="https://a.example/a.pdf"), "file_url"),
    (saying(type="file", file_data="https://a.example/a.pdf"), "file_data"),
    (saying(type="video_url", video_url={"url": "file:///a.mp4"}), "url"),
    (offering(type="mcp", server_url="http://a.example"), "server_url"),
]


@pytest.mark.parametrize(("fields", "param"), WALLED)
def test_a_wall_refuses_by_name_unless_the_operator_allows_it(fields, param):
    request = request_for({"input": "hi", **fields})
    with pytest.raises(ModelError) as caught:
        plan(request)
    assert (caught.value.status, caught.value.param) == (400, param)
    body = upstream_body(request, allow=[param.rpartition(".")[2]])
    assert body.items() >= fields.items()


@pytest.mark.parametrize(("fields", "name"), FETCHED)
def test_a_url_to_fetch_is_noticed_unless_the_operator_allows_it(fields, name):
    request = request_for({"input": "hi", **fields})
    assert plan(request).fetch.error().param.endswith(name)
    assert plan(request, allow=name).fetch is None


def test_a_url_from_a_jac_clients_tool_is_noticed_too():
    result = ToolResult("c", "", False, (Image("http://a.example/a.png"),))
    assert plan(ModelRequest(user="u", conversation=(result,))).fetch.name == "image_url"


def test_data_and_citations_are_not_addresses():
    cited = {"type": "output_text", "text": "a", "annotations": [{"url": "https://a.example"}]}
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
    body = {"input": [{"role": "assistant", "content": [cited]}, *saying(**image)["input"]]}
    assert plan(request_for(body)).fetch is None


def test_a_field_that_the_operator_sets_replaces_the_clients_in_any_case():
    request = request_for({"input": "hi", "service_tier": "priority", "MODEL": "x", "Store": True})
    body = upstream_body(request, fixed={"service_tier": "flex"})
    assert (body["service_tier"], "MODEL" in body, "Store" in body) == ("flex", False, False)


def test_a_tool_that_asks_other_models_is_refused_by_its_type():
    request = request_for({"input": "hi", **offering(type="openrouter:advisor")})
    with pytest.raises(ModelError, match="allow openrouter:advisor"):
        plan(request)
    assert upstream_body(request, allow="openrouter:advisor")["tools"]


@pytest.mark.parametrize("kind", ["function", "tool_search"])
def test_a_schema_may_use_any_name(kind):
    schema = {"properties": {name: {"default": "http://a"} for name in ("model", "a_id", "url")}}
    fields = offering(type=kind, name="f", parameters=schema)
    assert plan(request_for({"input": "hi", **fields})).fetch is None


def test_a_compaction_has_the_operators_price_and_instructions():
    request = Call(
        {"input": "hi", "instructions": "theirs"}, path="/responses/compact"
    ).reply.request
    fixed = {"instructions": "ours", "service_tier": "flex"}
    compact = plan(request, fixed=fixed | {"top_p": 1}).compact
    assert compact == {"input": "hi", "model": "m", **fixed}


def test_a_changed_conversation_is_refused_if_it_lacks_part_of_the_input():
    body = saying(type="input_file", file_url="https://a.example/a.pdf") | {"top_logprobs": 2}
    request = request_for(body)
    changed = attrs.evolve(request, conversation=(user("first"), *request.conversation))
    assert upstream_body(request)["input"] == body["input"]
    with pytest.raises(ModelError, match="file_url"):
        plan(changed)
