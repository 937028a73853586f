"""Our Responses server on each runtime, beside a hand-written Starlette endpoint on uvicorn.

Both run the same model and write the same events. The peer checks nothing but the key, and always
gets the async model, since Starlette takes each piece of a plain one through a thread pool.
"""

import asyncio
import base64
import json
import random
import time
from functools import partial

from benchmarks.hosting import KEY, hosted, post, run_uvicorn
from benchmarks.runtimes import host_ours

PEER = "starlette + uvicorn"
OURS = ["asyncio", "asyncio, plain model", "trio", "trio, plain model", "threads, plain model"]
PIECES = {
    "English": "A word or two. ",
    "Chinese": "侏罗纪的化石🦖",
    "100 bytes": "fossil " * 14 + "\n\n",
}


def plain_model(request):
    for _ in range(request.options["count"]):
        yield request.options["piece"]


async def async_model(request):
    count, piece = request.options["count"], request.options["piece"]
    pause = request.options.get("pause")
    for _ in range(count):
        yield piece
        if pause:
            await asyncio.sleep(0)


def starlette_app(*routes):
    from types import SimpleNamespace

    from starlette.applications import Starlette
    from starlette.responses import JSONResponse, Response, StreamingResponse
    from starlette.routing import Route

    encode = json.JSONEncoder(separators=(",", ":")).encode

    def resource(body, status, output):
        return {
            "id": "resp_" + "0" * 32,
            "object": "response",
            "created_at": int(time.time()),
            "status": status,
            "model": "m",
            "tools": body.get("tools", []),
            "output": output,
        }

    def message(text):
        part = {"type": "output_text", "annotations": [], "logprobs": [], "text": text}
        return {"id": "msg_" + "0" * 34, "type": "message", "role": "assistant", "content": [part]}

    async def events(body):
        sequence = -1

        def event(name, **fields):
            nonlocal sequence
            sequence += 1
            data = encode({"type": name, "sequence_number": sequence, **fields})
            return f"event: {name}\ndata: {data}\n\n"

        item = message("")
        address = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        yield event("response.created", response=resource(body, "in_progress", []))
        yield event("response.in_progress", response=resource(body, "in_progress", []))
        yield event("response.output_item.added", output_index=0, item={**item, "content": []})
        yield event("response.content_part.added", **address, part=item["content"][0])
        pieces = []
        async for piece in async_model(SimpleNamespace(options=body)):
            pieces.append(piece)
            yield event("response.output_text.delta", **address, logprobs=[], delta=piece)
        item = message(text := "".join(pieces))
        yield event("response.output_text.done", **address, logprobs=[], text=text)
        yield event("response.content_part.done", **address, part=item["content"][0])
        yield event("response.output_item.done", output_index=0, item=item)
        yield event("response.completed", response=resource(body, "completed", [item]))
        yield "data: [DONE]\n\n"

    async def responses(request):
        if request.headers.get("authorization") != f"Bearer {KEY}":
            return Response(status_code=401)
        body = await request.json()
        if body.get("stream"):
            return StreamingResponse(events(body), media_type="text/event-stream")
        text = "".join([piece async for piece in async_model(SimpleNamespace(options=body))])
        return JSONResponse(resource(body, "completed", [message(text)]))

    return Starlette(routes=[Route("/v1/responses", responses, methods=["POST"]), *routes])


def host(name):
    if name == PEER:
        return run_uvicorn(starlette_app())
    runtime, _, plain = name.partition(",")
    host_ours(runtime, plain_model if plain else async_model, keys=KEY)


def streamed_text(body):
    lines = [line[6:] for line in body.split(b"\n") if line.startswith(b"data: {")]
    events = json.loads(b"[%b]" % b",".join(lines))
    deltas = [event["delta"] for event in events if "delta" in event]
    assert events[-1]["response"]["output"][0]["content"][0]["text"] == "".join(deltas)
    return deltas


def whole_text(body):
    return [json.loads(body)["output"][0]["content"][0]["text"]]


def compare(bench, ports, case, fields, *, times=None, clients=1, target=None):
    """Counts deltas, or requests if there are `times` of them."""
    fields = {"input": "hi", "stream": True, "count": 1, "piece": "ok", **fields}
    check = streamed_text if fields["stream"] else whole_text
    return bench.compare(
        case,
        {
            name: partial(post, port, fields, check, times or 1, clients)
            for name, port in ports.items()
        },
        amount=times or fields["count"] * clients,
        unit="requests" if times else "deltas",
        expected=[[fields["piece"]] * fields["count"]] * clients,
        targets={PEER: target},
    )


def turns(count):
    said = [
        ("user", "input_text", "查一下三叠纪的化石"),
        ("assistant", "output_text", "Three. " * 30),
    ]
    turn = [{"role": role, "content": [{"type": kind, "text": text}]} for role, kind, text in said]
    return {"input": turn * count}


def tools(count):
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in "abcde"}}
    tool = {"type": "function", "description": "Searches the fossils. " * 5, "parameters": schema}
    return {"tools": [{**tool, "name": f"tool_{index}"} for index in range(count)]}


def image(size):
    url = "data:image/png;base64," + base64.b64encode(random.Random(0).randbytes(size)).decode()
    return {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]}


def run(bench):
    with hosted(__name__, [*OURS, PEER]) as ports:
        count = bench.size(30_000, 50)
        for script, piece in PIECES.items():
            fields = {"count": count, "piece": piece}
            if rates := compare(bench, ports, f"streaming, {script}", fields, target=2):
                slowest = min(rates[name] for name in OURS)
                case = f"streaming, {script}: our slowest"
                bench.figure(f"{case} over the peer", slowest / rates[PEER], "x", at_least=2)
                bench.figure(f"{case} over asyncio", slowest / rates["asyncio"], "x", at_least=0.5)
        pair = {name: ports[name] for name in ("asyncio", PEER)}
        fields = {"count": count, "pause": True}
        compare(bench, pair, "streaming, a model that waits after each delta", fields, target=2)
        fields = {"count": bench.size(100, 5), "pause": True}
        compare(bench, pair, "streaming, 200 such models at once", fields, clients=200, target=2)
        times = bench.size(300, 2)
        compare(bench, ports, "short streams of 20 deltas", {"count": 20}, times=times)
        compare(bench, ports, "short requests, unstreamed", {"stream": False}, times=times)

        ours = {"asyncio": ports["asyncio"]}
        for case, make, size, times in [
            ("1,000 turns", turns, bench.size(1000, 10), 10),
            ("200 tools", tools, bench.size(200, 10), 20),
            ("a 10 MB image", image, bench.size(10_000_000, 1000), 2),
            ("100,000 deltas", lambda count: {"count": count}, bench.size(100_000, 10), 1),
        ]:
            times = bench.size(times, 1)
            contenders = ours if "deltas" in case else pair
            large = compare(bench, contenders, case, make(size), times=times)
            small = compare(bench, ours, f"a tenth of {case}", make(size // 10), times=times * 10)
            if large and small:
                ratio = small["asyncio"] / large["asyncio"]
                bench.figure(f"time for {case} over a tenth of it", ratio, "x", at_most=12)
