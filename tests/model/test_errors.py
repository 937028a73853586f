from http import HTTPStatus

import pytest

from jac_proto.errors import ModelError
from jac_proto.model import checked_error


def test_a_sound_error_keeps_every_field():
    fields = {"code": "slow_down", "param": "input", "type": "tokens", "retry_after": 1.5}
    error = checked_error(ModelError("wait", status=429, should_retry=True, **fields))
    assert (str(error), vars(error)) == ("wait", {"status": 429, "should_retry": True, **fields})


@pytest.mark.parametrize(
    ("field", "given", "sent"),
    [
        ("status", 200, None),
        ("status", "429", None),
        ("status", 429.0, None),
        ("status", True, None),
        ("status", HTTPStatus.BAD_GATEWAY, 502),
        ("code", 400, "400"),
        ("code", object(), None),
        ("param", "\ud83e", "\ufffd"),
        ("retry_after", float("nan"), None),
        ("retry_after", float("inf"), None),
        ("retry_after", -1, None),
        ("retry_after", "1\r\nx: y", None),
        ("should_retry", "no", None),
    ],
)
def test_a_field_that_no_peer_could_read_is_left_out(field, given, sent):
    assert getattr(checked_error(ModelError("x", **{field: given})), field) == sent


def test_the_message_is_never_empty_or_endless():
    assert str(checked_error(ModelError())) == "the model failed"
    assert len(str(checked_error("x" * 10**6))) == 10_000


def test_a_subclass_may_have_its_own_constructor():
    class Quota(ModelError):
        def __init__(self, user):
            self.user = user

    assert checked_error(Quota("ann")).status is None
