"""Responses that were stored under version 1 of the schema can always be read and continued.

`version-1/responses.sql` is a dump of a file that a server wrote, and must never be changed. It has
a deleted response, and a background one that continues it. They expire in three centuries.
"""

import contextlib
import sqlite3
from pathlib import Path

from jac_bindings.threads import serve
from jac_proto import Memo
from tests.bindings.http_support import events_in, http_client

RESPONSE = "resp_f6946bf036717aef102dcd610cb41e0f"
ITEM = "msg_f6946bf036717aef102dcd610cb41e0f_0"


def load(database):
    dump = (Path(__file__).with_name("version-1") / "responses.sql").read_text("ascii")
    with contextlib.closing(database.connect()) as connection:
        if isinstance(connection, sqlite3.Connection):
            connection.executescript(dump)
        else:
            connection.execute(dump.replace(",X'", ",'\\x"))


def test_its_responses_are_fetched_streamed_continued_and_deleted(database):
    def model(request):
        seen.append([it.data if isinstance(it, Memo) else it.text for it in request.conversation])
        yield "ok"

    load(database)
    seen, path = [], f"/responses/{RESPONSE}"
    with (
        serve(model, keys={"安 ann": "key-ann"}, store=database.store) as server,
        http_client(server) as http,
    ):
        events = list(events_in(http.get(path + "?stream=true").iter_lines()))
        assert [each["delta"] for each in events if "delta" in each] == ["heard 三叶虫"]
        assert events[-1]["response"] == http.get(path).json()
        last = {"role": "user", "content": "last"}
        for body in (
            {"input": [last], "previous_response_id": RESPONSE},
            {"input": [{"type": "item_reference", "id": ITEM}, last]},
        ):
            assert http.post("/responses", json=body | {"store": False}).is_success
        assert http.delete(path).is_success
    assert seen == [
        ["one", {"n": 1}, "heard one", "三叶虫", {"n": 4}, "heard 三叶虫", "last"],
        ["heard 三叶虫", "last"],
    ]
    assert (database.rows(), database.sql("SELECT size FROM jac_users")) == ([], [(0,)])
