import time

import pytest


@pytest.fixture
def pass_days(monkeypatch):
    """Moves the wall clock forward."""

    def move(days):
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() + days * 86_400)

    return move
