"""Two agents complete an async UAI-1 task over HTTP on loopback, signing every packet.

Needs the `signing` extra. Run it with no arguments.
"""

import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

from joserfc.jwk import ECKey

from jac_proto import uai
from jac_proto.limits import DEFAULT_LIMITS

CURATOR = uai.Author(uai.Party("agent", "curator"))
LAB = uai.Author(uai.Party("service", "lab"))
# Each party keeps its private key, and gives the other the public half.
curator_key, lab_key = (uai.Key(ECKey.generate_key("P-256").as_dict(private=True)) for _ in "ab")

lab = uai.Endpoint(LAB, keys={"curator": uai.Key(curator_key.public_jwk())})
lab_http = uai.HttpServer(lab, key=lab_key)
lab_lock = threading.Lock()  # An endpoint is not thread-safe.


def date_specimen(exchange):
    """The lab's slow work. Each packet that it records is what the next poll gets."""
    time.sleep(0.2)
    with lab_lock:
        lab.send(LAB.status(exchange.last, "running", time.time(), progress=50), time.time())
    time.sleep(0.2)
    result = {"specimen": exchange.request.body.subject, "million_years": 508}
    with lab_lock:
        lab.send(LAB.result(exchange.last, result, time.time()), time.time())


def answer(headers, body, now):
    outcome = lab_http.receive(headers, body, now)
    if isinstance(outcome, uai.HttpResponse):  # Invalid, unsigned, replayed or expired.
        return outcome
    request, exchange = outcome.packet, outcome.exchange
    if exchange is None:  # A packet that asks for nothing.
        return uai.HttpResponse(204, {}, b"")
    if request.body.intent == "date" and request.delivery.mode == "async":
        reply = LAB.accept(request, now)
        threading.Thread(target=date_specimen, args=[exchange]).start()
    else:
        reply = LAB.error(request, "unsupported_intent", "the lab only dates, as a task", now)
    return lab_http.answer(exchange, reply, headers, now)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = max(0, int(self.headers.get("content-length", 0)))
        body = self.rfile.read(min(size, DEFAULT_LIMITS.max_packet_size + 1))
        with lab_lock:
            response = answer(self.headers, body, time.time())
        self.write(response)

    def do_GET(self):
        with lab_lock:
            response = lab_http.poll(self.path, self.headers, time.time())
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


def ask_the_lab(connection):
    curator = uai.Endpoint(CURATOR, keys={"lab": uai.Key(lab_key.public_jwk())})
    client = uai.HttpClient(curator, key=curator_key)
    body = uai.IntentRequest(intent="date", subject="trilobite-17")
    request = CURATOR.packet(LAB.party, body, time.time(), mode="async", expires_in=60)
    exchange, post = client.post(request, time.time())

    connection.request("POST", "/uai", post.body, post.headers)
    while True:
        reply = connection.getresponse()
        outcome = client.receive(exchange, reply.status, reply.headers, reply.read(), time.time())
        if isinstance(outcome, uai.Refused):
            raise SystemExit(f"the lab's answer was refused: {outcome}")
        if outcome:  # None means no news.
            print(reply.status, exchange.state, outcome.packet.profile, outcome.report.level)
        if exchange.done:
            return exchange.last
        time.sleep(0.05)
        connection.request("GET", client.status_path(reply.headers))


with HTTPServer(("127.0.0.1", 0), Handler) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(ask_the_lab(HTTPConnection(*server.server_address, timeout=10)).body.result)
    server.shutdown()
