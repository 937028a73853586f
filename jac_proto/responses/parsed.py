"""A response whose text is read as a value of a given type."""

from typing import Any, Generic, TypeVar

import attrs

from jac_proto.errors import LocalProtocolError
from jac_proto.http.errors import one_line
from jac_proto.limits import Limits
from jac_proto.responses.errors import ResponseError
from jac_proto.responses.request import json_format
from jac_proto.responses.response import JSONObject, Response
from jac_proto.tools.answer import AnswerType

T = TypeVar("T")


@attrs.frozen
class ParsedResponse(Response, Generic[T]):
    """A `Response` whose `text` stands for `parsed`."""

    parsed: T = attrs.field(kw_only=True)


class BadAnswer(ResponseError):
    """The model's answer is not of the type that was asked for."""

    @property
    def text(self) -> str:
        """The answer as it came."""
        return self.partial.text


def asking_for(answer: AnswerType, fields: JSONObject) -> JSONObject:
    """A request's `fields`, with the format that asks for `answer`."""
    text = fields.get("text") or {}
    if not isinstance(text, dict) or "format" in text:
        raise LocalProtocolError("parse() sets `text.format` itself")
    return fields | {"text": text | json_format(answer.schema, answer.name, answer.strict)}


def parsed(answer: AnswerType, response: Response, limits: Limits) -> ParsedResponse[Any]:
    """`response` with its value. Raises BadAnswer."""
    try:
        if response.status != "completed":  # The start of a number is a number too.
            raise ValueError(f"the response is {response.status}: {response.incomplete_reason}")
        value = answer.read(response.text, limits)
    except ValueError as error:
        why = f"the answer is not a valid {answer.name} ({error}): {response.text[:200]!r}"
        raise BadAnswer(one_line(why), 200, response, headers=response.headers) from None
    return ParsedResponse(**attrs.asdict(response, recurse=False), parsed=value)
