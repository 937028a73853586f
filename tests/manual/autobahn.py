"""Runs the Autobahn test suite against the WebSocket layer, in both roles, on loopback.

    micromamba create -p DIR -c conda-forge python=2.7 pip
    DIR/bin/pip install autobahntestsuite
    python tests/manual/autobahn.py DIR/bin/wstest [--no-numpy]

The compression cases (12 and 13) are left out, since no extension is offered.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from jac_proto._transport.http.url import parse_url
from jac_proto._transport.websocket import ClientWebSocket, ServerWebSocket

HOST = "127.0.0.1"
AGENT = "jac-proto"
CASES = {"cases": ["*"], "exclude-cases": ["12.*", "13.*"], "exclude-agent-cases": {}}
PASSING = {"OK", "NON-STRICT", "INFORMATIONAL"}

# wstest listens on every interface and has no option for that, so its server is started from here.
LOOPBACK_SERVER = """
import json, sys
from autobahn.twisted.websocket import listenWS
from autobahntestsuite.fuzzing import FuzzingServerFactory
from twisted.internet import reactor
listenWS(FuzzingServerFactory(json.load(open(sys.argv[1]))), interface=sys.argv[2])
reactor.run()
"""


def converse(stream, websocket, echo=True):
    """Run the WebSocket until it closes, and return its last message."""
    last = None
    buffer = memoryview(bytearray(1 << 20))
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with stream:
        try:
            while True:
                stream.settimeout(60)
                stream.sendall(websocket.data_to_send())
                if websocket.closed:
                    break
                stream.settimeout(max(websocket.next_deadline() - time.monotonic(), 0.001))
                try:
                    size = stream.recv_into(buffer)
                except TimeoutError:
                    websocket.handle_timer(time.monotonic())
                    continue
                if not size:
                    websocket.receive_eof(time.monotonic())
                for last in websocket.receive_data(buffer[:size], time.monotonic()):
                    if echo and isinstance(last, str):
                        websocket.send_texts([last.encode()])
                    elif echo:
                        websocket.send_binary(b"", last)
            # The server closes TCP first. Reading on keeps a reset from destroying our Close.
            if isinstance(websocket, ServerWebSocket) or websocket.cause:
                stream.shutdown(socket.SHUT_WR)
            while stream.recv_into(buffer):
                pass
        except OSError:
            pass  # The suite's report judges a case that ends this way.
    return last


def as_server(wstest, folder):
    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(0.2)
        servers = [{"agent": AGENT, "url": f"ws://{HOST}:{listener.getsockname()[1]}"}]
        spec = write_spec(folder, servers=servers)
        command = [wstest, "--mode", "fuzzingclient", "--spec", spec]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as suite:
            while suite.poll() is None:
                try:
                    stream, _ = listener.accept()
                except TimeoutError:
                    continue
                websocket = ServerWebSocket(
                    time.monotonic(), path=None, subprotocol=None, authenticate=lambda key: AGENT
                )
                converse(stream, websocket)


def as_client(wstest, folder):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    url = parse_url(f"ws://{HOST}:{port}")

    def visit(target, echo=True):
        websocket = ClientWebSocket(url, time.monotonic(), target=target, subprotocol=None)
        return converse(socket.create_connection((HOST, port)), websocket, echo)

    spec = write_spec(folder, url=url.origin)
    command = [wstest.with_name("python"), "-u", "-c", LOOPBACK_SERVER, spec, HOST]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as suite:
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if suite.poll() is not None or probe.connect_ex((HOST, port)) == 0:
                        break
                time.sleep(0.1)
            for case in range(1, int(visit("/getCaseCount", echo=False)) + 1):
                visit(f"/runCase?case={case}&agent={AGENT}")
            visit(f"/updateReports?agent={AGENT}")
        finally:
            suite.terminate()


def write_spec(folder, **fields):
    folder.mkdir(parents=True)
    spec = folder / "spec.json"
    spec.write_text(json.dumps({"outdir": str(folder), **CASES, **fields}))
    return spec


def report(folder):
    """Print the verdicts, and tell whether all cases passed."""
    cases = json.loads((folder / "index.json").read_text())[AGENT]
    print(f"{folder.name}: {len(cases)} cases")
    seen = set()
    for aspect in ("behavior", "behaviorClose"):
        counts = Counter(case[aspect] for case in cases.values())
        seen |= set(counts)
        for verdict, count in counts.most_common():
            names = [name for name, case in cases.items() if case[aspect] == verdict != "OK"]
            print(f"  {aspect} {verdict}: {count}", *names)
    return bool(cases) and seen <= PASSING


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wstest", type=Path, help="the suite's command, beside its Python 2.7")
    parser.add_argument("--no-numpy", action="store_true", help="as without the speedups extra")
    args = parser.parse_args()
    if args.no_numpy:
        sys.modules["numpy"] = None
    reports = Path(tempfile.mkdtemp(prefix="autobahn-"))
    passed = True
    for role, run in (("server", as_server), ("client", as_client)):
        run(args.wstest, reports / role)
        passed &= report(reports / role)
    print(f"reports are in {reports}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
