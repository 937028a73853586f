"""Whole transfers between our own client and server, in both directions."""

import random

import pytest

from jac_proto import FileDone, FixedWindow, Limits, MemoryInbox, MemorySource, SendFile
from jac_proto.testing import Link, Pair, Zeros, discard, script
from tests.transfer.support import File, sha

KIB = 1024
BIG = random.Random(1).randbytes(600 * KIB)


class Way:
    """One direction of a pair on a link of 1 MB/s."""

    def __init__(self, up, inbox=None, **options):
        self.inbox = inbox or MemoryInbox()
        options["inbox"] = self.inbox
        client = {**options, "reconnect": False}  # These files resume in a new session.
        self.pair = Pair(link=Link(rate=1e6, delay=0.01), client=client, server=options)
        self.up = up

    def start(self, source):
        return (self.pair.client if self.up else self.pair.server).send_file(source, self.pair.now)

    def send(self, source):
        transfer = self.start(source)
        self.pair.run_until(lambda: transfer.ended)
        return transfer

    def interrupt(self, source, silent=False):
        transfer = self.start(source)
        self.pair.run_until(lambda: transfer.offset > 200 * KIB)
        self.pair.cut(silent=silent)
        self.pair.run(5)
        self.pair.reconnect()
        return transfer

    @property
    def arrived(self):
        return [file.data for file in self.inbox.files]


@pytest.fixture(params=[True, False], ids=["up", "down"])
def up(request):
    return request.param


@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 4097, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1])
def test_sizes_around_a_chunk_and_a_window(up, size):
    way = Way(up, window=FixedWindow(64 * KIB), limits=Limits(max_chunk_size=4096))
    assert way.send(File(BIG[:size])).file.sha256 == sha(BIG[:size])
    assert way.arrived == [BIG[:size]]


def test_a_window_of_one_byte_still_moves_four_files(up):
    way = Way(up, window=FixedWindow(1))
    transfers = [way.start(File(BIG[:20])) for _ in range(4)]
    way.pair.run_until(lambda: all(transfer.ended for transfer in transfers))
    assert way.arrived == [BIG[:20]] * 4


@pytest.mark.parametrize("silent", [False, True])
def test_a_cut_transfer_resumes_without_resending(up, silent):
    way, source = Way(up), File(BIG)
    first, second = way.interrupt(source, silent), way.send(source)
    assert second.resumed_at >= first.offset > 0
    way.pair.run(100)
    assert (first.error.reason, way.arrived) == ("interrupted", [BIG])


@pytest.mark.parametrize("now", [b"!" + BIG[1:], BIG[: 100 * KIB]], ids=["edited", "shortened"])
def test_a_source_that_changed_between_attempts_arrives_as_it_is_now(up, now):
    way, source = Way(up), File(BIG)
    way.interrupt(source)
    source.data = now
    assert (way.send(source).resumed_at, way.arrived) == (0, [now])


def test_a_lost_confirmation_is_given_again_with_no_second_copy(up):
    way, source = Way(up), File(BIG)
    first = way.start(source)
    way.pair.run_until(lambda: way.arrived)
    way.pair.reconnect()
    second = way.send(source)
    assert (first.error.reason, second.resumed_at, way.arrived) == ("interrupted", len(BIG), [BIG])
    assert second.file.sha256 == sha(BIG)


def test_a_foreign_token_starts_from_zero_and_is_replaced(up):
    way, source = Way(up), File(BIG, token="someone else's")
    assert (way.send(source).resumed_at, way.arrived) == (0, [BIG])
    assert source.token != "someone else's"


class Count:
    """Stands in for SHA-256, which would take seconds over these sizes."""

    size = 0

    def update(self, data):
        self.size += len(data)

    def hexdigest(self):
        return f"{self.size:064x}"


def test_offsets_above_4_gib(up):
    start, block, written = 2**32 + 5, memoryview(bytes(2**20)), []

    def inbox(offer):
        sink = discard(offer)
        sink.offset, sink.sha256 = start, f"{start:064x}"
        sink.read, sink.write = source.read, lambda data: written.append(len(data))
        return sink

    source = Zeros(start + 100_000)
    source.read = lambda offset, size: block[:size]
    transfer = Way(up, inbox, new_hash=Count).send(source)
    assert (transfer.resumed_at, transfer.file.size) == (start, start + 100_000)
    assert sum(written) == 100_000


@pytest.mark.parametrize("edited", [False, True])
def test_a_download_that_must_start_again_is_offered_again_within_its_turn(edited):
    source = File(BIG)
    pair = Pair(
        lambda request: [SendFile(source)],
        Link(rate=1e6, delay=0.01),
        server={"make_source": lambda user, file: file.source},
    )
    [first] = pair.ask("go").transfers
    pair.run_until(lambda: first.offset > 100 * KIB)
    pair.reconnect()
    source.data = b"!" + BIG[1:] if edited else BIG
    turn = pair.ask("go")
    pair.run_until(lambda: all(transfer.ended for transfer in turn.transfers))
    assert [bool(each.resumed_at) for each in turn.transfers] == [not edited]
    assert [file.data for file in turn.files] == [source.data]


def test_a_turns_offers_precede_its_end_and_their_data_may_follow():
    files = [SendFile(BIG, f"{number}.bin") for number in range(6)]
    pair = Pair(script(files), Link(rate=1e6, delay=0.01))
    turn = pair.ask("files, please")
    assert len(turn.transfers) == 6 > len(turn.files)
    pair.run(10)
    assert [file.data for file in turn.files] == [BIG] * 6


@pytest.mark.parametrize("most", [1, 4])
def test_many_files_each_way_at_once_all_arrive_whatever_the_peers_limit(most):
    pair = Pair(link=Link(delay=0.01), server={"limits": Limits(max_transfers=most)})
    transfers = [
        end.send_file(MemorySource(f"{number}", BIG[:number]), pair.now)
        for number in range(60)
        for end in (pair.client, pair.server)
    ]
    pair.run_until(lambda: all(transfer.ended for transfer in transfers))
    assert [transfer.error for transfer in transfers] == [None] * 120
    assert {e.transfer.user for e in pair.server_events if isinstance(e, FileDone)} == {"default"}
