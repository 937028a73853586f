"""The list of what a client may send to the upstream. `walls.py` refuses whatever is not here.

A field is listed if it chooses no price, names no object in the operator's account and has the
upstream connect to nothing. The sources are Open Responses, OpenAI's SDK, the sampling options of
llama.cpp, Ollama, vLLM and OpenRouter, and what real clients send with their default settings.
"""

import enum
from collections.abc import Mapping
from typing import TypeAlias


class Rule(enum.Enum):
    """What a value may be, where its keys are not spelled out. An array's rule is for each item."""

    SCALAR = enum.auto()
    """A string, a number or a boolean."""
    DATA = enum.auto()
    """Any JSON, because no server acts on a name in it: a schema, or a record of a tool's work."""
    LABELS = enum.auto()
    """An object of strings, under keys that the client chooses."""
    URL = enum.auto()
    """An address that the upstream may fetch, or a `data:` URL."""
    MEDIA = enum.auto()
    """Base64, or else a `URL`. Some servers take an address wherever they take base64."""
    SETTINGS = enum.auto()
    """The settings of a type that the operator has allowed and that this list does not describe."""
    REFUSED = enum.auto()
    """A key that needs `allow` even in a past output, where an unknown key is only dropped."""
    PART = enum.auto()
    """A string, or one of `PARTS`."""
    TOOL = enum.auto()
    """One of `TOOLS`."""


Shape: TypeAlias = Rule | frozenset[str] | Mapping[str, "Shape"]
"""A rule, the words that a value may be, or the keys that an object may have."""

DATA, URL, MEDIA, PART, TOOL = Rule.DATA, Rule.URL, Rule.MEDIA, Rule.PART, Rule.TOOL


def _keys(scalars: str = "", /, **others: Shape) -> dict[str, Shape]:
    """Return an object's allowed keys. `scalars` names the scalar ones, with spaces between."""
    return dict.fromkeys(scalars.split(), Rule.SCALAR) | others


_SAMPLING = """
    temperature top_p top_k top_a min_p typical_p top_n_sigma seed stop stop_token_ids min_tokens
    presence_penalty frequency_penalty repetition_penalty repeat_penalty repeat_last_n min_keep
    mirostat mirostat_tau mirostat_eta dynatemp_range dynatemp_exponent xtc_probability
    xtc_threshold dry_multiplier dry_base dry_allowed_length dry_penalty_last_n
    dry_sequence_breakers samplers include_stop_str_in_output"""
_TEXT = _keys("verbosity", format=_keys("type name description strict", schema=DATA))
_CHOSEN_TOOL = "type name namespace server_label"

FIELDS = _keys(
    f"""{_SAMPLING} instructions include max_output_tokens max_tool_calls parallel_tool_calls
    prompt_cache_key prompt_cache_retention safety_identifier top_logprobs truncation user""",
    client_metadata=Rule.LABELS,
    context_management=_keys("type compact_threshold"),
    image=_keys("context_compression"),
    logit_bias=DATA,
    metadata=Rule.LABELS,
    prompt_cache_options=_keys("mode"),
    reasoning=_keys("effort summary generate_summary context"),
    service_tier=frozenset({"auto", "default"}),
    stream_options=_keys("include_obfuscation reasoning_summary_delivery"),
    text=_TEXT,
    tool_choice=_keys(f"{_CHOSEN_TOOL} mode", tools=_keys(_CHOSEN_TOOL)),
    tools=TOOL,
)
"""A request's fields, other than `input` and those that the gateway sets itself."""

_CALLABLE = "type name description defer_loading allowed_callers async"
_LOCAL_SHELL = _keys(type=frozenset({"local"}), skills=_keys("name description path"))
_WEB_SEARCH = _keys(
    "type external_web_access search_context_size search_content_types",
    filters=_keys("allowed_domains"),
    image_settings=_keys("caption max_results"),
    user_location=_keys("type city country region timezone"),
)

TOOLS = {
    "function": _keys(f"{_CALLABLE} strict", parameters=DATA, output_schema=DATA),
    "custom": _keys(_CALLABLE, format=_keys("type syntax definition")),
    "namespace": _keys("type name description", tools=TOOL),
    "tool_search": _keys("type description execution", parameters=DATA),
    "apply_patch": _keys("type allowed_callers"),
    "local_shell": _keys("type"),
    "shell": _keys("type allowed_callers", environment=_LOCAL_SHELL),
    "computer": _keys("type"),
    "computer_use_preview": _keys("type display_width display_height environment"),
    "web_search": _WEB_SEARCH,
    "web_search_2025_08_26": _WEB_SEARCH,
    "web_search_preview": _WEB_SEARCH,
    "web_search_preview_2025_03_11": _WEB_SEARCH,
}
"""The tools that the client runs itself, and `web_search`."""

_BREAKPOINT = _keys(prompt_cache_breakpoint=_keys("mode"))
_TEXT_PART = _keys("type text", annotations=DATA, logprobs=DATA) | _BREAKPOINT
_STORED_FILE = _keys(file_id=Rule.REFUSED) | _BREAKPOINT

PARTS = {
    "input_text": _TEXT_PART,
    "output_text": _TEXT_PART,
    "summary_text": _TEXT_PART,
    "reasoning_text": _TEXT_PART,
    "text": _TEXT_PART,
    "refusal": _keys("type refusal"),
    "encrypted_content": _keys("type encrypted_content"),
    "input_image": _keys("type detail", image_url=URL) | _STORED_FILE,
    "computer_screenshot": _keys("type detail", image_url=URL) | _STORED_FILE,
    "input_file": _keys("type detail filename", file_data=MEDIA, file_url=URL) | _STORED_FILE,
    "input_audio": _keys(
        "type",
        audio_url=URL,
        format=_keys("type sample_rate"),
        input_audio=_keys("format", data=MEDIA),
    )
    | _STORED_FILE,
    "input_video": _keys("type", video_url=URL) | _STORED_FILE,
}
"""The parts of a message, of reasoning and of a tool's output."""


def _item(scalars: str = "", /, **others: Shape) -> dict[str, Shape]:
    """Like `_keys`, with the keys that every input item may have."""
    # Codex adds this record of where an item came from when it takes the gateway for OpenAI.
    provenance = {"internal_chat_message_metadata_passthrough": DATA}
    return _keys(f"type id status {scalars}", **provenance, **others)


def _call(scalars: str = "", /, **others: Shape) -> dict[str, Shape]:
    """Like `_item`, with the keys that every tool call and tool output may have."""
    return _item(f"call_id {scalars}", caller=_keys("type caller_id"), **others)


ITEMS = {
    "message": _item("role phase", content=PART),
    "agent_message": _item("author recipient", content=PART),
    "function_call_output": _call("name namespace", output=PART),
    "custom_tool_call_output": _call("name namespace", output=PART),
    "tool_search_output": _call("execution", tools=TOOL),
    "apply_patch_call_output": _call("output"),
    "local_shell_call_output": _call("output"),
    "shell_call_output": _call("max_output_length", output=DATA),
    "computer_call_output": _call(output=PART, acknowledged_safety_checks=DATA),
    "additional_tools": _item("role", tools=TOOL),
    "configuration_update": _item(reasoning=_keys("effort"), text=_TEXT),
}
"""The items that a client writes. An assistant's message counts as one of `OUTPUTS`."""

OUTPUTS = {
    "reasoning": _item("encrypted_content signature format", summary=PART, content=PART),
    "compaction": _item("encrypted_content"),
    "function_call": _call("name namespace async encrypted_function_args", arguments=DATA),
    "custom_tool_call": _call("name namespace input async"),
    "tool_search_call": _call("execution", arguments=DATA),
    "apply_patch_call": _call(operation=DATA),
    "local_shell_call": _call(action=DATA),
    "shell_call": _call(action=DATA, environment=_LOCAL_SHELL | {"container_id": Rule.REFUSED}),
    "computer_call": _call(action=DATA, actions=DATA, pending_safety_checks=DATA),
    "web_search_call": _item(action=DATA, results=DATA),
}
"""The items that a model has made, which a client sends back."""

_MCP_CALL = _item("server_label name arguments approval_request_id output", error=DATA)

HOSTED_OUTPUTS = {
    "code_interpreter_call": _item("code", outputs=DATA, container_id=Rule.REFUSED),
    "file_search_call": _item("queries", results=DATA),
    "image_generation_call": _item(
        "action background output_format quality revised_prompt size", result=MEDIA
    ),
    "mcp_approval_request": _MCP_CALL,
    "mcp_approval_response": _item("approval_request_id approve reason"),
    "mcp_call": _MCP_CALL,
    "mcp_list_tools": _item("server_label", tools=DATA, error=DATA),
}
"""The items of tools that the upstream runs. Each passes once its tool is allowed."""
