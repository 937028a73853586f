"""The standard's steps for a whole stream, written for clarity and sharing nothing with ours."""

import re
from itertools import pairwise

from jac_proto.sse import SSEDecoder


def by_the_standard(stream):
    """Each event as (name, data, id)."""
    *lines, _unfinished = re.split("\r\n|\r|\n", stream.decode("utf-8-sig", "replace"))
    events, name, data, last_id = [], "", "", ""
    for line in lines:
        if not line:
            if data:
                events.append((name or "message", data[:-1], last_id))
            name = data = ""
            continue
        field, value = line.split(":", 1) if ":" in line else (line, "")
        value = value[1:] if value.startswith(" ") else value
        if field == "event":
            name = value
        elif field == "data":
            data += value + "\n"
        elif field == "id" and "\0" not in value:
            last_id = value
    return events


def decode(pieces, decoder=None):
    decoder = decoder or SSEDecoder()
    return [(e.event, e.data, e.id) for piece in pieces for e in decoder.feed(piece)]


def in_reads(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def cut_at(data, places):
    places = [0, *sorted(min(place, len(data)) for place in places), len(data)]
    return [data[start:end] for start, end in pairwise(places)]
