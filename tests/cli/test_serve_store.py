"""Where `jac-proto serve` keeps responses, and how it stops."""

import contextlib
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jac_bindings.threads import serve
from tests.bindings.asgi_hosts import until
from tests.bindings.http_support import events_in, http_client
from tests.bindings.server.test_shutdown import refuses
from tests.bindings.support import Gated
from tests.cli.test_serve import FIRST, SECOND
from tests.commands import KEY, serving
from tests.databases import PASSWORD

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs signals and permission bits")


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def place(run_serve, state, caplog):
    """Gives where the command says that it keeps responses."""
    caplog.set_level("INFO", "jac_proto.command")

    def place(*words, **options):
        assert run_serve(*map(str, words), **options)[0] == 0
        return caplog.messages[-1].removeprefix("stored responses are kept in ")

    return place


@posix
def test_by_default_a_conversation_outlives_the_process_in_a_private_file(state):
    with serving(stderr=subprocess.PIPE) as server, http_client(server, KEY) as http:
        first = http.post("/responses", json={"input": "1"}).json()
        said = server.process.stderr.readline()
        server.process.kill()
    (path,) = state.glob("jac-proto/responses/*.sqlite")
    assert said.endswith(f" stored responses are kept in {path}\n")
    assert [each.stat().st_mode & 0o777 for each in (path, path.parent)] == [0o600, 0o700]
    with serving() as server, http_client(server, KEY) as http:
        assert http.get(f"/responses/{first['id']}").json() == first


def test_the_default_file_is_named_by_the_key_or_the_key_files_path(place, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text(f"ann {FIRST}\n")
    by_key, by_file = place(key=FIRST), place("--key-file", tmp_path / "a")
    assert len({by_key, by_file, place(key=SECOND), place("--key-file", tmp_path / "b")}) == 4
    (tmp_path / "a").write_text(f"ann {SECOND}\n")
    monkeypatch.chdir(tmp_path)
    assert (place(key=FIRST), place("--key-file", "a")) == (by_key, by_file)
    assert FIRST not in by_key


def test_memory_is_used_if_asked_for_or_with_a_made_key_or_an_unusable_folder(place, state):
    assert place("--store", "memory") == "memory"
    assert place(key="") == "memory, since the server has made a key of its own"
    assert not state.exists()
    state.write_text("a file")
    assert place().startswith(f"memory, since {state / 'jac-proto' / 'responses'} cannot be used")


def test_a_named_store_is_said_without_its_password(place, database, state):
    assert place("--store", database.store, key="") == database.name
    assert PASSWORD not in database.name and not state.exists()


def test_a_damaged_store_stops_the_command_even_if_it_is_the_default(place, run_serve):
    with open(path := place(), "wb") as file:
        file.write(b"no database" * 100)
    for words in [], ["--store", path]:
        status, err, _ = run_serve(*words)
        assert (status, err.count("\n")) == (1, 1) and f"the store {path} cannot be used" in err


@pytest.mark.parametrize("seconds", ["-1", "inf", "soon"])
def test_a_bad_drain_is_wrong_usage(run_serve, seconds):
    status, err, _ = run_serve(f"--drain={seconds}")
    assert status == 2 and "must be a number of seconds" in err


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limit")
def test_a_full_disk_costs_no_answer(state):
    import resource

    with serving(stderr=subprocess.PIPE) as server, http_client(server, KEY) as http:
        old = http.post("/responses", json={"input": "1"}).json()
        before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (200_000, before[1]))
        large = http.post("/responses", json={"input": "a" * 300_000}).json()
        assert (large["status"], large["store"]) == ("completed", False)
        fetched = [http.get(f"/responses/{each['id']}").status_code for each in (old, large)]
        assert fetched == [200, 404]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)
        assert http.post("/responses", json={"input": "a" * 300_000}).json()["store"] is True
        http.close()
        server.process.terminate()
        assert f"{large['id']} was not stored" in server.process.stderr.read()


@contextlib.contextmanager
def answering(*words):
    """A gateway with one open stream. It has the `model`, and the `last` response as a future."""

    def read():
        body = {"input": "wait", "stream": True}
        with (
            http_client(server, KEY) as http,
            http.stream("POST", "/responses", json=body) as reply,
        ):
            begun.set()
            return list(events_in(reply.iter_lines()))[-1]["response"]

    begun = threading.Event()
    with (
        serve(model := Gated(), keys="up") as behind,
        ThreadPoolExecutor(1) as pool,
        serving("--upstream", behind.url, "--model", "m", *words, JAC_UPSTREAM_KEY="up") as server,
    ):
        server.model, server.last = model, pool.submit(read)
        assert begun.wait(30)
        yield server


@posix
def test_sigterm_gives_running_work_the_drain_and_not_close_timeout():
    with answering("--limit", "close_timeout=0.1") as server:
        server.process.terminate()
        until(lambda: refuses(server.port))
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.3)
        server.model.go.set()
        assert server.last.result().items() >= {"status": "completed", "store": True}.items()
        assert server.process.wait(20) == 0


@posix
@pytest.mark.parametrize(
    "number, words",
    [
        (signal.SIGTERM, "--drain 0 --limit close_timeout=1000"),
        (signal.SIGINT, "--drain 1000 --limit close_timeout=0.5"),
    ],
)
def test_work_that_outlasts_its_signals_time_fails_as_a_shutdown(number, words):
    with answering(*words.split()) as server:
        server.process.send_signal(number)
        assert server.process.wait(20) == 0
        assert server.last.result()["error"]["code"] == "shutdown"


@posix
def test_ctrl_c_during_the_drain_ends_the_process_at_once():
    with answering("--drain", "1000") as server:
        server.process.terminate()
        until(lambda: refuses(server.port))
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == -signal.SIGINT
