from types import SimpleNamespace

import pytest

from jac_proto import ConnectionLost, HandshakeError, Limits, SessionError, TransferError
from jac_proto.transfer.reconnect import Reconnects

LOST = ConnectionLost("gone")


@pytest.fixture
def reconnects():
    found = Reconnects(Limits(max_reconnects=8))
    found.reached(0)
    return found


def test_a_server_that_was_never_reached_is_not_tried_again():
    assert Reconnects(Limits()).wait(LOST) is None


def test_the_wait_doubles_up_to_a_bound_until_max_reconnects(reconnects):
    waits = [reconnects.wait(LOST) for _ in range(9)]
    assert waits == [0.25, 0.5, 1, 2, 4, 8, 15, 15, None]


def test_only_progress_starts_the_count_again(reconnects):
    reconnects.wait(LOST)
    reconnects.reached(0)
    assert reconnects.wait(LOST) == 0.5
    reconnects.reached(1)
    assert reconnects.wait(LOST) == 0.25


@pytest.mark.parametrize(
    ("cause", "again"),
    [
        (None, True),
        (HandshakeError("busy", 503), True),
        (SessionError(1012, "restarting"), True),
        (HandshakeError("bad key", 401), False),
        (HandshakeError("bad certificate"), False),
        (SessionError(4900, "malformed"), False),
    ],
)
def test_only_trouble_that_may_pass_is_retried(reconnects, cause, again):
    assert (reconnects.wait(cause) is not None) == again


@pytest.mark.parametrize("reason", [None, "interrupted", "timeout", "cancelled", "no_space"])
def test_only_a_transfer_that_its_link_failed_is_resumed(reconnects, reason):
    transfer = SimpleNamespace(error=reason and TransferError(reason))
    assert reconnects.worth_resuming(transfer) == (reason in ("interrupted", "timeout"))
