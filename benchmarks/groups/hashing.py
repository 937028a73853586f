"""SHA-256 as transfers use it, beside bare hashlib: while a file is read, and on resume."""

import hashlib
import time
from functools import partial

from benchmarks import files
from benchmarks.files import MIB
from benchmarks.harness import Timed
from jac_bindings._driver.file_jobs import ThreadedHash
from jac_bindings.models import echo
from jac_bindings.threads import connect, serve


def from_file(new_hash, mebibytes):
    running = new_hash()
    for _ in files.read(mebibytes, running, MIB):
        pass
    return running.hexdigest()


def resume(session, path):
    """The file is there already, so both sides only hash it again."""
    start = time.perf_counter()
    upload = session.send_file(path)
    assert upload.resumed_at == upload.size
    return Timed(time.perf_counter() - start, upload.file.sha256)


def run(bench):
    size = bench.size(256, 4)
    compare = partial(bench.compare, amount=size, unit="MiB", expected=files.digest(size))
    hashes = {"on a thread": ThreadedHash, "inline hashlib": hashlib.sha256}
    with files.workplace() as folder:
        path = files.source(size)
        compare("reading a file", {n: partial(from_file, new, size) for n, new in hashes.items()})
        with (
            serve(echo, files=folder / "received") as server,
            connect(server.ws_url, api_key=server.key) as session,
        ):
            session.send_file(path)
            compare(
                "the rehash on resume",
                {
                    "both sides at once": partial(resume, session, path),
                    "hashlib on the file once": partial(from_file, hashlib.sha256, size),
                },
            )
