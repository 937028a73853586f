"""A lab that takes signed UAI-1 tasks over HTTP, and keeps them across a crash.

    python uai_lab.py FOLDER [SECONDS_FOR_A_STEP]

FOLDER holds the lab's private key (lab.jwk), and the curator's public key (curator.jwk) and
password (curator.token). The lab keeps its state there too. uai_async_task.py sets all this up.
"""

import hmac
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from jac_proto import uai
from jac_proto.limits import DEFAULT_LIMITS

FOLDER = Path(sys.argv[1])
STEP = float(sys.argv[2]) if len(sys.argv) > 2 else 0.2
STATE = FOLDER / "lab.state"
TOKEN = (FOLDER / "curator.token").read_bytes().strip()
LAB = uai.Author(uai.Party("service", "lab"))

lab = uai.Endpoint(
    LAB,
    keys={"curator": uai.Key((FOLDER / "curator.jwk").read_bytes())},
    saved=STATE.read_bytes() if STATE.exists() else None,  # Damaged state stops the lab here.
)
http = uai.HttpServer(lab, key=uai.Key((FOLDER / "lab.jwk").read_bytes()))
lock = threading.Lock()  # An endpoint is not thread-safe.


def save():
    """Replace the state in one step, so that a crash leaves the old or the new."""
    draft = STATE.with_suffix(".new")
    try:
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(lab.save())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(STATE)
    except OSError as error:  # To go on would be to promise what a restart forgets.
        print(f"the lab cannot save its state: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def record(reply):
    """What is recorded is what the next poll gets."""
    with lock:
        lab.send(reply, time.time())
        save()


def date_specimen(exchange):
    """The slow work, in two steps. After a restart, it skips a step that it has reported."""
    if exchange.state == "accepted":
        time.sleep(STEP)
        record(LAB.status(exchange.last, "running", time.time(), progress=50))
    time.sleep(STEP)
    result = {"specimen": exchange.request.body.subject, "million_years": 508}
    record(LAB.result(exchange.last, result, time.time()))


def start(exchange):
    print("working on", exchange.request.body.subject, flush=True)
    threading.Thread(target=date_specimen, args=[exchange], daemon=True).start()


def answer(headers, body, now):
    known = hmac.compare_digest(headers.get("authorization", "").encode(), b"Bearer " + TOKEN)
    outcome = http.receive(headers, body, now, requester="curator" if known else None)
    if isinstance(outcome, uai.HttpResponse):  # A refusal, or an earlier acceptance again.
        return outcome
    request, exchange = outcome.packet, outcome.exchange
    if exchange is None:  # A packet that asks for nothing.
        response = uai.HttpResponse(204, {}, b"")
    elif request.body.intent == "date" and request.delivery.mode == "async":
        response = http.answer(exchange, LAB.accept(request, now), headers, now)
    else:
        error = LAB.error(request, "unsupported_intent", "the lab only dates, as a task", now)
        response = http.answer(exchange, error, headers, now)
    save()  # Before the work starts and before the answer leaves.
    if response.status == 202:
        start(exchange)
    return response


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = max(0, int(self.headers.get("content-length", 0)))
        body = self.rfile.read(min(size, DEFAULT_LIMITS.max_packet_size + 1))
        with lock:
            response = answer(self.headers, body, time.time())
        self.write(response)

    def do_GET(self):
        with lock:
            response = http.poll(self.path, self.headers, time.time())
        self.write(response)

    def write(self, response):
        self.send_response(response.status)
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.send_header("content-length", len(response.body))
        self.end_headers()
        self.wfile.write(response.body)

    def log_message(self, *words):
        pass


with HTTPServer(("127.0.0.1", 0), Handler) as server:
    print("listening on port", server.server_port, flush=True)
    for unfinished in lab.unfinished(time.time()):
        start(unfinished)
    server.serve_forever()
