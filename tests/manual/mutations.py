"""Breaks rules of the core one at a time, in a copy of the tree, and sees a test fail for each.

python -m tests.manual.mutations
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]

# A rule, its file, the code that keeps it, and what replaces that.
MUTATIONS = [
    ("A second declare gets 4002", "session/dispatch", "rule.otherwise", "Code.OUT_OF_ORDER"),
    (
        "A declare has 5 seconds",
        "session/server",
        "+ limits.declare_timeout",
        "+ limits.declare_timeout + 1",
    ),
    (
        "One turn at a time",
        "wire/messages",
        'message", "client", {IDLE: TURN',
        'message", "client", {TURN: TURN, IDLE: TURN',
    ),
    (
        "Eight rounds of tools",
        "session/server_turn",
        ">= (most",
        "> (most",
    ),
    ("seq counts from 1", "session/server_turn", "self.count = 0", "self.count = -1"),
    (
        "Hidden thinking stays so",
        "session/server_turn",
        '_expose == "always"',
        '_expose != "on_done"',
    ),
    ("A role sends only its messages", "session/dispatch", "rule.sender == channel.role", "False"),
    ("Closed comes once", "session/base", "_reported_close = True", "_reported_close = False"),
    ("No file without its digest", "transfer/receiver", "sha256 != self._sender_sha256 or ", ""),
    (
        "Data has no gaps",
        "transfer/receiver",
        "offset != self._received",
        "offset < self._received",
    ),
    ("Credit binds the sender", "transfer/receiver", "end > self.transfer.granted or ", ""),
    (
        "A sender keeps to its credit",
        "transfer/sender",
        "BLOCK, transfer.granted - position,",
        "BLOCK,",
    ),
    ("A resume checks the prefix", "transfer/sender", "and resume.sha256", "and False"),
    ("Four transfers at once", "transfer/manager", "taken >= most", "taken > most"),
    ("Transfer ids only rise", "transfer/manager", "id <= self._peer_id", "id < self._peer_id"),
    (
        "A client's frames are masked",
        "_transport/websocket/lane",
        " and data[1] & MASKED == mask_bit",
        "",
    ),
    (
        "A message has a largest size",
        "_transport/websocket/frames",
        "_missing > self._limits.max_message_size",
        "_missing > self._limits.max_message_size + 1",
    ),
    ("A pong repeats its ping", "_transport/websocket/connection", "bytes(ping.payload)", 'b""'),
    ("The accept key is checked", "_transport/websocket/client", "!= [self._accept]", "== []"),
    ("No key in the clear", "_transport/http/credentials", "url.is_loopback or", "True or"),
    (
        "Two keys count as none",
        "_transport/http/credentials",
        "len(values) == 1",
        "len(values) >= 1",
    ),
    ("A request has one length", "_transport/http/server", 'b"content-length" in fields or ', ""),
    ("An error fails a response", "responses/assembly", 'response.get("error") and', "False and"),
    (
        "Items that share an index stay apart",
        "responses/assembly",
        "named.get((index, kind))",
        "named.get((index, None))",
    ),
    (
        "A model's calls wait for its end",
        "responses/relay",
        "        if whole:",
        "        if True:",
    ),
    ("A long string is UTF-8", "responses/server/body", " _check_utf8(data)\n", " pass\n"),
    (
        "Half a summary is no compaction",
        "responses/server/compaction",
        'response.status == "completed"',
        "True",
    ),
    ("A client's item is not dropped", "responses/server/items", "or not from_client", "or True"),
    ("Decoded parts are paid for", "responses/server/source", "_PART_SIZE * parts", "0"),
]


def mutated(file, old, new):
    source = (ROOT / "jac_proto" / f"{file}.py").read_text("utf-8")
    assert source.count(old) == 1, f"{old!r} stands {source.count(old)} times in {file}"
    return source.replace(old, new)


def first_failure(tree, file):
    package = (
        file.split("/")[0].lstrip("_").replace("wire", "session")
    )  # Sessions act on the table.
    # Cached bytecode would outlive a mutation of the same size that is undone within a second.
    words = [sys.executable, "-B", "-m", "pytest", "-xq", "--timeout=20", f"tests/{package}"]
    output = subprocess.run(words, cwd=tree, capture_output=True, text=True).stdout
    failures = [line.split()[1] for line in output.splitlines() if line.startswith("FAILED ")]
    return failures[0].partition("[")[0] if failures else None


def main():
    survivors = 0
    with tempfile.TemporaryDirectory() as tree:
        for name in ("jac_proto", "tests"):
            shutil.copytree(ROOT / name, Path(tree, name))
        shutil.copy(ROOT / "pyproject.toml", tree)
        for rule, file, old, new in MUTATIONS:
            path = Path(tree, "jac_proto", f"{file}.py")
            path.write_text(mutated(file, old, new), "utf-8")
            failure = first_failure(tree, file)
            shutil.copy(ROOT / "jac_proto" / f"{file}.py", path)
            print(f"{rule}: {failure or 'NO TEST FAILED'}", flush=True)
            survivors += failure is None
    sys.exit(survivors)


if __name__ == "__main__":
    main()
