"""The blocking clients are generated from the async ones."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("ruff")
SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/unasync.py"))


@pytest.mark.parametrize("source, target", SCRIPT["PAIRS"], ids=lambda path: path.name)
def test_a_generated_file_matches_its_source(source, target):
    fresh = SCRIPT["tidy"](SCRIPT["unasync"](source), target)
    assert target.read_text("utf-8") == fresh, "run `python scripts/unasync.py`"


def test_only_the_drivers_coroutines_go_through_run_sync(tmp_path):
    (source := tmp_path / "source.py").write_text(
        '"""A module."""\n'
        "class AsyncThing:\n"
        "    async def __aenter__(self):\n"
        "        return ('é', await self.open(await driver.dial(await key())))\n"
        "    async def open(self, link): ...\n",
        "utf-8",
    )
    assert SCRIPT["unasync"](source).endswith(
        "class SyncThing:\n"
        "    def __enter__(self):\n"
        "        return ('é', self.open(run_sync(driver.dial(run_sync(key())))))\n"
        "    def open(self, link): ...\n"
    )
