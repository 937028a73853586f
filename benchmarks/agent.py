"""What a coding agent sends, and two servers that answer it: a mock upstream and a plain model.

Both begin an answer with a receipt for the conversation that reached them. A client works out the
same receipt, so a gateway cannot gain by losing part of a request.
"""

import asyncio
import itertools
import json
import random
import uuid
import zlib

from benchmarks import streams
from benchmarks.hosting import KEY
from benchmarks.runtimes import host_ours

MODEL = "bench-model"
INTERVAL = 0.02  # 50 tokens a second
_LINES = [
    "src/quarry/layer_{0}.rs:{1}:9: warning: unused variable `depth`",
    '\tlet bed = strata.get("bed-{0}").expect("no such bed");',
    "test survey::core_sample_{0} ... ok ({1} ms)",
    '{{"site": "Zigong 自贡", "specimen": {0}, "length_mm": {1}}}',
    "Read the file before you change it, and run its {0} tests afterwards.",
    "├── naïve_{0}.toml → C:\\digs\\{1}",
]


def text(size, seed):
    """About `size` bytes of JSON, with the escapes and the non-ASCII of a terminal's output."""
    chance, lines = random.Random(seed), ""
    while len(json.dumps(lines, ensure_ascii=False).encode()) < size - 30:
        lines += chance.choice(_LINES).format(chance.randrange(99), chance.randrange(999)) + "\n"
    return lines


INSTRUCTIONS = text(14_400, "instructions")
ARGUMENTS = json.dumps({"command": text(150, "command")})
TOOLS = [
    {
        "name": name,
        "description": text(500, name),
        "parameters": {
            "type": "object",
            "properties": {
                key: {"type": "string", "description": text(105, name + key)}
                for key in ("command", "path", "pattern", "reason")
            },
        },
    }
    for name in ["shell", *(f"action_{number}" for number in range(14))]
]


def message(role, words):
    kind = "input_text" if role == "user" else "output_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": words}]}


def tool_round(number):
    call = {"type": "function_call", "name": "shell", "arguments": ARGUMENTS}
    output = {"type": "function_call_output", "output": text(2770, number)}
    return [item | {"call_id": f"call_{number}"} for item in (call, output)]


def request(rounds):
    """The fields of a request after that many tool rounds: 65 KB after 10, and 342 KB after 100."""
    history = itertools.chain.from_iterable(map(tool_round, range(rounds)))
    return {
        "instructions": INSTRUCTIONS,
        "tools": [{"type": "function", "strict": False, **tool} for tool in TOOLS],
        "input": [message("user", text(500, "task")), *history, message("user", "Continue.")],
    }


def texts(items):
    """The text of each item of an `input`. For a call, that is the name of its tool."""
    found = []
    for item in [{"content": items}] if isinstance(items, str) else items:
        value = item.get("name") or item.get("output") or item["content"]
        found.append(value if isinstance(value, str) else "".join(part["text"] for part in value))
    return found


def answer(conversation):
    """The tokens that answer a list of texts. "Recite 100 Chinese" asks for other than five."""
    verb, *rest = conversation[-1].split()
    count, language = (int(rest[0]), rest[1]) if verb == "Recite" else (5, "English")
    receipt = f"{len(conversation)}:{zlib.crc32(''.join(conversation).encode()):x}"
    return [receipt, *itertools.islice(itertools.cycle(streams.WORDS[language]), count - 1)]


def _text_events(item_id, tokens):
    address = {"item_id": item_id, "output_index": 0, "content_index": 0}
    empty = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
    part = empty | {"text": "".join(tokens)}
    events = [
        ("content_part.added", address | {"part": empty}),
        *(("output_text.delta", address | {"delta": token, "logprobs": []}) for token in tokens),
        ("output_text.done", address | {"text": part["text"], "logprobs": []}),
        ("content_part.done", address | {"part": part}),
    ]
    item = {"type": "message", "id": item_id, "role": "assistant", "content": []}
    return item, events, {"content": [part]}


def _call_events(item_id):
    address = {"item_id": item_id, "output_index": 0}
    events = [
        ("function_call_arguments.delta", address | {"delta": ARGUMENTS}),
        ("function_call_arguments.done", address | {"arguments": ARGUMENTS}),
    ]
    item = {"type": "function_call", "id": item_id, "call_id": f"call{item_id[2:]}"}
    return item | {"name": "shell", "arguments": ""}, events, {"arguments": ARGUMENTS}


def _events(body, conversation):
    """A whole response. It is a call until the five rounds that "Work." asks for are done."""
    if "Work." in conversation[-9::2]:
        item, middle, whole = _call_events(f"fc_{uuid.uuid4().hex}")
    else:
        item, middle, whole = _text_events(f"msg_{uuid.uuid4().hex}", answer(conversation))
    begun = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": 1_700_000_000}
    begun |= {"model": MODEL, "status": "in_progress", "output": []}
    # As with real servers, each of the three copies of the response repeats these.
    begun |= {"instructions": body.get("instructions"), "tools": body.get("tools", [])}
    done = item | whole | {"status": "completed"}
    usage = {"input_tokens": 20, "output_tokens": 5, "total_tokens": 25}
    ended = begun | {"status": "completed", "output": [done], "usage": usage}
    return [
        ("created", {"response": begun}),
        ("in_progress", {"response": begun}),
        ("output_item.added", {"output_index": 0, "item": item | {"status": "in_progress"}}),
        *middle,
        ("output_item.done", {"output_index": 0, "item": done}),
        ("completed", {"response": ended}),
    ]


def host_upstream(port):
    """Serves on aiohttp. Each token has a write of its own, and a recital's are paced."""
    from aiohttp import web

    async def respond(received):
        body = await received.json()
        conversation = texts(body["input"])
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(received)
        waiting = b""
        for number, (name, fields) in enumerate(_events(body, conversation)):
            event = streams.frame({"type": f"response.{name}", "sequence_number": number, **fields})
            if name.endswith(".delta"):
                await stream.write(waiting)
                if conversation[-1].startswith("Recite"):
                    await asyncio.sleep(INTERVAL)
                await stream.write(event)
                waiting = b""
            else:
                waiting += event
        await stream.write(waiting + b"data: [DONE]\n\n")
        return stream

    async def list_models(received):
        """The Rust gateways ask for the models and for the server's health. This answers both."""
        return web.json_response({"object": "list", "data": [{"object": "model", "id": MODEL}]})

    app = web.Application(client_max_size=2**25)
    app.router.add_post("/v1/responses", respond)
    app.router.add_get("/{path:.*}", list_models)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None)


def host_model(port):
    """Serves a plain model that reads the whole conversation."""
    from jac_proto import Message, ToolCall

    def said(item):
        if isinstance(item, Message):
            return item.text
        return item.name if isinstance(item, ToolCall) else item.output

    async def model(request):
        for token in answer([said(item) for item in request.conversation]):
            yield token

    host_ours("asyncio", model, port=port, keys=KEY)
