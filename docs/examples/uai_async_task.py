"""A curator gives a signed task to uai_lab.py, kills the lab, and still gets the result.

Needs the `signing` extra. Run it with no arguments.
"""

import contextlib
import json
import secrets
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

from joserfc.jwk import ECKey

from jac_proto import uai

CURATOR = uai.Author(uai.Party("agent", "curator"))
TOKEN = secrets.token_hex()
# Each party keeps its private key, and gives the other the public half.
curator_key, lab_key = (ECKey.generate_key("P-256") for _ in range(2))
curator = uai.Endpoint(CURATOR, keys={"lab": uai.Key(lab_key.as_dict(private=False))})
client = uai.HttpClient(curator, key=uai.Key(curator_key.as_dict(private=True)))


@contextlib.contextmanager
def running_lab(folder):
    """A connection to the lab, which is killed without warning afterwards."""
    command = [sys.executable, Path(__file__).with_name("uai_lab.py"), folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as lab:
        try:
            yield HTTPConnection("127.0.0.1", int(lab.stdout.readline().split()[-1]), timeout=10)
        finally:
            lab.kill()


def post(connection, request):
    exchange, message = client.post(request, time.time())
    headers = message.headers | {"authorization": f"Bearer {TOKEN}"}
    connection.request("POST", "/uai", message.body, headers)
    return exchange


def follow(connection, exchange):
    """Read the answer to a POST, and poll until the task ends."""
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


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "lab.jwk").write_text(json.dumps(lab_key.as_dict(private=True)))
    Path(folder, "curator.jwk").write_text(json.dumps(curator_key.as_dict(private=False)))
    Path(folder, "curator.token").write_text(TOKEN)
    body = uai.IntentRequest(intent="date", subject="trilobite-17")
    request = CURATOR.packet(
        uai.Party("service", "lab"), body, time.time(), mode="async", expires_in=60
    )
    with running_lab(folder) as connection:
        post(connection, request)
        connection.getresponse().read()  # Drop the acceptance, as if it had been lost.
    with running_lab(folder) as connection:
        print(follow(connection, post(connection, request)).body.result)
