"""Breaks rules one at a time, in a copy of the tree, and sees a test fail for each.

python -m tests.manual.mutations [WORD ...]

With words, it breaks only the rules that have one of them in their name or their file's.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]

# A rule, its file in the core or the bindings, the code that keeps it, and what replaces that.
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
    (
        "An unknown field is refused",
        "gateway/walls",
        "Rule.REFUSED or not past_output",
        "Rule.REFUSED",
    ),
    ("A key has one spelling", "gateway/walls", "key.casefold() in keys", "False"),
    ("An unknown tool is refused", "gateway/walls", "if kind not in self._allowed:", "if False:"),
    (
        "No item of the operator's",
        "gateway/walls",
        "if _names_a_stored_item(kind, passed):",
        "if False:",
    ),
    (
        "An upstream reads no local file",
        "gateway/walls",
        "if not _is_web_address(url):",
        "if False:",
    ),
    (
        "No count above what was sent",
        "session/delivery",
        "received <= sent:",
        "received <= sent + 1:",
    ),
    ("A count never falls", "session/delivery", "self.confirmed <= received", "0 <= received"),
    (
        "A resume attempt counts once",
        "session/resume",
        "attempt > self._attempt",
        "attempt >= self._attempt",
    ),
    ("A token is found for its user", "session/resume", "[user, token]", "[token]"),
    ("A session resumes for its user", "session/server", "wanted.user == self.user and ", ""),
    (
        "A session resumes for its token",
        "session/server",
        "utf8(request.resume_token)",
        "utf8(token)",
    ),
    (
        "A stored response is its user's",
        "store/database",
        '"id = ? AND owner = ? AND',
        '"id = ? AND owner = COALESCE(owner, ?) AND',
    ),
    ("A stored item is its user's", "store/database", "[user, item_id]", "[item_id]"),
    (
        "Only its user cancels a stored run",
        "store/database",
        'owner = ?)"""',
        'owner = COALESCE(owner, ?))"""',
    ),
    ("A local run is its user's", "responses/server/background", "run.user == user and ", ""),
    ("A cancel stops the model", "responses/server/background", "reply.cancel(now)", "pass"),
    (
        "A cancel reaches another worker",
        "responses/server/background",
        "if not run and isinstance(",
        "if False and isinstance(",
    ),
    (
        "A request id is checked whole",
        "_support/request_ids",
        '{1,64}").fullmatch',
        '{1,64}").match',
    ),
    ("A request id has 64 characters", "_support/request_ids", "{1,64}", "{1,65}"),
    (
        "A turn's bad request id is ignored",
        "session/server",
        "valid_request_id(message.request_id)",
        "message.request_id",
    ),
]

# The tests to try first for a file, where they are not in the test file of the same name.
NEAREST = {
    "_support/request_ids": ["session/test_ids.py", "bindings/test_request_ids.py"],
    "session/delivery": ["session/test_resume.py"],
    "session/server": ["session/test_ids.py", "session/test_opening.py", "session/test_resume.py"],
    "session/server_turn": ["session/test_server_turns.py", "session/test_server_tools.py"],
    "store/database": ["responses/server/test_storage.py", "responses/server/test_background.py"],
    "wire/messages": ["session/test_server_turns.py", "session"],
}


def source_path(file):
    """Return the file's path from the root of a tree."""
    core = Path("jac_proto", f"{file}.py")
    return core if (ROOT / core).exists() else Path("bindings", "jac_bindings", f"{file}.py")


def mutated(file, old, new):
    source = (ROOT / source_path(file)).read_text("utf-8")
    assert source.count(old) == 1, f"{old!r} stands {source.count(old)} times in {file}"
    return source.replace(old, new)


def tests_for(file):
    """Return the test files and folders for a source file, the nearest first."""
    mirror = Path(file.lstrip("_"))
    names = [
        mirror.with_name(f"test_{mirror.name}.py"),
        *NEAREST.get(file, ()),
        *mirror.parents[:-1],
    ]
    return [Path("tests", name) for name in names if (ROOT / "tests" / name).exists()]


def first_failure(tree, file):
    words = [sys.executable, "-m", "pytest", "-xq"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([tree, os.path.join(tree, "bindings")])}
    env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": os.path.join(tree, "bytecode")}
    for tests in tests_for(file):
        done = subprocess.run([*words, tests], cwd=tree, env=env, capture_output=True, text=True)
        for line in done.stdout.splitlines():
            if line.startswith("FAILED "):
                # A busy machine can cause a timeout too, so the reader has to judge those.
                note = " (by a timeout)" if "Failed: Timeout" in done.stdout else ""
                return line.split()[1].partition("[")[0] + note
        assert done.returncode == 0, done.stdout + done.stderr
        words.append(f"--ignore={tests}")
    return None


def main():
    words = sys.argv[1:] or [""]
    # Every mutation is made first, so that a stale one stops the run at once.
    chosen = [
        (rule, file, mutated(file, old, new))
        for rule, file, old, new in MUTATIONS
        if any(word in rule or word in file for word in words)
    ]
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        tree = os.path.join(folder, "tree")
        Path(folder, "shared").symlink_to(ROOT.parent / "shared")  # Many tests skip without it.
        no_bytecode = shutil.ignore_patterns("__pycache__")
        for name in ("jac_proto", "bindings", "tests"):
            shutil.copytree(ROOT / name, Path(tree, name), ignore=no_bytecode)
        shutil.copy(ROOT / "pyproject.toml", tree)
        for number, (rule, file, source) in enumerate(chosen):
            path = Path(tree, source_path(file))
            path.write_text(source, "utf-8")
            # Cached bytecode is used if the size and time match, so each mutation has its own time.
            os.utime(path, (number, number))
            failure = first_failure(tree, file)
            shutil.copy(ROOT / source_path(file), path)
            print(f"{rule}: {failure or 'NO TEST FAILED'}", flush=True)
            survivors += failure is None
    sys.exit(survivors)


if __name__ == "__main__":
    main()
