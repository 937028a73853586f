"""Kills and restarts two `jac-proto serve` workers that share a store, behind real nginx.

    python -m tests.manual.kill_workers [postgres] [sqlite]

nginx has the configuration in docs/deployment.md, which pins no Responses request to a worker. The
workers are gateways to a model in this process. That model answers with a digest of all that it was
given, so a client can tell whether its whole history has arrived. The clients are httpx, which
repeats no request. The script needs nginx, PostgreSQL's programs and the extra `postgres`, makes a
cluster of its own, and takes about two minutes for each store.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import httpx
import trustme

from jac_bindings.threads import serve
from tests.bindings.server.test_deployment import MAIN_CONFIG, listening, printed
from tests.commands import COMMAND, KEY, environment
from tests.manual.real_software import free_port

CLIENTS = 20
LONGEST_CHAIN = 30
LONG_ANSWER = 15
PASSWORD = "the-password-of-this-cluster"


def digest(texts):
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()


def model(request):
    """Answers in eight pieces, over as many seconds as the question's first word says."""
    answer = digest([message.text for message in request.conversation])
    for start in range(0, len(answer), 8):
        time.sleep(float(request.message.text.split()[0]) / 8)
        yield answer[start : start + 8]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


class Cluster:
    """A PostgreSQL server in `folder`. PostgreSQL refuses to run as root."""

    def __init__(self, folder):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self.programs = Path(debian[-1] if debian else shutil.which("initdb")).parent
        self.folder, self.user = folder, "postgres" if os.getuid() == 0 else None
        port = free_port()
        self.url = f"postgresql://jac:{PASSWORD}@127.0.0.1:{port}/postgres"
        self.settings = f"-p {port} -c listen_addresses=127.0.0.1 -k {folder}"
        (folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(folder, self.user)
        self.run("initdb", "-U", "jac", "-A", "scram-sha-256", "--pwfile", "password")

    def run(self, program, *words):
        command = [self.programs / program, "-D", self.folder / "data", *words]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, capture_output=True)

    def start(self):
        self.run("pg_ctl", "start", "-l", "log", "-o", self.settings)

    def stop(self, mode="fast"):
        self.run("pg_ctl", "stop", "-m", mode)


class Worker:
    def __init__(self, store, upstream, log):
        self.port, self.log = free_port(), log
        self.command = [*COMMAND, "serve", "--port", str(self.port), "--store", store]
        self.command += ["--upstream", upstream, "--model", "digest"]

    def start(self):
        env = environment(JAC_UPSTREAM_KEY=KEY)
        self.process = subprocess.Popen(self.command, env=env, stdout=self.log, stderr=self.log)
        wait_until(lambda: listening(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, "a worker did not start"

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        return self.process.wait(60)


class Site:
    """Two workers and nginx, which last as long as `stack`."""

    def __init__(self, stack, folder, store):
        upstream = stack.enter_context(serve(model, port=0, keys=KEY))
        self.log = folder / "workers.log"
        log = stack.enter_context(self.log.open("a"))
        self.workers = [Worker(store, upstream.url, log) for _ in range(2)]
        for worker in self.workers:
            worker.start()
            stack.callback(worker.stop)

        authority, port = trustme.CA(), free_port()
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
        certificate.private_key_pem.write_to_path(folder / "key.pem")
        self.url, self.ssl = f"https://127.0.0.1:{port}", ssl.create_default_context()
        authority.configure_trust(self.ssl)
        here = {"443": f"127.0.0.1:{port}", "/etc/jac": folder}
        here |= {"8001": self.workers[0].port, "8002": self.workers[1].port}
        config = re.sub("|".join(here), lambda found: str(here[found[0]]), printed("nginx", "map"))
        (folder / "jac.conf").write_text(config)
        (folder / "nginx.conf").write_text(MAIN_CONFIG)
        command = ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"]
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        wait_until(lambda: listening(port))

    def client(self, worker=None):
        """A client of nginx, or of one worker."""
        url = f"http://127.0.0.1:{worker.port}" if worker else self.url
        options = {"verify": self.ssl, "timeout": 60, "trust_env": False}
        return httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, **options)


class Failed(Exception):
    """A request gave no completed response. The text says what it gave."""


def checked(reply):
    if reply.is_error:
        code = re.search(rb'"code":"(\w+)"', reply.read())
        raise Failed(f"{reply.status_code} {code[1].decode() if code else 'from nginx'}")
    return reply


def last_event(reply):
    """The response in a stream's last event. A client may act on that before the stream ends."""
    for line in checked(reply).iter_lines():
        if re.match(r'data: \{"type":"response\.(completed|incomplete|failed)"', line):
            return json.loads(line[6:])["response"]
    raise Failed("a cut stream")


def poll(http, response):
    while response["status"] in ("queued", "in_progress"):
        time.sleep(0.2)
        response = checked(http.get(f"/v1/responses/{response['id']}")).json()
    return response


def ask(http, link, question, **fields):
    """Continue `link`, which is an id and its history. Return the new link, if it was stored."""
    previous, history = link
    body = {"model": "digest", "input": question, "previous_response_id": previous, **fields}
    try:
        with http.stream("POST", "/v1/responses", json=body) as reply:
            streamed = fields.get("stream")
            response = last_event(reply) if streamed else json.loads(checked(reply).read())
        response = poll(http, response)
    except httpx.TransportError:
        raise Failed("a cut stream") from None
    if response["status"] != "completed":
        raise Failed(f"{response['status']} {(response['error'] or {}).get('code')}")
    answer = response["output"][0]["content"][0]["text"]
    if answer != digest([*history, question]):
        raise Failed("a wrong history")
    return (response["id"], (*history, question, answer)) if response["store"] else None


@contextlib.contextmanager
def chatting(site, lengths, ways):
    """Runs a client for each of `lengths`, the seconds of its answers. Gives what they saw."""
    stop, lock, links, outcomes = threading.Event(), threading.Lock(), [], Counter()

    def chat(number, seconds):
        random, link = Random(number), (None, ())
        with site.client() as http:
            while not stop.is_set():
                try:
                    new = ask(http, link, f"{seconds} {random.random()}", **random.choice(ways))
                    outcome = "stored" if new else "completed but not stored"
                except Failed as error:
                    new, outcome = None, str(error)
                    time.sleep(0.1)
                with lock:
                    outcomes[outcome] += 1
                if new:
                    links.append(new)
                    link = new if len(new[1]) < 2 * LONGEST_CHAIN else (None, ())

    with ThreadPoolExecutor(len(lengths)) as pool:
        clients = [pool.submit(chat, *each) for each in enumerate(lengths)]
        try:
            yield links, outcomes
        finally:
            stop.set()
        for client in clients:
            client.result()


def lost(site, links):
    """Continue each of `links`, and count the ways in which that fails."""

    def check(some):
        with site.client() as http:
            for link in some:
                try:
                    ask(http, link, "0 once more", store=False)
                except Failed as error:
                    yield str(error)

    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda start: list(check(links[start::4])), range(4))
        return Counter(failure for failures in found for failure in failures)


def kills(site, cluster, count):
    random = Random(0)
    with chatting(site, [0.3] * CLIENTS, [{}, {"stream": True}]) as (links, outcomes):
        for number in range(count):
            time.sleep(random.uniform(0.5, 1.5))
            (worker := random.choice(site.workers)).stop()
            worker.start()
            if cluster and number in (count // 3, 2 * count // 3):
                cluster.stop("fast" if number == count // 3 else "immediate")  # That is a crash.
                time.sleep(1)
                cluster.start()
    missing = lost(site, links)
    print(f"  {count} SIGKILLs: {dict(outcomes)}")
    print(f"  of {len(links)} stored responses, these could not be continued: {dict(missing)}")
    expected = {"stored", "a cut stream", "502 from nginx"}
    expected |= {"completed but not stored", "503 store_unavailable"} if cluster else set()
    return len(links) > count and not missing and set(outcomes) <= expected


def orphan(site):
    """Kill the worker of a background response that one client polls and another follows."""
    body = {"model": "digest", "input": "60 slowly", "background": True}
    owner, other = site.workers
    with site.client(owner) as first, site.client(other) as second, site.client() as http:
        response = checked(first.post("/v1/responses", json=body)).json()
        with second.stream("GET", f"/v1/responses/{response['id']}?stream=true") as stream:
            time.sleep(0.5)  # The lease is still new, so this is the longest wait.
            owner.stop()
            killed_at = time.monotonic()
            owner.start()
            polled, seconds = poll(http, response), time.monotonic() - killed_at
            followed = last_event(stream)
    ends = {(each["status"], (each["error"] or {}).get("code")) for each in (polled, followed)}
    print(f"  a background response whose worker was killed: {ends} after {seconds:.1f} s")
    return ends == {("failed", "worker_lost")} and seconds < 30


def rolling_restart(site):
    """Four more clients ask without a pause, so that requests arrive just as a worker stops."""
    ways = [{}, {"stream": True}, {"background": True}, {"background": True, "stream": True}]
    statuses = []
    with (
        chatting(site, [LONG_ANSWER] * CLIENTS, ways) as (links, long),
        chatting(site, [0] * 4, ways[:2]) as (_, short),
    ):
        time.sleep(2)
        for worker in site.workers:
            statuses.append(worker.stop(signal.SIGTERM))
            worker.start()
    missing = lost(site, links)
    print(f"  a rolling restart: {LONG_ANSWER} s answers {dict(long)}, instant ones {dict(short)}")
    print(f"  the workers exited with {statuses}; not continued: {dict(missing)}")
    return set(long + short) == {"stored"} and not missing and statuses == [0, 0]


def run(name, kill_count):
    with contextlib.ExitStack() as stack:
        folder, cluster = Path(stack.enter_context(tempfile.TemporaryDirectory())), None
        if name == "postgres":
            cluster = Cluster(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            cluster.start()
            stack.callback(cluster.stop)
        site = Site(stack, folder, cluster.url if cluster else str(folder / "responses.sqlite"))
        print(name)
        results = [kills(site, cluster, kill_count), orphan(site), rolling_restart(site)]
        log = site.log.read_text()
        if not (passed := all(results) and PASSWORD not in log and "Traceback" not in log):
            routine = re.compile("outcome=completed|are kept in|listening on")
            lines = [line for line in log.splitlines() if not routine.search(line)]
            nginx = (folder / "nginx.log").read_text().splitlines()
            lines += [line for line in nginx if "Connection refused" not in line][-10:]
            print(*lines[-40:], sep="\n", file=sys.stderr)
        print("  passes" if passed else "  FAILS", flush=True)
        return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stores", nargs="*", help="postgres or sqlite (default: both)")
    parser.add_argument("--kills", type=int, default=30)
    args = parser.parse_args()
    if unknown := set(args.stores) - {"postgres", "sqlite"}:
        parser.error(f"there is no store {unknown.pop()}")
    results = [run(name, args.kills) for name in args.stores or ("postgres", "sqlite")]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
