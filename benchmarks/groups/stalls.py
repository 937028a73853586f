"""How long one large Responses request keeps an asyncio server from its other sessions.

The server measures the CPU time between two turns of its loop, so other load does not count.
"""

import asyncio
import base64
import http.client
import json
import random
import statistics
import time

from websockets.sync.client import connect

from benchmarks.hosting import KEY, hosted
from jac_bindings.asyncio import serve
from jac_bindings.models import Upstream
from jac_proto.limits import MIB

AUTHORIZATION = {"Authorization": f"Bearer {KEY}"}


def host(name):
    """`name` is "default", or for a gateway the port of its upstream."""
    longest = 0.0
    upstream = name.isdigit() and Upstream(f"http://127.0.0.1:{name}", "m", KEY)

    def tick(last):
        nonlocal longest
        now = time.process_time()
        longest = max(longest, now - last)
        asyncio.get_running_loop().call_later(0.0005, tick, now)

    async def model(request):
        nonlocal longest
        if request.model == "stall":
            await asyncio.sleep(0.01)  # Freeing the last request counts too.
            yield str(longest)
            longest = 0.0
        elif upstream:
            async for output in upstream(request):
                yield output

    async def main():
        async with serve(model, port=0, keys=KEY) as server:
            print(server.port, flush=True)
            tick(time.process_time())
            await asyncio.Event().wait()

    asyncio.run(main())


def over_http(port, fields):
    body = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/responses", body, AUTHORIZATION)
    answer = json.load(connection.getresponse())
    connection.close()
    return answer


def over_websocket(port, fields):
    url = f"ws://127.0.0.1:{port}/v1/responses"
    with connect(url, additional_headers=AUTHORIZATION, proxy=None) as socket:
        socket.send(json.dumps({"type": "response.create", **fields}, separators=(",", ":")))
        events = map(json.loads, socket)
        return next(e["response"] for e in events if e["type"] == "response.completed")


def longest_stall(port):
    """In milliseconds, since it was last asked."""
    answer = over_http(port, {"model": "stall", "input": "?", "store": False})
    return 1000 * float(answer["output"][0]["content"][0]["text"])


def messages(count, text):
    return {"input": [{"role": "user", "content": text}] * count}


def file(size):
    data = base64.b64encode(random.Random(0).randbytes(size)).decode()
    return messages(1, [{"type": "input_file", "file_data": data}])


def run(bench):
    many, large = bench.size(160_000, 100), bench.size(31 * MIB, 1000)
    part = {"type": "input_text", "text": "a"}
    cases = [
        ("160,000 messages", "default", over_http, messages(many, "ab"), 50),
        ("160,000 messages, over WebSocket", "default", over_websocket, messages(many, "ab"), 50),
        ("160,000 messages, at a gateway", "gateway", over_http, messages(many, "ab"), 50),
    ]
    for shape, fields in {
        "messages": messages(large // 800, "a" * 390 + '"quoted", ' * 2),
        "parts of one message": messages(1, [part] * many),
        "Chinese text": messages(1, "化" * (large // 3)),
        "one file": file(large * 3 // 4),
    }.items():
        cases.append((f"the largest request of {shape}", "default", over_http, fields, None))
    with (
        hosted(__name__, ["default"]) as ports,
        hosted(__name__, [str(ports["default"])]) as gateway,
    ):
        (ports["gateway"],) = gateway.values()
        for case, server, send, fields, target in cases:
            if not bench.wants(case):
                continue
            stalls = []
            longest_stall(ports[server])
            for _ in range(bench.rounds):
                error = send(ports[server], fields)["error"]
                assert error is None, error
                stalls.append(longest_stall(ports[server]))
            stall = statistics.median(stalls)
            bench.figure(f"longest stall from {case}", stall, "ms", at_most=target)
