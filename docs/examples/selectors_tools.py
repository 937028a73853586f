"""Tools with approval over either protocol, on one `selectors` loop and the core alone.

JAC_API_KEY=secret python selectors_tools.py jac ws://127.0.0.1:8765 '/call refund {"euros": 20}'
Say `responses` in place of `jac` to use the Responses API.
"""

import os
import selectors
import socket
import sys
from time import monotonic

import jac_proto as jac
from jac_proto import responses as api


def refund(euros: int) -> str:
    """Pay a customer back."""
    return f"paid {euros}"


def run_tools():
    """Perform the runner's actions, and yield each answer. Slow tools would need threads."""
    while action := runner.next_action():  # It is either an ApproveCall or a StartCall.
        try:
            outcome = runner.finish(action, action.run())
        except Exception as error:
            outcome = runner.finish(action, error=error)
        if outcome:
            yield outcome


def react(event, now):
    match event:
        case jac.SessionReady():
            conn.send_message(question, now, runner=runner)
        case jac.ToolCall():  # The session has already added the call to the runner.
            for outcome in run_tools():
                conn.answer_call(outcome, now)
        case api.Finished(response) if (calls := rounds.receive(response)) is not None:
            for call in calls:
                runner.add(call, toolbox)
            rounds.answer([outcome.result() for outcome in run_tools()])
            conn.send_request(api.Operation.create(rounds.request, websocket=True), now)
        case jac.AssistantChunk(content=text) | api.TextDelta(delta=text):
            print(text, end="", flush=True)
        case jac.AssistantDone() | api.Finished():
            conn.end(now)
        case jac.ErrorMessage(message=why) | jac.Closed(why) | api.Failed(why) if why:
            sys.exit(str(why))


protocol, url, question = sys.argv[1:]
toolbox = jac.Toolbox([refund], approve=lambda call: call.arguments["euros"] <= 50)
runner, key = jac.ToolRunner(), os.environ["JAC_API_KEY"]
if protocol == "jac":
    conn = jac.ClientConnection(url, monotonic(), api_key=key, tools=toolbox)
else:
    conn = api.ResponsesWebSocket(url, monotonic(), api_key=key)
    rounds = api.ToolLoop(api.build_request(input=question, tools=toolbox.specs))
    conn.send_request(api.Operation.create(rounds.request, websocket=True), monotonic())
if conn.url.secure:
    sys.exit("this example has no TLS; give it a ws:// URL")

with socket.create_connection((conn.url.host, conn.url.port)) as sock:
    selector = selectors.DefaultSelector()
    selector.register(sock, selectors.EVENT_READ)
    while not conn.finished:
        while data := conn.data_to_send():
            sock.sendall(data)
        deadline = conn.next_deadline()
        if selector.select(None if deadline is None else deadline - monotonic()):
            if data := sock.recv(256 * 1024):
                conn.receive_data(data, monotonic())
            else:
                conn.receive_eof(monotonic())
        conn.handle_timer(monotonic())
        for event in conn.events():
            react(event, monotonic())
