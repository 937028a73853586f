"""A peer that writes the wire by hand, and a source and a sink that can be made to fail."""

import hashlib
import itertools
import json
import random
import struct

from jac_proto import (
    ClientSession,
    FileDone,
    FileFailed,
    FixedWindow,
    Limits,
    MemoryInbox,
    MemorySource,
    ServerSession,
    Sink,
    StoredFile,
)

DATA = random.Random(0).randbytes(1000)
KEEPING = ["interrupted", "no_space", "io_error", "timeout", "a reason of the future"]
DISCARDING = ["cancelled", "checksum_mismatch", "source_changed", "bad_partial", "flow_violation"]


def sha(data):
    return hashlib.sha256(data).hexdigest()


def message(kind, transfer_id, **fields):
    return {"type": f"file.{kind}", "transfer_id": transfer_id, **fields}


def cancel(transfer_id, reason):
    return message("cancel", transfer_id, reason=reason)


def reject(transfer_id, reason):
    return message("reject", transfer_id, reason=reason)


def resume(token, **more):
    return {"resume": {"token": token, **more}}


class Raw:
    """Talks to one ready session of ours. Each call returns what that session then sends.

    Binary messages come back as `(transfer_id, offset, bytes)`. While `disk` is false, file jobs
    start but do not end.
    """

    def __init__(self, role, window=400, limits=None, **options):
        self.now, self.disk, self.jobs, self.events = 0.0, True, [], []
        self.inbox = options.setdefault("inbox", MemoryInbox())
        options |= {"window": FixedWindow(window), "limits": Limits(**limits or {})}
        if role == "server":
            self.session, first = ServerSession(0.0, **options), {"type": "session.declare"}
        else:
            self.session = ClientSession(0.0, **options)
            first = {"type": "session.ready", "server_caps": ["file.transfer"]}
        self.ids = itertools.count(1 if role == "server" else 2, 2)
        self.send(first)

    def take(self, budget=2**30):
        session = self.session
        while True:
            self.jobs += iter(lambda: session.next_job(self.now), None)
            if not (self.disk and self.jobs):
                break
            self.finish_job()
        self.events += session.events()
        return [_parse(each) for each in session.messages_to_send(budget)]

    def finish_job(self):
        job = self.jobs.pop(0)
        job.run()
        self.session.finish_job(job, self.now)

    def release(self):
        self.disk = True
        return self.take()

    def send(self, *messages):
        for each in messages:
            if isinstance(each, tuple):
                each = struct.pack(">BxxxIQ", 1, *each[:2]) + each[2]
            self.session.receive_message(json.dumps(each) if type(each) is dict else each, self.now)
        return self.take()

    def wait(self, seconds):
        """Wakes the session only when it asks to be woken."""
        end, sent = self.now + seconds, []
        while (due := self.session.next_deadline()) is not None and due <= end:
            self.now = max(self.now, due)
            self.session.handle_timer(self.now)
            later = self.session.next_deadline()
            assert later is None or later > self.now, "a deadline was left in the past"
            sent += self.take()
        self.now = end
        return sent

    def hang_up(self):
        self.session.receive_close(None, self.now)
        return self.take()

    def offer(self, size=1000, name="a.bin", **fields):
        """Offers a file, whose id becomes `self.id`."""
        self.id = next(self.ids)
        return self.send(message("offer", self.id, name=name, size=size, **fields))

    def feed(self, data=DATA, start=0):
        """Sends `data[start:]` in pieces that any window here allows."""
        for offset in range(start, len(data), 100):
            assert self.send((self.id, offset, data[offset : offset + 100]))[0]["credit"]

    def complete(self, data=DATA):
        return self.send(message("complete", self.id, sha256=sha(data)))

    def start(self, source=None):
        """Has our session offer a file, whose id becomes `self.id`."""
        self.transfer = self.session.send_file(source or MemorySource("a.bin", DATA), self.now)
        (offer,) = self.take()
        self.id = offer["transfer_id"]
        return offer

    def accept(self, credit=1000, **fields):
        return self.send(message("accept", self.id, credit=credit, **fields))

    @property
    def endings(self):
        """`done`, or the reason for the failure, of each transfer that has ended."""
        return [
            event.error.reason if isinstance(event, FileFailed) else "done"
            for event in self.events
            if isinstance(event, FileDone | FileFailed)
        ]


def _parse(sent):
    if isinstance(sent, str):
        return json.loads(sent)
    assert sent[:4] == b"\x01\0\0\0"
    return (*struct.unpack_from(">IQ", sent, 4), sent[16:])


class Spy(Sink):
    """A sink that is its own inbox. It notes its calls, and raises what `faults` holds for one."""

    token = "token"

    def __init__(self, prefix=b"", **faults):
        self.data, self.offset, self.sha256 = bytearray(prefix), len(prefix), sha(prefix)
        self.faults, self.calls = faults, []

    def note(self, name, *arguments):
        self.calls.append((name, *arguments))
        if name in self.faults:
            raise self.faults[name]

    def __call__(self, offer):
        self.offer = offer
        self.note("open")
        return self

    def read(self, offset, size):
        return self.data[offset : offset + size]

    def write(self, data):
        self.note("write", len(data))
        self.data += data

    def checkpoint(self, offset, sha256):
        self.note("checkpoint", offset, sha256)

    def publish(self, sha256):
        self.note("publish")
        return StoredFile("stored.bin", len(self.data), sha256)

    def close(self, keep):
        self.note("close", keep)


class File(MemorySource):
    """A source whose `data` can be edited, and which counts how often it is open."""

    def __init__(self, data=DATA, token=None, **faults):
        super().__init__("a.bin", b"")
        self.data, self.token, self.faults = data, token, faults
        self.opened, self.edited = 0, False

    def fault(self, name):
        if name in self.faults:
            raise self.faults[name]

    def open(self):
        self.fault("open")
        self.opened += 1
        return len(self.data)

    def read(self, offset, size):
        self.fault("read")
        return self.data[offset : offset + size]

    def changed(self):
        return self.edited

    def close(self):
        self.opened -= 1
        self.fault("close")
