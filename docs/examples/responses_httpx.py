"""The SSE decoder and the Responses reader on httpx, in place of our own HTTP client.

JAC_API_KEY=secret python responses_httpx.py http://127.0.0.1:8765/v1/responses "hello there"
"""

import os
import sys

import httpx

from jac_proto.responses import ResponseError, ResponseReader, TextDelta, build_request
from jac_proto.sse import SSEDecoder


def event_names(client: httpx.Client, url: str, question: str) -> list[str]:
    """Any event stream needs only `SSEDecoder`."""
    decoder = SSEDecoder()
    with client.stream("POST", url, json=build_request(input=question, stream=True)) as reply:
        reply.raise_for_status()
        return [event.event for data in reply.iter_bytes() for event in decoder.feed(data)]


def print_answer(client: httpx.Client, url: str, question: str, key: str) -> None:
    """`ResponseReader` adds typed events, the assembled response and typed errors."""
    with client.stream("POST", url, json=build_request(input=question, stream=True)) as reply:
        reader = ResponseReader(reply.status_code, reply.headers, api_key=key)
        for data in reply.iter_bytes():
            reader.receive_data(data)
            print_text(reader)
        reader.receive_eof()
        print_text(reader)
    print(f"\n{reader.result().usage}")


def print_text(reader: ResponseReader) -> None:
    for event in reader.events():
        if isinstance(event, TextDelta):
            print(event.delta, end="", flush=True)


if __name__ == "__main__":
    url, question = sys.argv[1:]
    key = os.environ["JAC_API_KEY"]
    with httpx.Client(headers={"Authorization": f"Bearer {key}"}, timeout=300) as client:
        try:
            print_answer(client, url, question, key)
            print(*event_names(client, url, question), sep="\n")
        except (ResponseError, httpx.HTTPError) as error:
            sys.exit(str(error))
