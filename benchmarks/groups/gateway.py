"""The gateway's CPU on an agent's traffic, beside other gateways. Needs Linux and nginx.

Each gateway is a process in front of one mock upstream. nginx reads nothing, so it shows the limit.
The Rust gateways take part if their programs are on PATH, except in a quick run. A target holds
over each of them, and therefore over the faster one.
"""

import contextlib
import http.client
import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from benchmarks import agent, bare
from benchmarks.gateways import MOCK, NGINX, OURS, PLAIN, RUST, installed_rust, started
from benchmarks.harness import Timed

OVER_JAC, OVER_HTTP = "ours, a JAC client", "ours, a Responses client"


def connect(server):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120))


def encode(fields):
    body = {"model": agent.MODEL, "stream": True, "store": False, **fields}
    return json.dumps(body, ensure_ascii=False).encode()


def ask(connection, fields, conversation=None):
    """Checks the answer and returns its id. `conversation` is the texts of a stored chain."""
    headers = bare.HEADERS | {"Content-Type": "application/json"}
    connection.request("POST", "/v1/responses", encode(fields), headers)
    reply = connection.getresponse()
    data = reply.read()
    assert reply.status == 200, data[:300]
    events = [json.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: {")]
    tokens = agent.answer(conversation or agent.texts(fields["input"]))
    assert "".join(event.get("delta", "") for event in events) == "".join(tokens), data[-300:]
    assert events[-1]["type"] == "response.completed", events[-1]
    response = events[-1]["response"]
    assert agent.texts(response["output"]) == ["".join(tokens)]
    if "tools" in fields:
        assert response["instructions"] == fields["instructions"]
        assert len(response["tools"]) == len(fields["tools"])
    return response["id"]


def warm_up(server):
    """SMG listens before it has found its upstream, and refuses requests until then."""
    deadline = time.monotonic() + 30
    while True:
        try:
            return requests({"input": "Hi"}, 10, server)
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def requests(fields, times, server):
    with connect(server) as connection:
        ask(connection, fields)
        before = server.cpu()
        for _ in range(times):
            ask(connection, fields)
        return Timed(server.cpu() - before, times)


def chain(links, server):
    conversation, fields = [], {"store": True}
    with connect(server) as connection:
        before = server.cpu()
        for number in range(links):
            conversation.append(agent.text(2500, number))
            fields["input"] = [agent.message("user", conversation[-1])]
            fields["previous_response_id"] = ask(connection, fields, conversation)
            conversation.append("".join(agent.answer(conversation)))
        return Timed(server.cpu() - before, len(conversation) // 2)


def stored_bytes(server):
    """The size of its default store, once the write-ahead log has been copied in."""
    (path,) = server.home.rglob("*.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as database:
        pages = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return database.execute(pages).fetchone()[0]


def turn(peer, conversation, words):
    """Runs a JAC turn with its tools, checks the answer, and adds it all to `conversation`."""
    peer.send("user.message", content=words)
    conversation.append(words)
    said = ""
    while (message := peer.receive())["type"] != "assistant.done":
        assert message["type"] != "error", message
        said += message.get("delta", {}).get("content", "")
        if message["type"] == "tool.call":
            conversation += agent.texts(agent.tool_round(len(conversation)))
            peer.send("tool.output", call_id=message["call_id"], output=conversation[-1])
    assert said == "".join(agent.answer(conversation)), said
    conversation.append(said)


def turns(rounds, times, server):
    """Turns without tools, after a history that is built in turns of five tool rounds."""
    conversation = []
    with bare.connect(server.port, instructions=agent.INSTRUCTIONS, tools=agent.TOOLS) as peer:
        for _ in range(rounds // 5):
            turn(peer, conversation, "Work.")
        assert conversation.count("shell") == rounds
        before = server.cpu()
        for _ in range(times):
            turn(peer, conversation, "Continue.")
        return Timed(server.cpu() - before, times)


def tokens(language, streams, count, server, over_jac=False):
    """The streams are out of step, so that most tokens wake the gateway by themselves."""
    words = f"Recite {count} {language}"

    def stream(number):
        time.sleep(agent.INTERVAL * number / streams)
        with bare.connect(server.port) if over_jac else connect(server) as client:
            if over_jac:
                turn(client, [], words)
            else:
                ask(client, {"input": words})
        return count

    with ThreadPoolExecutor(streams) as pool:
        before = server.cpu()
        total = sum(pool.map(stream, range(streams)))
        return Timed(server.cpu() - before, total)


def run(bench):
    rust = [] if bench.quick else installed_rust()
    everyone = [OURS, NGINX, *rust]
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(started(MOCK))

        @cache
        def server(name):
            running = upstream
            if name != MOCK:
                running = stack.enter_context(started(name, upstream.port))
            warm_up(running)
            return running

        def on(name, measure):
            return lambda: measure(server(name))

        def each(names, measure):
            return {name: on(name, measure) for name in names}

        def compare(case, contenders, amount, unit, target=None):
            targets = dict.fromkeys(RUST, target)
            bench.compare(
                case, contenders, amount=amount, unit=unit, expected=amount, targets=targets
            )

        times = bench.size(200, 2)
        short = each(everyone, partial(requests, {"input": "Hi"}, times))
        compare("a short request", short, times, "requests", 0.75)

        for rounds, times, target in [(10, bench.size(60, 2), 1), (100, bench.size(30, 2), 2)]:
            fields = agent.request(rounds)
            case = f"an agent's request of {len(encode(fields)) // 1000} KB"
            measure = partial(requests, fields, times)
            compare(case, each(everyone, measure), times, "requests", target)
            compare(f"a plain model, {case}", each([PLAIN, MOCK], measure), times, "requests")

            times = bench.size(10, 2)  # Each turn adds to the history, so there are few.
            clients = {
                OVER_JAC: on(OURS, partial(turns, bench.size(rounds, 5), times)),
                OVER_HTTP: on(OURS, partial(requests, fields, times)),
            }
            compare(f"a JAC turn after {rounds} tool rounds", clients, times, "turns")

        links = bench.size(100, 3)
        chains = each([OURS, *rust], partial(chain, links))
        compare("a link in a stored chain of 100", chains, links, "links", 2)
        for length in (links, 10 * links):
            if bench.wants(case := f"the store's growth for a link in a chain of {length:,}"):
                with started(OURS, upstream.port) as fresh:
                    empty = stored_bytes(fresh)
                    chain(length, fresh)
                    bench.figure(case, (stored_bytes(fresh) - empty) / length / 1024, "KiB")

        streams, count = bench.size(50, 2), bench.size(100, 3)
        for language in ("English", "Chinese"):
            measure = partial(tokens, language, streams, count)
            contenders = each(everyone, measure)
            contenders[OVER_JAC] = on(OURS, partial(measure, over_jac=True))
            case = f"a token on 50 streams, {language}"
            compare(case, contenders, streams * count, "tokens", 0.8)
