"""Drives a sink the way a transfer does."""

import errno
import hashlib
import os
import threading

from jac_proto.transfer.storage import Offer

DATA = bytes(range(1, 101))


def digest(data):
    return hashlib.sha256(data).hexdigest()


def offer(token=None, name="a.bin", size=100):
    return Offer(name, size, token=token)


def interrupt(folder, at=40, name="a.bin"):
    """Leave the first `at` bytes of DATA as a partial, and return the token."""
    sink = folder(offer(name=name))
    sink.write(DATA[:at])
    sink.checkpoint(at, digest(DATA[:at]))
    sink.close(keep=True)
    return sink.token


def finish(sink, data=DATA):
    """Check what the sink kept, send the rest and publish."""
    if sink.offset:
        assert sink.read(0, sink.offset) == data[: sink.offset]
        assert sink.sha256 == digest(data[: sink.offset])
    if sink.offset < len(data):
        sink.write(memoryview(data)[sink.offset :])
    stored = sink.publish(digest(data))
    sink.close(keep=True)
    return stored


def visible(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.is_file()}


def private(path, suffix="jacpart"):
    return sorted(path.rglob(f"*.{suffix}"))


def await_checkpoints(name="jac-checkpoint"):
    for thread in threading.enumerate():
        if thread.name == name:
            thread.join()


def await_sweeps():
    await_checkpoints("jac-sweep")


def failing(code=errno.EIO):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail
