import dataclasses
import json
from pathlib import Path

import attrs
import msgspec
import pytest

from jac_proto import Image, SendFile, StoredFile
from jac_proto.tools.output import tool_result

CHART = Image("https://example.com/chart.png")


@attrs.define
class Report:
    chart: object
    _password: str = "secret"


@dataclasses.dataclass
class Row:
    _id: int
    note: object = msgspec.UNSET


@pytest.mark.parametrize(
    "value", [Report(1), Row(1), {1: (2, {3})}, StoredFile("an upload", 1, "ab"), b"abc", None]
)
def test_plain_data_is_written_as_msgspec_writes_it(value):
    result = tool_result("a", value)
    assert json.loads(result.output) == json.loads(msgspec.json.encode(value))
    assert not result.attachments


def test_media_and_paths_are_found_at_any_depth():
    result = tool_result("a", {Path("a"): [Report(CHART), Row(1, SendFile(b"abc", "a.txt"))]})
    rows = [{"chart": "[attachment 1]"}, {"_id": 1, "note": "[attachment 2]"}]
    assert json.loads(result.output) == {"a": rows}
    assert (result.attachments[0], result.attachments[1].data) == (CHART, b"abc")
