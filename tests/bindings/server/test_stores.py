"""Stored and background responses, in memory, in SQLite and in PostgreSQL.

A test gets two workers that share a database. With memory, both are the same server.
"""

import contextlib
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from jac_bindings._driver.server import store_jobs
from jac_bindings.asgi import App
from jac_bindings.models import Upstream
from jac_bindings.threads import Responses, connect, serve
from jac_proto import Limits, TurnError
from jac_proto.responses import RetryPolicy, StatusError, TextDelta
from tests.bindings.asgi_hosts import serve_asgi, until
from tests.bindings.http_support import KEYS, events_in, every_server, http_client, post
from tests.bindings.runtimes import leftovers
from tests.bindings.support import Gated, RawClient
from tests.databases import PASSWORD

every_store = pytest.mark.parametrize("database", ["memory", "sqlite", "postgres"], indirect=True)
only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


@pytest.fixture
def model():
    return Gated()


class Worker:
    """A server, with our client, openai's and a bare one for ann, and a bare one for bob."""

    def __init__(self, parent, server):
        stack = parent.enter_context(contextlib.ExitStack())
        self.close = stack.close
        self.server = stack.enter_context(server)
        retry = RetryPolicy(retries=0)
        self.ours = stack.enter_context(Responses(self.server.url, api_key="key-ann", retry=retry))
        self.http = stack.enter_context(http_client(self.server))
        self.bob = stack.enter_context(http_client(self.server, "key-bob"))
        http = openai.DefaultHttpxClient(verify=False)
        client = openai.OpenAI(
            base_url=self.server.url + "/v1", api_key="key-ann", max_retries=0, http_client=http
        )
        self.openai = stack.enter_context(client).responses

    def create(self, text, previous=None, **fields):
        """The JSON of a new response, or of the error."""
        body = {"input": text, "previous_response_id": previous and previous["id"], **fields}
        return self.http.post("/responses", json=body).json()

    def has(self, response):
        return {200: True, 404: False}[self.http.get(f"/responses/{response['id']}").status_code]


@pytest.fixture
def workers(database, model):
    """Starts two workers with the given limits, and checks that they leave nothing behind."""

    def start(model=model, **limits):
        options = {"keys": KEYS, "store": database.store, "limits": Limits(**limits)}
        first = Worker(stack, serve(model, **options))
        if database.store == "memory":
            return first, first
        return first, Worker(stack, serve(model, **options))

    with leftovers(), contextlib.ExitStack() as stack:
        yield start
        model.go.set()


def text_of(response):
    return response["output"][-1]["content"][0]["text"]


def texts(items):
    return [item["content"][0]["text"] for item in items]


# Stored responses


@every_store
def test_any_worker_continues_fetches_lists_and_deletes(workers):
    a, b = workers()
    one = a.ours.create(input="1")
    two = b.openai.create(model="m", input="2", previous_response_id=one.id)
    three = a.openai.create(model="m", input="恐龙\0", previous_response_id=two.id)
    assert three.output_text == b.ours.retrieve(three.id).text == "1+2+恐龙\0"
    assert b.openai.retrieve(three.id) == three
    assert texts(a.ours.input_items(two.id)) == ["1", "1", "2"]
    listed = b.openai.input_items.list(two.id, order="desc", limit=2)
    assert [item.content[0].text for item in listed] == ["2", "1", "1"]

    b.openai.delete(two.id)
    with pytest.raises(openai.NotFoundError):
        a.openai.retrieve(two.id)
    with pytest.raises(StatusError) as caught:
        a.ours.create(input="x", previous_response_id=two.id)
    assert caught.value.code == "previous_response_not_found"
    assert b.ours.create(input="4", previous_response_id=three.id).text == "1+2+恐龙\0+4"


@every_store
def test_an_item_can_be_referred_to_on_any_worker_until_its_response_is_deleted(workers):
    a, b = workers()
    first = a.create("1")
    items = [{"type": "item_reference", "id": first["output"][0]["id"]}]
    items.append({"role": "user", "content": "2"})
    assert texts(a.ours.input_items(b.create(items)["id"])) == ["1", "2"]
    assert b.bob.post("/responses", json={"input": items}).is_client_error
    a.ours.delete(first["id"])
    assert b.create(items)["error"]["type"] == "invalid_request_error"


@every_store
def test_another_user_can_do_nothing_with_a_response(workers):
    a, b = workers()
    for response in a.create("1"), a.create("wait", background=True):
        path = f"/responses/{response['id']}"
        tries = [b.bob.get(path + rest) for rest in ("", "/input_items", "?stream=true")]
        tries += [b.bob.post(path + "/cancel"), b.bob.delete(path)]
        assert [each.status_code for each in tries] == [404] * 5
        body = {"input": "x", "previous_response_id": response["id"]}
        assert "previous_response_not_found" in b.bob.post("/responses", json=body).text
    assert a.ours.retrieve(response["id"]).running


@every_store
def test_a_stored_response_continues_an_unstored_one_of_its_websocket(workers):
    a, b = workers()
    with Responses(a.server.url, api_key="key-ann", websocket=True) as client:
        unstored = client.create(input="1", store=False)
        stored = client.create(input="2", previous_response_id=unstored.id)
    assert b.ours.create(input="3", previous_response_id=stored.id).text == "1+2+3"
    assert not b.has({"id": unstored.id})


def test_a_conversation_goes_on_after_a_restart(workers):
    a, b = workers()
    last = None
    for number in range(30):
        last = a.create(str(number), last)
    a.close()
    b.close()
    c, _ = workers()
    assert c.http.get(f"/responses/{last['id']}").json() == last
    assert text_of(c.create("30", last)) == "+".join(map(str, range(31)))


def test_deleting_the_last_response_that_uses_an_item_removes_its_bytes(workers, database):
    a, b = workers()
    first = a.create("ammonite " * 2000)
    left, right = a.create("belemnite", first), b.create("crinoid", first)
    b.ours.delete(first["id"])
    a.ours.delete(left["id"])
    words = "ammonite", "belemnite", "crinoid"
    assert [database.holds(word) for word in words] == [True, False, True]
    a.ours.delete(right["id"])
    assert not any(map(database.holds, words))
    assert (database.rows(), database.sql("SELECT size FROM jac_users")) == ([], [(0,)])


def test_an_unstored_response_and_a_jac_turn_write_nothing(workers, database):
    a, _ = workers()
    assert a.create("ammonite", store=False)["store"] is False
    assert a.create("ammonite", store=False, background=True)["error"]["param"]
    assert a.ours.stream(input="ammonite", store=False).result().text == "ammonite"
    with Responses(a.server.url, api_key="key-ann", websocket=True) as client:
        client.create(input="ammonite", store=False)
    with connect(a.server.ws_url, api_key="key-ann") as session:
        session.ask("ammonite").result()
    assert database.rows() == [] and not database.holds("ammonite")


def test_an_idle_server_removes_what_has_expired(workers, database, monkeypatch):
    monkeypatch.setattr(store_jobs, "_SWEEP_INTERVAL", 0.05)
    a, b = workers(database_lifetime=0.1)
    response = a.create("ammonite")
    assert response["store"] is True
    until(lambda: not database.holds("ammonite"))
    assert not b.has(response) and database.rows() == []


def test_past_a_users_size_the_conversation_continued_longest_ago_goes(workers, caplog):
    a, b = workers(max_user_database_size=100_000)
    bobs = a.bob.post("/responses", json={"input": "b" * 20_000}).json()
    first, second = a.create("1" * 15_000), b.create("2" * 15_000)
    again = a.create("and", first)
    third = b.create("3" * 15_000)
    assert [a.has(each) for each in (first, second, again, third)] == [True, False, True, True]

    large = a.create("4" * 60_000)
    assert (large["store"], text_of(large), b.has(large)) == (False, "4" * 60_000, False)
    assert f"{large['id']} was not stored" in caplog.text
    assert b.has(first) and b.bob.get(f"/responses/{bobs['id']}").is_success


@only_sqlite
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")
def test_only_the_account_can_read_the_files(workers, database):
    before = os.umask(0)
    try:
        workers()[0].create("1")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in database.path.parent.iterdir()] == [0o600] * 3


def test_an_app_holds_no_thread_or_connection_until_it_serves_and_so_may_fork(
    database, model, tmp_path
):
    with leftovers():
        app = App(model, store=database.store)
    assert app.key and not list(tmp_path.glob("*-wal"))


# Background responses


@every_store
def test_any_worker_reports_on_a_background_response_and_resumes_its_stream(workers, model):
    a, b = workers()
    started = a.openai.create(model="m", input="wait", background=True)
    assert (started.status, b.openai.retrieve(started.id).status) == ("queued", "in_progress")
    assert b.http.get(f"/responses/{started.id}/input_items").status_code == 409
    assert "error" in b.create("too soon", {"id": started.id})
    events = []
    with b.openai.retrieve(started.id, stream=True) as stream:
        while not events or events[-1].type != "response.output_text.delta":
            events.append(next(stream))
    with b.openai.retrieve(started.id, stream=True, starting_after=len(events) - 1) as stream:
        model.go.set()
        events += stream
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, events[-1].response.output_text) == ("response.completed", "wait done")
    assert list(a.openai.retrieve(started.id, stream=True)) == events
    assert b.ours.wait(started.id).text == "wait done"
    deltas = [each.delta for each in b.ours.resume(started.id) if isinstance(each, TextDelta)]
    assert deltas == ["wait", " done"]
    assert b.ours.create(input="2", previous_response_id=started.id).text == "wait+2"


@every_store
def test_any_worker_cancels_or_deletes_a_background_response(workers, model):
    a, b = workers()
    first, second = (a.create(f"wait {n}", background=True) for n in (1, 2))
    until(lambda: len(model.running) == 2)
    cancelled = b.openai.cancel(first["id"])
    assert (cancelled.status, cancelled.output_text) == ("cancelled", "wait 1")
    assert a.ours.cancel(first["id"]).status == "cancelled"
    until(lambda: model.running == ["wait 2"])
    b.ours.delete(second["id"])
    until(lambda: not model.running)
    assert not (a.has(second) or b.has(second))


@every_server
@only_sqlite
def test_a_background_response_outlives_its_client_on_every_server(visit, database, model):
    def client(port):
        with http_client(SimpleNamespace(url=f"http://127.0.0.1:{port}")) as http:
            body = {"input": "wait", "background": True, "stream": True}
            with http.stream("POST", "/responses", json=body) as stream:
                path = "/responses/" + next(events_in(stream.iter_lines()))["response"]["id"]
            other = http.post("/responses", json={"input": "wait", "background": True}).json()
            assert http.post(f"/responses/{other['id']}/cancel").json()["status"] == "cancelled"
            assert http.get(path).json()["status"] == "in_progress"
            model.go.set()
            events = list(events_in(http.get(path + "?stream=true&starting_after=0").iter_lines()))
            assert [each["sequence_number"] for each in events] == list(range(1, len(events) + 1))
            assert events[-1]["response"] == http.get(path).json()
        with Responses(f"http://127.0.0.1:{port}", api_key="key-ann", websocket=True) as ours:
            previous = events[-1]["response"]["id"]
            assert ours.create(input="2", previous_response_id=previous).text == "wait+2"

    visit(client, model, store=database.store)


@every_store
def test_the_gateway_runs_a_background_response_and_keeps_the_chain_itself(workers, model):
    records = []
    with serve(model, keys="up", on_record=records.append) as behind:
        a, b = workers(Upstream(behind.url, "m", "up"))
        dropped = a.ours.create(input="wait", background=True)
        until(lambda: model.running)
        assert b.ours.cancel(dropped.id).status == "cancelled"
        until(lambda: not model.running)
        started = a.ours.create(input="wait", background=True)
        model.go.set()
        assert b.ours.resume(started.id).result().text == "wait done"
        assert b.ours.create(input="2", previous_response_id=started.id).text == "wait+2"
    assert [record.outcome for record in records] == ["disconnected", "completed", "completed"]


def test_a_response_whose_lease_has_run_out_has_failed_for_good(workers, database, model):
    a, b = workers()
    started = a.create("wait", background=True)
    until(lambda: database.sql("SELECT 1 FROM jac_events"))
    database.sql("UPDATE jac_runs SET lease = 1")
    failed = b.openai.retrieve(started["id"])
    assert (failed.status, failed.error.code) == ("failed", "worker_lost")
    until(lambda: not model.running)
    for worker in a, b:
        assert list(worker.openai.retrieve(started["id"], stream=True))[-1].response == failed


def test_a_silent_background_response_keeps_its_lease(workers, database):
    a, _ = workers(background_lease=1)
    a.create("silent", background=True)
    ((first,),) = database.sql("SELECT lease FROM jac_runs")
    until(lambda: database.sql("SELECT lease FROM jac_runs")[0][0] > first + 0.5)


@pytest.mark.parametrize("way", [serve, serve_asgi])
def test_max_user_runs_counts_background_and_detached_runs(way, model):
    options = {"keys": KEYS, "limits": Limits(max_user_runs=2, close_timeout=0.5)}
    with leftovers(), contextlib.ExitStack() as stack:
        a = Worker(stack, way(model, **options))
        started = a.create("wait", background=True)
        with RawClient(a.server, "key-ann") as peer:
            peer.declare(client_caps=["session.resume"])
            peer.send("user.message", content="wait")
            until(lambda: len(model.running) == 2)
            peer.socket.socket.shutdown(2)
        for background in False, True:
            refused = a.http.post("/responses", json={"input": "x", "background": background})
            assert (refused.status_code, refused.json()["error"]["code"]) == (429, "max_user_runs")
        with connect(a.server.ws_url, api_key="key-ann") as session:
            with pytest.raises(TurnError, match="max_user_runs"):
                session.ask("x").result()
            assert a.bob.post("/responses", json={"input": "x"}).is_success
            a.ours.cancel(started["id"])
            assert session.ask("y").result().text.endswith("y")
        assert model.running == ["wait"]


# A store that is slow or fails


def test_a_slow_store_delays_only_the_answer_that_waits_for_it(database, model):
    with (
        leftovers(),
        serve_asgi(model, keys=KEYS, store=database.store) as server,
        http_client(server) as http,
        ThreadPoolExecutor() as pool,
    ):
        old = http.post("/responses", json={"input": "1"}).json()
        with database.locked():
            waiting = pool.submit(post, server.port, input="wait")
            until(lambda: model.running)
            model.go.set()
            until(lambda: not model.running)
            body = {"input": "2", "previous_response_id": old["id"], "store": False}
            assert text_of(http.post("/responses", json=body).json()) == "1+2"
            with connect(server.ws_url, api_key="key-ann") as session:
                assert session.ask("3").result().text == "3"
            assert not waiting.done()
        assert waiting.result().json()["store"] is True


def test_a_store_that_stays_locked_costs_no_answer_and_keeps_no_thread(workers, database, caplog):
    old = workers()[0].create("1")
    a, _ = workers(store_timeout=0.3)
    with database.locked(), ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(a.create, ["x"] * 12))
        assert {(text_of(each), each["store"]) for each in answers} == {("x", False)}
        until(lambda: a.http.get(f"/responses/{old['id']}").is_success)
    assert caplog.text.count("was not stored") >= 12


def test_while_the_store_fails_only_reads_and_background_requests_are_refused(
    workers, database, caplog
):
    a, _ = workers()
    old = a.create("1")
    path = f"/responses/{old['id']}"
    with database.broken():
        answer = a.create("ammonite")
        assert (text_of(answer), answer["status"], answer["store"]) == (
            "ammonite",
            "completed",
            False,
        )
        *_, last = events_in(
            a.http.post("/responses", json={"input": "x", "stream": True}).iter_lines()
        )
        assert (last["type"], last["response"]["store"]) == ("response.completed", False)
        for refused in (
            a.http.get(path),
            a.http.get(path + "/input_items"),
            a.http.delete(path),
            a.http.post("/responses", json={"input": "2", "previous_response_id": old["id"]}),
            a.http.post("/responses", json={"input": "2", "background": True}),
        ):
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert refused.json()["error"]["code"] == "store_unavailable"
    assert f"{answer['id']} was not stored" in caplog.text and "ammonite" not in caplog.text
    assert not a.has(answer) and text_of(a.create("2", old)) == "1+2"


@only_sqlite
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot remove an open file")
def test_nothing_is_called_stored_once_the_file_has_been_removed(workers, database):
    a, _ = workers()
    assert a.create("1")["store"] is True
    for path in database.path.parent.iterdir():
        path.unlink()
    assert a.create("2")["store"] is False and not database.path.exists()


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_workers_and_their_background_responses_outlast_a_restart_of_postgres(
    workers, cluster, model, caplog
):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "psycopg")
    a, b = workers()
    old, started = b.create("1"), a.create("wait", background=True)
    with cluster.stopped():
        assert a.create("x")["store"] is False
        refused = a.http.get(f"/responses/{old['id']}")
        model.go.set()
        until(lambda: f"{started['id']} was not stored" in caplog.text)
    assert text_of(b.create("2", old)) == "1+2"
    assert b.ours.resume(started["id"]).result().text == "wait done"
    assert refused.status_code == 503 and PASSWORD not in caplog.text + refused.text
