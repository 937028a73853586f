"""A gateway on a loop of its own, without TLS or WebSockets. Arguments: PORT UPSTREAM MODEL."""

import os
import socket
import sys
from select import select
from socketserver import ThreadingTCPServer
from threading import Lock
from time import monotonic, sleep, time

from jac_proto import Keys, ModelError
from jac_proto.gateway import Gateway
from jac_proto.responses import ResponsesConnection
from jac_proto.responses.server import Site


def step(machines):
    for sock, machine in machines.items():
        sock.sendall(b"".join(iter(machine.data_to_send, b"")))
    deadline = min(each.next_deadline() or 0 for each in machines.values())  # None once closed.
    for sock in select(list(machines), [], [], max(0, deadline - monotonic()))[0]:
        if data := sock.recv(65536):
            machines[sock].receive_data(data, monotonic())
        else:
            machines[sock].receive_eof(monotonic())
    for machine in machines.values():
        machine.handle_timer(monotonic())


def relay(reply, client):
    call = gateway.start(reply.request)
    while reply.active and (attempt := call.next_attempt()):
        sleep(attempt.delay)
        upstream = ResponsesConnection(url, monotonic(), api_key=os.environ.get("JAC_UPSTREAM_KEY"))
        upstream.send_request(attempt.operation, monotonic())
        with socket.create_connection((upstream.url.host, upstream.url.port), timeout=30) as sock:
            while reply.active and upstream.state in ("waiting", "reading"):
                step(client | {sock: upstream})
                for output in call.receive(upstream.events()):
                    reply.add(output, monotonic())
    reply.finish(monotonic())


def serve(sock, address, listener):
    client = site.connection(monotonic())
    while client.state not in ("closed", "upgraded"):
        for reply in client.events():
            try:
                relay(reply, {sock: client})
            except (ModelError, OSError) as error:
                reply.fail(error if isinstance(error, ModelError) else "no upstream", monotonic())
        step({sock: client})


url, gateway = sys.argv[2], Gateway(sys.argv[3])
site = Site(Keys({"me": os.environ["JAC_API_KEY"]}), time, model_name=gateway.names, lock=Lock())
with ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), serve) as listener:
    print("listening on port", listener.server_address[1], flush=True)
    listener.serve_forever()
