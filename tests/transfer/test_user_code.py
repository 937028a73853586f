"""Sources, sinks and window policies are users' code. What they get wrong stays off the wire."""

import array
import math

import pytest

from jac_proto import FixedWindow, LocalProtocolError, MemorySource, Sink, Source, TransferError
from jac_proto.model import StoredFile
from jac_proto.wire.codec import FrameCodec
from tests.transfer.support import DATA, File, Spy, cancel, reject


def changed(thing, **attributes):
    vars(thing).update(attributes)
    return thing


@pytest.mark.parametrize(("size", "credit"), [(250.5, 250), (math.inf, 16 * 2**20), (-1, 1)])
def test_a_window_of_any_number_gives_whole_credit(raw, size, credit):
    peer = raw(window=size)
    (accept,) = peer.offer()
    assert (accept["credit"], type(accept["credit"])) == (credit, int)


@pytest.mark.parametrize("size", [None, "9", math.nan])
def test_a_window_that_is_no_number_fails_the_transfer_alone(raw, size):
    peer = raw(window=size)
    assert peer.offer() == [reject(peer.id, "io_error")]
    assert (peer.endings, peer.session.closed) == (["io_error"], None)


@pytest.mark.parametrize("fault", ["on_written", "on_round_trip", "size"])
def test_a_policy_that_breaks_later_fails_the_transfer_alone(raw, monkeypatch, fault):
    peer = raw()
    peer.offer()
    broken = property(lambda _: None) if fault == "size" else lambda *_: 1 / 0
    monkeypatch.setattr(FixedWindow, fault, broken, raising=False)
    assert peer.send((peer.id, 0, DATA[:100])) + peer.take() == [cancel(peer.id, "io_error")]
    assert (peer.endings, peer.session.closed) == (["io_error"], None)


def test_an_async_policy_is_refused(raw, monkeypatch):
    async def on_written(self, count, now): ...

    monkeypatch.setattr(FixedWindow, "on_written", on_written)
    with pytest.raises(LocalProtocolError, match="plain method on_written"):
        raw()


@pytest.mark.parametrize("base", [Source, Sink])
def test_an_async_method_is_refused_when_its_class_is_made(base):
    with pytest.raises(TypeError, match=r"Mine\.read .* cannot be async"):

        class Mine(base):
            async def read(self, offset, size): ...


@pytest.mark.parametrize(
    "wrong",
    [
        {"mime": 1},
        {"token": b"t"},
        *[{"open": lambda n=n: n} for n in (2.0, -1, 2**63, True, None)],
    ],
)
def test_a_source_with_a_wrong_value_is_closed_and_never_offered(raw, wrong):
    peer = raw()
    source = changed(File(), close=(closed := [1]).clear, **wrong)
    transfer = peer.session.send_file(source, 0)
    assert (peer.take(), peer.endings, closed) == ([], ["io_error"], [])
    assert f"Source.{next(iter(wrong))}" in transfer.error.detail


def test_a_name_that_is_not_text_is_refused(raw):
    with pytest.raises(LocalProtocolError, match="name must be a str, not int"):
        raw().session.send_file(MemorySource(5, b""), 0)


@pytest.mark.parametrize(
    ("data", "reason"), [("text", "io_error"), (array.array("H", b"eight..."), "source_changed")]
)
def test_what_a_source_reads_must_be_its_bytes(raw, data, reason):
    peer = raw()
    peer.start(File(data))
    assert peer.accept() == [cancel(peer.id, reason)]


@pytest.mark.parametrize(
    "wrong", [{"offset": 1.0}, {"offset": -1}, {"offset": 1001}, {"token": 5}, {"sha256": b""}]
)
def test_a_sink_with_a_wrong_value_is_closed_and_its_offer_rejected(raw, wrong):
    peer = raw(inbox=(sink := changed(Spy(), **wrong)))
    assert peer.offer() == [reject(peer.id, "io_error")]
    assert sink.calls[-1] == ("close", False)


def test_an_inbox_must_return_a_sink(raw):
    peer = raw(inbox=lambda offer: None)
    assert peer.offer() == [reject(peer.id, "io_error")]
    assert "must be Sink, not NoneType" in peer.events[-1].error.detail


@pytest.mark.parametrize("file", [None, StoredFile(5, 0, "")])
def test_a_sink_must_publish_a_named_file(raw, file):
    peer = raw(inbox=changed(Spy(), publish=lambda sha256: file))
    peer.offer(0)
    assert peer.complete(b"") == [cancel(peer.id, "io_error")]


def test_a_reason_that_is_not_text_is_sent_as_text(raw):
    peer = raw(inbox=Spy(write=TransferError(507)))
    peer.offer()
    assert peer.send((peer.id, 0, b"x")) == [cancel(peer.id, "507")]


def test_a_codec_whose_header_is_not_bytes_is_refused(raw):
    with pytest.raises(LocalProtocolError, match="header must be bytes, not str"):
        raw(frames=changed(FrameCodec(), header=lambda *_: "header"))


@pytest.mark.parametrize(
    "decode", [lambda _: (1, 0.0, b"x"), lambda _: (1, 0, "x"), lambda _: 1 / 0]
)
def test_a_codec_that_cannot_read_a_message_does_not_raise_into_the_loop(raw, decode):
    peer = raw(frames=changed(FrameCodec(), decode=decode))
    (error,) = peer.send((1, 0, b"x"))
    assert error["code"] == 4900
