"""Any mix of offers, crossing offers, cancels, delays, cuts, chat, and turns that yield files."""

import collections
import json
import random
import struct

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jac_proto import FileDone, FileFailed, FixedWindow, Limits, MemoryInbox, SendFile
from jac_proto.testing import Link, Pair
from tests.transfer.support import File, sha

WINDOW = 8192
LIMITS = Limits(max_chunk_size=1500, max_window_size=WINDOW, stall_timeout=20)
SIDES = st.sampled_from(["client", "server"])


class Audit:
    """Checks the messages that reach one end against what that end has sent."""

    def __init__(self, session):
        self.allowed, self.received = {}, {}
        take, receive = session.parts_to_send, session.receive_messages

        def take_output(budget):
            texts, frames = take(budget)
            for text in texts:
                self.sent(json.loads(text))
            return texts, frames

        def receive_messages(messages, now):
            for message in messages:
                if not isinstance(message, str):
                    self.data(*struct.unpack_from(">IQ", message, 4), len(message) - 16)
            receive(messages, now)

        session.parts_to_send, session.receive_messages = take_output, receive_messages

    def sent(self, message):
        if message["type"] in ("file.accept", "file.ack"):
            id, offset, credit = message["transfer_id"], message["offset"], message["credit"]
            assert offset <= self.received.setdefault(id, offset)
            assert self.allowed.get(id, 0) <= offset + credit <= offset + WINDOW
            self.allowed[id] = offset + credit

    def data(self, id, offset, size):
        assert offset == self.received[id]
        assert offset + size <= self.allowed[id]
        assert size <= LIMITS.max_chunk_size
        self.received[id] += size


class Transfers(RuleBasedStateMachine):
    @initialize(
        seed=st.integers(0, 99),
        job_time=st.sampled_from([0, 0.004, 0.1]),
        split=st.sampled_from([None, 700]),
        adaptive=st.booleans(),
    )
    def connect(self, seed, job_time, split, adaptive):
        self.inboxes = {"client": MemoryInbox(), "server": MemoryInbox()}
        options = {
            side: {
                "limits": LIMITS,
                "inbox": box,
                "window": None if adaptive else FixedWindow(5000),
            }
            for side, box in self.inboxes.items()
        }
        link = Link(rate=200_000, delay=0.01, jitter=0.01, split=split, buffer=6000)
        self.pair = Pair(self.model, link=link, job_time=job_time, seed=seed, **options)
        self.files, self.transfers, self.turn = [], [], None
        self.ends, self.gifts, self.giving, self.plans = [], {}, [], {}
        self.audit()

    def audit(self):
        self.pair.run(0)
        for end in (self.pair.client, self.pair.server):
            self.ends.append(end.session)
            Audit(end.session)

    def model(self, request):
        """Repeats the message, after the files that are planned for it."""
        planned, yielded = self.plans.get(request.message.text, ([], []))
        for gift in planned:
            yielded.append(gift)
            yield SendFile(gift)
        yield request.message.text

    def send(self, side, source):
        end = getattr(self.pair, side)
        source.transfer = end.send_file(source, self.pair.now)
        self.transfers.append(source.transfer)

    def is_open(self):
        return not (self.pair.client.closed or self.pair.server.closed)

    @precondition(is_open)
    @rule(
        sides=st.lists(SIDES, min_size=1, max_size=7),
        size=st.sampled_from([0, 1, 1500, 5000, 30_000]),
    )
    def offer(self, sides, size):
        for side in sides:
            source = File(random.Random(len(self.files)).randbytes(size))
            source.name, source.cancelled = f"{len(self.files)}", False
            self.files.append((side, source))
            self.send(side, source)

    @precondition(is_open)
    @rule()
    def resume(self):
        for side, source in self.files:
            if source.transfer.ended and source.transfer.error:
                self.send(side, source)

    @rule(side=SIDES, index=st.integers(0, 7), keep=st.booleans())
    def cancel(self, side, index, keep):
        end = getattr(self.pair, side)
        if running := [*end.session.transfers, *end.session._transfers._queued]:
            transfer = running[index % len(running)]
            if transfer.name not in self.gifts:
                self.files[int(transfer.name)][1].cancelled |= not keep
            end.cancel_transfer(transfer, self.pair.now, keep=keep)

    @precondition(is_open)
    @rule()
    def chat(self):
        if self.turn is None or self.turn.ended:
            self.turn = self.pair.client.send_message("你好", self.pair.now)

    @precondition(is_open)
    @rule(
        sizes=st.lists(st.sampled_from([0, 1500, 30_000, None]), min_size=1, max_size=6),
        uploads=st.integers(0, 8),
        again=st.booleans(),
        edit=st.booleans(),
    )
    def ask_for_files(self, sizes, uploads, again, edit):
        """A size of None is a file that cannot be opened. Those sent `again` may resume."""
        number, gifts = str(len(self.giving)), []
        if again and all(turn.ended and not self.busy(turn) for _, turn in self.giving):
            for old in list(self.gifts.values())[-6:]:
                gifts.append(File(old.data[::-1] if edit else old.data, old.token))
                gifts[-1].name = old.name
        for index, size in enumerate(sizes):
            data = random.Random(index).randbytes(size or 0)
            gifts.append(File(data, **({"open": OSError()} if size is None else {})))
            gifts[-1].name = f"gift {number}.{index}"
        self.gifts |= {gift.name: gift for gift in gifts}
        self.plans[number] = gifts, (yielded := [])
        self.giving.append((yielded, self.pair.client.send_message(number, self.pair.now)))
        self.offer(["client"] * uploads, 1500)

    def busy(self, turn):
        return not all(transfer.ended for transfer in turn.transfers)

    @precondition(is_open)
    @rule()
    def cancel_turn(self):
        if self.giving:
            self.pair.client.cancel_turn(self.pair.now, self.giving[-1][1])

    @rule(seconds=st.sampled_from([0, 0.005, 0.02, 0.06, 0.3, 3]))
    def wait(self, seconds):
        self.pair.run(seconds)

    @rule(seconds=st.sampled_from([0.1, 5, 25]))
    def stall(self, seconds):
        self.pair.stall(seconds)
        self.pair.run(seconds)

    @rule(silent=st.booleans(), after=st.sampled_from([0.02, 0.05, 0.2]))
    def cut(self, silent, after):
        self.pair.run(after)
        self.pair.cut(silent=silent)
        self.pair.reconnect()
        self.audit()

    @invariant()
    def at_most_four_flow(self):
        for end in self.ends:
            states = [transfer.state.value for transfer in end.transfers]
            assert states.count("flowing") + states.count("completed") <= 4

    def check_turns(self):
        """Each file that a model yielded is in its own turn's result, arrived or failed."""
        self.pair.run_until(lambda: all(t.ended and not self.busy(t) for _, t in self.giving))
        self.pair.run(1)
        for gifts, turn in self.giving:
            if not turn.done:
                continue
            ours = [each for each in turn.transfers if each.name in self.gifts]
            assert sorted(each.name for each in ours) == sorted(gift.name for gift in gifts)
            data = {gift.name: gift.data for gift in gifts}
            assert all(each.file.data == data[each.name] for each in ours if each.file)
            lost = [each for each in turn.transfers if not (each.file or each.declined)]
            assert bool(turn.error) == bool(lost) or turn.cancelled
        in_turns = {transfer for _, turn in self.giving for transfer in turn.transfers}
        for event in self.pair.client_events:
            if isinstance(event, FileDone) and event.transfer.name in self.gifts:
                assert event.transfer in in_turns

    def teardown(self):
        if not hasattr(self, "pair"):
            return
        pair = self.pair
        pair.run_until(lambda: not any(end.transferring for end in self.ends))
        if not self.is_open():
            self.cut(False, 0)
        # On a sound link everything now finishes. A deadlock or leaked credit would time out.
        pair.run(1)
        self.resume()
        self.chat()
        pair.run_until(lambda: not any(end.transferring for end in self.ends) and self.turn.ended)
        pair.run(1)
        self.check_turns()
        assert [source.transfer.error for _, source in self.files] == [None] * len(self.files)
        assert self.turn.text == "你好"

        events = [e for e in pair.client_events + pair.server_events if hasattr(e, "transfer")]
        endings = [e for e in events if isinstance(e, FileDone | FileFailed)]
        everyone = {*self.transfers, *[event.transfer for event in events]}
        assert collections.Counter(e.transfer for e in endings) == dict.fromkeys(everyone, 1)
        reasons = {
            e.error.reason
            for e in endings
            if isinstance(e, FileFailed) and e.transfer.name not in self.gifts
        }
        assert reasons <= {"cancelled", "interrupted", "timeout", "refused"}
        for side, source in self.files:
            inbox = self.inboxes["server" if side == "client" else "client"]
            copies = [file.data for file in inbox.files if file.name == source.name]
            assert copies == [source.data] or (source.cancelled and set(copies) == {source.data})
            assert (source.opened, source.transfer.file.sha256) == (0, sha(source.data))


TestTransfers = Transfers.TestCase
TestTransfers.settings = settings(max_examples=40, stateful_step_count=20)
