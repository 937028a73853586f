"""A model's arguments: a tool gets its own types or is not called, and a preview never raises."""

import dataclasses
from pathlib import Path
from typing import Literal

from jac_proto import LimitExceeded, Limits, Tool, ToolCallDelta, ToolContext, ToolError
from jac_proto._support.jsontext import loads
from jac_proto.previews import CallPreview

SEEDS = [
    b'{"depth": "4", "name": "[1]", "sizes": "[1, 2.0]", "wet": "True"}',
    b'{"depth": 4.0, "layer": {"kind": "clay", "below": "{\\"kind\\": \\"sand\\"}"}}',
    b'{"depth": 1, "name": "\\ud83e\\udd96", "log": "a/b", "sizes": null}',
]


@dataclasses.dataclass
class Layer:
    kind: Literal["clay", "sand"]
    below: "Layer | None" = None


def dig(
    depth: int,
    name: str = "",
    sizes: list[int] | None = None,
    wet: bool = False,
    layer: Layer | None = None,
    log: Path = Path(),
):
    assert (type(depth), type(wet)) == (int, bool) and isinstance(log, Path)
    assert all(type(size) is int for size in sizes or ())
    while layer:
        assert layer.kind in ("clay", "sand")
        layer = layer.below
    return name


TOOL = Tool(dig)


def run(data: bytes) -> None:
    preview, text = CallPreview(), data.decode(errors="surrogateescape")
    for piece in text[: len(text) // 2], text[len(text) // 2 :]:
        preview.extend(ToolCallDelta(0, piece))
        assert isinstance(preview.arguments, dict)
    try:
        arguments = loads(data, Limits())
    except (ValueError, LimitExceeded):
        return
    if isinstance(arguments, dict):
        try:
            function = TOOL.bind(TOOL.fit(arguments), ToolContext("a", print))
        except ToolError:
            return
        assert function() == arguments.get("name", "")
