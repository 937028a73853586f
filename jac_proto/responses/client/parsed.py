"""Asks for an answer of a given type, and reads the response's text as a value of that type."""

import contextlib
from typing import Any, Generic, TypeVar

import attrs

from jac_proto._support.jsontext import loads
from jac_proto._transport.http.errors import one_line
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.responses.errors import ResponseError
from jac_proto.responses.request import json_format
from jac_proto.responses.response import JSONObject, Response
from jac_proto.tools.annotations import AnswerType

T = TypeVar("T")

# Each guess at where the answer starts parses its text again, so the guesses are bounded.
_MOST_TRIES = 16


@attrs.frozen
class ParsedResponse(Response, Generic[T]):
    """What `parse` returns: a `Response` that also has its answer as a typed value."""

    parsed: T = attrs.field(kw_only=True)
    """The answer as a value. If the model answered twice, this is the last, and `text` has both."""


class BadAnswer(ResponseError):
    """The model's answer is not of the type that `parse` asked for, or was cut short."""

    @property
    def text(self) -> str:
        """The answer as it came."""
        return self.partial.text


def with_answer_format(answer: AnswerType, fields: JSONObject) -> JSONObject:
    """Return a request's `fields`, with the `text.format` that asks for the type `answer`."""
    text = fields.get("text") or {}
    if not isinstance(text, dict) or "format" in text:
        raise LocalProtocolError("parse() sets `text.format` itself")
    return fields | {"text": text | json_format(answer.schema, answer.name, answer.strict)}


def parse_answer(answer: AnswerType, response: Response, limits: Limits) -> ParsedResponse[Any]:
    """Return `response` with its answer read as the type `answer`. Raises BadAnswer."""
    text = _last_answer(response, limits)
    try:
        # An answer that was cut short may still parse, as the first digits of a number do.
        if response.status != "completed":
            raise ValueError(f"the response is {response.status}: {response.incomplete_reason}")
        value = answer.read(text, limits)
    except ValueError as error:
        why = f"the answer is not a valid {answer.name} ({error}): {text[:200]!r}"
        raise BadAnswer(one_line(why), 200, response, headers=response.headers) from None
    return ParsedResponse(
        response.status, response.output, response.undecoded, response.headers, parsed=value
    )


def _last_answer(response: Response, limits: Limits) -> str:
    """Return the text of the fewest final messages that make whole JSON, or else of them all.

    A model may give its answer twice, and a server may split one answer over several messages.
    The type plays no part here, so an earlier answer never stands in for a wrong last one.
    """
    messages = [item for item in response.output if Response(output=[item]).text]
    for count in range(1, min(len(messages), _MOST_TRIES + 1)):
        text = Response(output=messages[-count:]).text
        with contextlib.suppress(ValueError):
            with contextlib.suppress(LimitExceeded):  # Reading the answer will report it.
                loads(text, limits)
            return text
    return response.text
