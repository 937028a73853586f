"""Two uvicorn workers behind nginx, set up with the very text of docs/deployment.md."""

import contextlib
import math
import os
import random
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from websockets.sync.client import connect as open_websocket

from benchmarks.relay import Relay
from jac_bindings.threads import Responses, connect
from jac_proto import Reconnected
from jac_proto.errors import JacError
from jac_proto.limits import Limits
from jac_proto.transfer.record import Record, decode
from tests.bindings.asgi_hosts import listen, until
from tests.bindings.http_support import need

MANUAL = Path(__file__).parents[3] / "docs" / "deployment.md"
KEY = "key-ann"
KEYS = [KEY, *(f"{KEY}-{number}" for number in range(30))]
"""One user's keys. nginx chooses a worker by the key, so some of them lead to each worker."""
SIZE = 3_000_000

# Appended to the manual's app.py: a model that waits for a sign, and shorter waits.
TEST_MODEL = """
import time
from jac_proto.limits import Limits

def model(request):
    yield str(os.getpid())
    while not os.path.exists(request.message.text):
        time.sleep(0.01)

limits = Limits(checkpoint_interval=0.05)
keys = {"ann": os.environ["ANNS_KEYS"].split()}
app = App(model, keys=keys, files="uploads", store="responses.sqlite", limits=limits)
"""
MAIN_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    include jac.conf;
}
"""


def printed(language, holding):
    blocks = re.findall(f"```{language}\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    (block,) = [block for block in blocks if holding in block]
    return block


def listening(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def site(tmp_path_factory, authority, tls):
    nginx, folder = need("nginx"), tmp_path_factory.mktemp("site")
    with listen() as front, listen() as first, listen() as second:
        ports = [sock.getsockname()[1] for sock in (front, first, second)]
    here = {"443": f"127.0.0.1:{ports[0]}", "8001": ports[1], "8002": ports[2], "/etc/jac": folder}

    def local(text):
        return re.sub("|".join(here), lambda match: str(here[match[0]]), text)

    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "app.py").write_text(printed("python", "App(") + TEST_MODEL)
    (folder / "jac.conf").write_text(local(printed("nginx", "upstream")))
    (folder / "nginx.conf").write_text(MAIN_CONFIG)
    environment = {**os.environ, "JAC_API_KEY": KEY, "ANNS_KEYS": " ".join(KEYS)}
    environment |= {"UVICORN_WS_PING_INTERVAL": "0.2", "UVICORN_WS_PING_TIMEOUT": "2"}

    with contextlib.ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment))
            stack.callback(process.kill)
            return process

        lines = local(printed("sh", "--port 8001")).splitlines()
        workers = [start(sys.executable, "-m", *line.split()) for line in lines]
        start(nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr")
        until(lambda: all(map(listening, ports)))
        workers = {worker.pid: worker for worker in workers}
        yield SimpleNamespace(port=ports[0], folder=folder, workers=workers, ssl=tls[1])


@pytest.fixture
def http(site):
    url, headers = f"https://127.0.0.1:{site.port}", {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=url, headers=headers, verify=site.ssl, timeout=20) as client:
        yield client


def test_an_event_arrives_while_the_model_still_waits(site, http):
    with http.stream("POST", "/v1/responses", json={"input": "sign", "stream": True}) as response:
        lines = response.iter_lines()
        assert any('"delta"' in line for line in lines)
        (site.folder / "sign").touch()
        assert "data: [DONE]" in list(lines)


def test_a_conversation_goes_on_with_either_worker(site, http):
    previous, workers = None, set()
    for _ in range(4):
        body = {"input": ".", "previous_response_id": previous, "padding": "a" * 2_000_000}
        response = http.post("/v1/responses", json=body).raise_for_status().json()
        previous = response["id"]
        workers.add(int(response["output"][0]["content"][0]["text"]))
    assert workers == set(site.workers)


def test_websocket_mode_passes_the_proxy(site):
    url = f"https://127.0.0.1:{site.port}"
    with Responses(url, api_key=KEY, ssl=site.ssl, websocket=True) as client:
        assert int(client.create(input=".").text) in site.workers


@pytest.mark.parametrize(
    ("path", "protocol"), [("jac/v1/session", "jac.v1"), ("v1/responses", "responses")]
)
def test_a_page_of_the_same_origin_can_open_a_websocket(site, path, protocol):
    host, offered = f"127.0.0.1:{site.port}", [protocol, f"bearer.{KEY}"]
    page = {"origin": f"https://{host}", "subprotocols": offered, "ssl": site.ssl}
    with open_websocket(f"wss://{host}/{path}", **page) as websocket:
        assert websocket.subprotocol == protocol


def test_a_session_comes_back_to_the_worker_that_has_it(site):
    with Relay(site.port) as relay:
        url = f"wss://127.0.0.1:{relay.port}"
        with connect(url, api_key=KEY, ssl=site.ssl) as session:
            events = session.events()
            for _ in range(4):
                relay.cut()
                assert next(events) == Reconnected(resumed=True)


class Upload:
    """One file, sent through a relay so that its sessions can be cut."""

    def __init__(self, site, relay, folder, name):
        self.site, self.url = site, f"wss://127.0.0.1:{relay.port}"
        self.tokens, self.path = folder / "tokens", folder / name
        self.path.write_bytes(random.Random(name).randbytes(SIZE))

    @contextlib.contextmanager
    def session(self, key=KEY, **options):
        """A session, and the worker that serves it."""
        options |= {
            "ssl": self.site.ssl,
            "tokens": self.tokens,
            "limits": Limits(close_timeout=0.2),
        }
        with connect(self.url, api_key=key, **options) as session:
            yield session, self.site.workers[int(session.ask(".").result().text)]

    def checkpointed(self):
        records = self.site.folder.glob("uploads/*/*/*.record")
        records = [decode(Record, path.read_bytes()) for path in records]
        return any(record.name == self.path.name and record.offset for record in records)

    def send_beside(self, first):
        for key in KEYS:
            with self.session(key) as (session, worker):
                if worker is not first:
                    return session.send_file(self.path)
        raise AssertionError("every key leads to the same worker")

    def assert_resumed(self, transfer):
        assert 0 < transfer.resumed_at < SIZE
        (stored,) = self.site.folder.glob(f"uploads/*/{self.path.stem}*")
        assert stored.read_bytes() == self.path.read_bytes()
        assert not list(self.site.folder.rglob("*.jacpart"))


def test_an_upload_resumes_on_the_other_worker_after_a_silent_cut(site, tmp_path):
    with Relay(site.port) as relay:
        upload = Upload(site, relay, tmp_path, "cut.bin")
        relay.cut_after(SIZE // 2, "up", tell_server=False)
        with upload.session(reconnect=False) as (session, first), pytest.raises(JacError):
            session.send_file(upload.path)
        upload.assert_resumed(upload.send_beside(first))


def test_a_session_and_its_upload_go_on_with_the_other_worker_after_a_kill(site, tmp_path):
    """This one comes last, since it costs a worker."""

    def kill_once_checkpointed(event):
        if upload.checkpointed():
            first.kill()
            relay.rate = math.inf

    with Relay(site.port, rate=SIZE / 5) as relay:
        upload = Upload(site, relay, tmp_path, "killed.bin")
        with upload.session(on_transfer=kill_once_checkpointed) as (session, first):
            upload.assert_resumed(session.send_file(upload.path))
            assert int(session.ask(".").result().text) != first.pid
