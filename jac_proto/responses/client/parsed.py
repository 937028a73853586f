"""A response whose text is read as a value of a given type."""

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

_MOST_TRIES = 16  # Each try at finding where the answer starts reads its text again.


@attrs.frozen
class ParsedResponse(Response, Generic[T]):
    """A `Response` whose last answer stands for `parsed`. Its `text` has every answer."""

    parsed: T = attrs.field(kw_only=True)


class BadAnswer(ResponseError):
    """The model's answer is not of the type that was asked for."""

    @property
    def text(self) -> str:
        """The answer as it came."""
        return self.partial.text


def with_answer_format(answer: AnswerType, fields: JSONObject) -> JSONObject:
    """A request's `fields`, with the format that asks for `answer`."""
    text = fields.get("text") or {}
    if not isinstance(text, dict) or "format" in text:
        raise LocalProtocolError("parse() sets `text.format` itself")
    return fields | {"text": text | json_format(answer.schema, answer.name, answer.strict)}


def parse_answer(answer: AnswerType, response: Response, limits: Limits) -> ParsedResponse[Any]:
    """`response` with its value. Raises BadAnswer."""
    text = _last_answer(response, limits)
    try:
        if response.status != "completed":  # The start of a number is a number too.
            raise ValueError(f"the response is {response.status}: {response.incomplete_reason}")
        value = answer.read(text, limits)
    except ValueError as error:
        why = f"the answer is not a valid {answer.name} ({error}): {text[:200]!r}"
        raise BadAnswer(one_line(why), 200, response, headers=response.headers) from None
    return ParsedResponse(
        response.status, response.output, response.undecoded, response.headers, parsed=value
    )


def _last_answer(response: Response, limits: Limits) -> str:
    """The text of the fewest messages at the end that make whole JSON, or else of them all.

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
