"""The gateway's two halves, with no sockets between them."""

import json

from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import Message, ModelRequest, StoredFile
from jac_proto.responses import Failed
from jac_proto.responses.gateway.outputs import Passage
from jac_proto.responses.gateway.request import Policy
from jac_proto.responses.gateway.translator import END, Translator
from tests.responses.server.support import Call
from tests.responses.support import read

THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}


def user(*content):
    return Message("user", content)


def upload(name, data):
    return StoredFile(name, len(data or b""), "", data=data)


def plan(request, model="m", fixed=(), allow=(), limits=DEFAULT_LIMITS):
    return Policy(model, dict(fixed), allow, limits).plan(request, lambda file: file.data)


def sent(*conversation, fixed=(), limits=DEFAULT_LIMITS, **fields):
    """What goes upstream for a JAC client."""
    request = ModelRequest(user="u", conversation=conversation, **fields)
    return plan(request, fixed=fixed, limits=limits).body


def request_for(body):
    """What a model is asked for a Responses client's `body`."""
    call = Call(body)
    assert call.reply, call.body
    return call.reply.request


def yielded(*wire, options=(), **reading):
    """What `Upstream` yields for a reply, and what it then raises."""
    passage, outputs = Passage("m", options), []
    *events, last = read(*wire, **reading)
    for event in events:
        outputs += passage.outputs([event])
    if isinstance(last, Failed):
        rest, error = passage.after(last.error)
        return [*outputs, *rest], error
    return [*outputs, *passage.outputs([last])], None


def relayed(*wire, body=None, **options):
    """What a Responses client gets of an upstream's reply."""
    outputs, error = yielded(*wire, **options)
    call = Call(body or {"input": "hi", "stream": True}).add(*outputs)
    if error:
        call.reply.fail(error, 0)
    return call.answer()


def translated(*outputs, tools=()):
    """What a JAC turn is given for a model's outputs."""
    translator = Translator(ModelRequest(user="u", conversation=(), tools=tools), DEFAULT_LIMITS)
    plain = []
    for output in (*outputs, END):
        token = translator.token(output)
        plain += translator.outputs(output) if token is None else [token]
    return plain


def recorded_events(data):
    lines = [line[5:].strip() for line in data.decode().split("\n") if line.startswith("data:")]
    return [json.loads(line) for line in lines if line != "[DONE]"]
