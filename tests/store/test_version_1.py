"""What release 0.1.0 stored still opens. That release wrote the folder `version-1`."""

import shutil
import time
from pathlib import Path

import pytest

from jac_bindings.store import Folder, Store, Tokens, as_source
from jac_proto import Offer
from tests.store.support import finish, visible

DATA = b"0123456789" * 10
WRITTEN_AT = 1798880333


@pytest.mark.parametrize(
    ("name", "offset"), [("三叶虫.bin", 40), ("whole.bin", 100), ("download.bin", 70)]
)
def test_its_token_record_and_partial_resume(tmp_path, monkeypatch, name, offset):
    monkeypatch.setattr(time, "time", lambda: WRITTEN_AT + 60)
    stored = Path(__file__).with_name("version-1")
    root = shutil.copytree(stored, tmp_path / "copy", copy_function=shutil.copyfile)
    store = Store(root / "server")
    if name == "download.bin":
        tokens, folder = store.tokens("ann"), Folder(root / "inbox")
    else:
        tokens, folder = Tokens(root / "tokens", "ws://127.0.0.1:8765"), store.folder("ann")
    source = as_source(DATA, name, tokens)
    sink = folder(Offer(name, source.open(), token=source.token))
    source.close()
    assert sink.offset == offset
    assert finish(sink, DATA).name == name
    assert visible(folder.path)[name] == DATA
