"""Large files for the transfer benchmarks, in memory where the system has a place for them."""

import contextlib
import hashlib
import os
import random
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

from jac_proto._transport.websocket import masking

MIB = 1024 * 1024
BLOCK = random.Random(0).randbytes(MIB)


@cache
def digest(mebibytes):
    """The SHA-256 of that many blocks."""
    running = hashlib.sha256()
    for _ in range(mebibytes):
        running.update(BLOCK)
    return running.hexdigest()


@contextlib.contextmanager
def workplace(on_disk=False):
    """A temporary folder. Child processes find it with `here`."""
    memory = "/dev/shm" if os.path.isdir("/dev/shm") and not on_disk else None
    with tempfile.TemporaryDirectory(dir=memory) as name:
        os.environ["BENCHMARK_FOLDER"] = name
        yield Path(name)


@contextlib.contextmanager
def no_numpy():
    """Mask as an install without the `speedups` extra does."""
    masking.load_numpy.cache_clear()
    with mock.patch.dict(sys.modules):
        sys.modules["numpy"] = None
        yield
    masking.load_numpy.cache_clear()


def here():
    return Path(os.environ["BENCHMARK_FOLDER"])


def source(mebibytes):
    """A file of that many blocks."""
    path = here() / f"{mebibytes}.bin"
    if not path.exists():
        with path.open("wb") as file:
            for _ in range(mebibytes):
                file.write(BLOCK)
            os.fsync(file.fileno())
    return path


def clear():
    """Remove what earlier runs have received, so that none can resume."""
    for folder in here().glob("received*"):
        shutil.rmtree(folder)


class Receiver:
    """What any receiver must do: write, hash and, at the end, fsync."""

    def __init__(self):
        (folder := here() / "received").mkdir(exist_ok=True)
        self._file = (folder / "file").open("wb", buffering=0)
        self._hash = hashlib.sha256()

    def write(self, data):
        self._file.write(data)
        self._hash.update(data)

    def finish(self):
        with self._file:
            os.fsync(self._file.fileno())
        return self._hash.hexdigest()


def read(mebibytes, running, size):
    """What any sender must do: read and hash."""
    with source(mebibytes).open("rb", buffering=0) as file:
        while data := file.read(size):
            running.update(data)
            yield data
