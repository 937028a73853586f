"""The promises of the security model that only a whole client and server can show."""

import hmac
import logging
import socket
import ssl

import pytest

from jac_bindings.models import echo
from jac_proto import HandshakeError, Image, Keys
from jac_proto.session.channel import Channel
from jac_proto.wire.messages import FileAccept
from tests.bindings.support import KEY, talk


def test_a_key_is_compared_with_every_users_in_constant_time(monkeypatch):
    lengths, compare = [], hmac.compare_digest

    def spy(one, other):
        lengths.append((len(one), len(other)))
        return compare(one, other)

    monkeypatch.setattr(hmac, "compare_digest", spy)
    keys = Keys({"ann": "short", "bob": "a-much-longer-key"})
    assert [keys("short"), keys("wrong" * 50), keys(None)] == ["ann", None, None]
    assert lengths == [(32, 32)] * 6


async def test_a_server_never_fetches_an_image_url(rt):
    def model(request):
        yield request.attachments[0].url

    with socket.create_server(("127.0.0.1", 0)) as host:
        url = f"http://127.0.0.1:{host.getsockname()[1]}/fossil.png"
        async with (
            rt.serve(model, keys=KEY) as server,
            rt.Responses(server.url, api_key=KEY) as client,
        ):
            assert (await client.create(model="m", input=["what?", Image(url)])).text == url
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


async def test_a_certificate_for_another_name_is_refused(rt, authority, tls):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("other.test").configure_cert(context)
    async with rt.serve(echo, keys=KEY, ssl=context) as server:
        with pytest.raises(HandshakeError, match="mismatch"):
            await rt.connect(server.ws_url, api_key=KEY, ssl=tls[1]).open()


async def test_no_log_holds_a_key_or_a_resume_token(rt, caplog, monkeypatch, tmp_path):
    tokens, send = [], Channel.send

    def spy(channel, message, *text):
        if isinstance(message, FileAccept):
            tokens.append(message.meta.resume.token)
        send(channel, message, *text)

    monkeypatch.setattr(Channel, "send", spy)
    caplog.set_level(logging.DEBUG)
    server = {"files": tmp_path / "server", "on_transfer": lambda event: 1 / 0}
    async with talk(rt, echo, server, files=tmp_path / "client") as session:
        await session.send_file(bytes(3_000_000), "a.bin")
        await session.ask("/send a.bin").result()
        session.abort()
    assert len(tokens) == 2 and "a session has closed" in caplog.text
    assert not [secret for secret in (KEY, *tokens) if secret in caplog.text]
