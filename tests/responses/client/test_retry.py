import pytest

from jac_proto.errors import ConnectionLost, HandshakeError
from jac_proto.responses import BadResponse, ResponseCut, ResponseFailed, RetryPolicy, StatusError

POLICY = RetryPolicy(retries=6, random=bytes)
NOW = "Wed, 21 Oct 2026 07:28:00 GMT"


def status(code, **headers):
    return StatusError("", code, headers={k.replace("_", "-"): v for k, v in headers.items()})


@pytest.mark.parametrize(
    "error",
    [
        *map(status, (408, 409, 429, 500, 503)),
        status(400, x_should_retry="true"),
        ConnectionLost(),
        ResponseCut(""),
    ],
)
def test_a_passing_failure_is_retried_after_waits_that_double(error):
    assert [POLICY.wait(error, n) for n in range(7)] == [0.5, 1, 2, 4, 8, 8, None]


@pytest.mark.parametrize(
    "error",
    [
        *map(status, (307, 400, 401, 404, 413)),
        status(500, x_should_retry="false"),
        status(429, retry_after="121"),
        status(429, retry_after="inf"),
        HandshakeError("certificate"),
        ResponseFailed("", 200),
        BadResponse("", 200),
    ],
)
def test_any_other_failure_is_not(error):
    assert POLICY.wait(error, 0) is None


def test_nothing_is_retried_once_output_was_delivered():
    assert POLICY.wait(ResponseCut(""), 0, delivered=True) is None


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry_after": "120"}, 120),
        ({"retry_after": "0"}, 0),
        ({"retry_after": "1.5"}, 1.5),
        ({"retry_after": "9", "retry_after_ms": "250"}, 0.25),
        ({"retry_after": "Wed, 21 Oct 2026 07:28:42 GMT", "date": NOW}, 42),
        ({"retry_after": "Wed Oct 21 07:28:42 2026", "date": NOW}, 42),
        ({"retry_after": "Wed, 21 Oct 2026 07:00:00 GMT", "date": NOW}, 0),
        *(({"retry_after": bad, "date": NOW}, 0.5) for bad in ("soon", "-1", "nan", "")),
    ],
)
def test_the_servers_wait_is_obeyed(headers, wait):
    assert POLICY.wait(status(429, **headers), 0) == wait


def test_jitter_takes_off_at_most_a_quarter():
    assert 0.375 < RetryPolicy(random=lambda n: b"\xff" * n).wait(status(500), 0) < 0.38
