"""The event streams that the `sse` and `responses` groups read."""

import gc
import json
import random
import statistics
import timeit
from pathlib import Path

RECORDINGS = Path(__file__).parents[2] / "shared" / "data" / "streams"
WORDS = {
    "English": [" the", " fossil", " of", " a", " Jurassic", " reptile", ",", " found", ".\n\n"],
    "Chinese": ["侏罗纪", "的", "化石", "🦖", "，", "发现于", "四川", "。\n\n"],
}
READ = 64 * 1024


def in_reads(data, size=READ):
    return [data[at : at + size] for at in range(0, len(data), size)]


def frame(fields, *, sort_keys=False, spaced=False, escaped=False, line_end="\n", named=True):
    separators = None if spaced else (",", ":")
    data = json.dumps(fields, sort_keys=sort_keys, separators=separators, ensure_ascii=escaped)
    name = f"event: {fields['type']}{line_end}" if named else ""
    return f"{name}data: {data}{line_end}{line_end}".encode()


def reply(count, words="English", kind="output_text", **style):
    """A whole reply as a list of events, with `count` deltas of about 200 bytes; and its text."""
    pieces = random.Random(count).choices(WORDS.get(words, [words]), k=count)
    text = "".join(pieces)
    address = {"item_id": "msg_" + "0f" * 12, "output_index": 0, "content_index": 0}
    item = {"id": address["item_id"], "status": "completed"} | {
        "output_text": {"type": "message", "content": [{"type": "output_text", "text": text}]},
        "reasoning_text": {
            "type": "reasoning",
            "content": [{"type": "reasoning_text", "text": text}],
        },
        "function_call_arguments": {"type": "function_call", "name": "f", "arguments": text},
    }[kind]
    response = {"id": "resp_1", "object": "response", "status": "in_progress", "output": []}
    events = [
        ("created", {"response": response}),
        (
            "output_item.added",
            {"output_index": 0, "item": {"id": item["id"], "type": item["type"]}},
        ),
        *((f"{kind}.delta", {**address, "delta": piece, "logprobs": []}) for piece in pieces),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": response | {"status": "completed", "output": [item]}}),
    ]
    return [
        frame({"type": f"response.{name}", "sequence_number": number, **fields}, **style)
        for number, (name, fields) in enumerate(events)
    ], text


def recordings():
    """Each recorded stream as a list of events, if the recordings are beside the checkout."""
    return [
        [block + b"\n\n" for block in path.read_bytes().split(b"\n\n") if block]
        for path in sorted(RECORDINGS.glob("*.sse"))
    ]


def growth(bench, name, prepare):
    """Reports how much longer `prepare(10)()` takes than `prepare(1)()`."""
    case = f"ten times the {name}"
    if bench.wants(case):
        small, large = prepare(1), prepare(10)
        ratios = [_seconds(large) / _seconds(small, 10) for _ in range(bench.rounds)]
        bench.figure(case, statistics.median(ratios), "times the time")


def _seconds(function, number=1):
    return timeit.timeit(function, "gc.enable()", number=number, globals={"gc": gc}) / number
