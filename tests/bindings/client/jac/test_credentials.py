"""`connect` with headers, and with a function as its key."""

import json
import threading

import pytest
from websockets.sync.server import serve

from jac_bindings.models import echo
from jac_proto.errors import JacError, LocalProtocolError
from tests.bindings.support import KEY, answer

SECRET = "tenant-0123456789"


async def test_headers_reach_the_server_and_stay_out_of_errors_and_traces(rt, tmp_path):
    def quote(ws):
        ws.recv()
        seen = f"{ws.request.headers['X-Tenant']} and {ws.request.headers['Authorization']}"
        ws.send(json.dumps({"type": "error", "code": 4001, "message": f"not {seen}", "also": seen}))

    trace = tmp_path / "trace"
    options = {"headers": {"X-Tenant": SECRET}, "api_key": lambda: "key-9876543210", "trace": trace}
    with serve(quote, "127.0.0.1", 0) as server:
        (thread := threading.Thread(target=server.serve_forever)).start()
        with pytest.raises(JacError, match=r"not \[key\] and Bearer \[key\]"):
            async with rt.connect(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", **options):
                pass
    thread.join()
    assert b"0123456789" not in trace.read_bytes() and b"9876543210" not in trace.read_bytes()


async def test_a_key_function_is_called_or_awaited_or_refused_at_set_up(rt):
    async def later():
        return KEY

    async with rt.serve(echo, keys=KEY) as server:
        for key in [lambda: KEY] if rt.blocking else [lambda: KEY, later]:
            async with rt.connect(server.ws_url, api_key=key) as session:
                assert await answer(session, "hi") == "hi"
        if rt.blocking:
            with pytest.raises(LocalProtocolError, match="async"):
                rt.connect(server.ws_url, api_key=later)


@pytest.mark.parametrize("option", [{"headers": {"a": "b"}}, {"api_key": lambda: KEY}])
async def test_neither_goes_unencrypted_to_another_host(rt, option):
    with pytest.raises(LocalProtocolError, match="allow_cleartext"):
        rt.connect("ws://host.test", **option)
