import pytest

from jac_proto import Limits, LocalProtocolError, ToolCallDelta
from jac_proto.model import checked


@pytest.mark.parametrize(
    "fields",
    [(-1, "{"), (True, "{"), (0, None), (0, b"{"), (0, "{", 7), (0, "{", "dig", "a" * 1001)],
)
def test_a_fragment_with_a_bad_field_is_refused(fields):
    with pytest.raises(LocalProtocolError, match="cannot yield"):
        checked(ToolCallDelta(*fields), Limits())


def test_a_fragment_is_copied_without_its_empty_names():
    given = ToolCallDelta(1, "{", "", "")
    copy = checked(given, Limits())
    given.arguments = "changed"
    assert copy == ToolCallDelta(1, "{")
