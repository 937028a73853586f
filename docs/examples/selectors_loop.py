"""A JAC client on a `selectors` loop: it uploads a file, asks about it, and runs a tool.

JAC_API_KEY=secret python selectors_loop.py ws://127.0.0.1:8765 notes.txt '/call add {"a":1,"b":2}'
"""

import os
import selectors
import socket
import sys
from pathlib import Path
from time import monotonic

import jac_proto as jac


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def react(conn, event, now):
    match event:
        case jac.SessionReady():
            conn.send_file(jac.MemorySource(Path(path).name, Path(path).read_bytes()), now)
        case jac.FileDone(transfer) if transfer.sending:
            conn.send_message(question, now, attachments=[transfer])
        case jac.FileDone(file=file):
            print(f"\nreceived {file.name}, {len(file.data)} bytes")
        case jac.AssistantChunk(content):
            print(content, end="", flush=True)
        case jac.ToolCall(name, arguments, call_id):
            try:
                conn.send_tool_output(call_id, TOOLS[name](**arguments), now)
            except Exception as error:  # Only its type, since its text may quote a secret.
                conn.send_tool_output(call_id, type(error).__name__, now, is_error=True)
        case jac.AssistantDone():
            conn.end(now)  # Files that are on their way still arrive.
        case jac.FileFailed(error=why) | jac.ErrorMessage(message=why) | jac.Closed(why) if why:
            sys.exit(str(why))


url, path, question = sys.argv[1:]
TOOLS = {"add": add}
specs = [jac.Tool(function).spec for function in TOOLS.values()]
key = os.environ.get("JAC_API_KEY")
conn = jac.ClientConnection(url, monotonic(), api_key=key, tools=specs, inbox=jac.MemoryInbox())
if conn.url.secure:
    sys.exit("this example has no TLS; give it a ws:// URL")

with socket.create_connection((conn.url.host, conn.url.port)) as sock:
    sock.setblocking(False)
    selector = selectors.DefaultSelector()
    selector.register(sock, selectors.EVENT_READ)
    unsent = b""
    while True:
        now = monotonic()
        conn.handle_timer(now)
        conn.run_jobs(now)
        if events := conn.events():
            for event in events:
                react(conn, event, now)
            continue  # A command may have made new jobs.
        unsent = unsent or conn.data_to_send(64 * 1024)
        if conn.finished and not unsent:
            break
        selector.modify(sock, selectors.EVENT_READ | (selectors.EVENT_WRITE if unsent else 0))
        deadline = conn.next_deadline()
        for _, ready in selector.select(None if deadline is None else deadline - now):
            if ready & selectors.EVENT_WRITE:
                unsent = unsent[sock.send(unsent) :]
            elif data := sock.recv(256 * 1024):
                conn.receive_data(data, monotonic())
            else:
                conn.receive_eof(monotonic())
