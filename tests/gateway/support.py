"""The gateway's two halves, with no sockets between them."""

import json

from jac_proto.errors import ModelError
from jac_proto.gateway import Gateway
from jac_proto.gateway.translator import Translator
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import Message, ModelRequest, StoredFile
from tests.responses.server.support import Call
from tests.responses.support import read

THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}


def user(*content):
    return Message("user", content)


def upload(name, data):
    return StoredFile(name, len(data or b""), "", data=data)


def start(request, model="m", fixed=(), allow=(), limits=DEFAULT_LIMITS, public=True):
    call = Gateway(model, options=dict(fixed), allow=allow, limits=limits).start(request)
    call.resolved(["1.2.3.4" if public else "127.0.0.1"])  # Only judged, never contacted.
    return call


def body_of(attempt):
    return json.loads(attempt.operation.body)


def upstream_body(request, *args, **settings):
    """The JSON of the first request that goes upstream."""
    return body_of(start(request, *args, **settings).next_attempt())


def sent(*conversation, fixed=(), limits=DEFAULT_LIMITS, **fields):
    """What goes upstream for a JAC client."""
    request = ModelRequest(user="u", conversation=conversation, **fields)
    return upstream_body(request, fixed=fixed, limits=limits)


def request_for(body):
    """What a model is asked for a Responses client's `body`."""
    call = Call(body)
    assert call.reply, call.body
    return call.reply.request


def yielded(*wire, options=(), **reading):
    """What `Upstream` yields for a reply, and what it then raises."""
    call, outputs = start(request_for({"input": "hi"}), fixed=options), []
    call.next_attempt()
    for event in read(*wire, **reading):
        outputs += call.receive([event])
    try:
        assert call.next_attempt() is None
    except ModelError as error:
        return outputs, error
    return outputs, None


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
    for output in outputs:
        token = translator.token(output)
        plain += translator.outputs(output) if token is None else [token]
    return plain + translator.finish(whole=True)


def recorded_events(data):
    lines = [line[5:].strip() for line in data.decode().split("\n") if line.startswith("data:")]
    return [json.loads(line) for line in lines if line != "[DONE]"]
