"""UAI-1: portable, checkable envelopes for messages between AI systems.

An `Author` builds packets, `encode` and `parse` convert them, and `validate` checks them. An
`Endpoint` keeps track of requests and their replies, and `HttpClient` and `HttpServer` map those to
HTTP. Nothing here does I/O or fetches a URL. Wherever `now` is taken, it is in seconds since 1970.
"""

from jac_proto.uai.author import Author
from jac_proto.uai.endpoint import Endpoint, InvalidState
from jac_proto.uai.envelope import (
    Address,
    Artifact,
    CapabilityStatement,
    ConformanceResult,
    Conversation,
    Delivery,
    Integrity,
    IntentRequest,
    IntentResponse,
    Packet,
    Party,
    Problem,
    Provenance,
    SubError,
    Summary,
    TaskStatus,
    Trust,
    format_time,
    parse_time,
)
from jac_proto.uai.exchange import EXCHANGE, Exchange, Received, Refused
from jac_proto.uai.forms import FORMS, encode, parse, to_document
from jac_proto.uai.http import HttpClient, HttpRequest, HttpResponse, HttpServer
from jac_proto.uai.issues import InvalidPacket, Issue, Unchecked
from jac_proto.uai.registry import DEFAULT_REGISTRY, Binding, Form, Registry
from jac_proto.uai.signing import ALGORITHMS, Key, digest, seal, sign
from jac_proto.uai.syntax import canonical_json
from jac_proto.uai.validation import Report, validate

__all__ = [
    "ALGORITHMS",
    "DEFAULT_REGISTRY",
    "EXCHANGE",
    "FORMS",
    "Address",
    "Artifact",
    "Author",
    "Binding",
    "CapabilityStatement",
    "ConformanceResult",
    "Conversation",
    "Delivery",
    "Endpoint",
    "Exchange",
    "Form",
    "HttpClient",
    "HttpRequest",
    "HttpResponse",
    "HttpServer",
    "Integrity",
    "IntentRequest",
    "IntentResponse",
    "InvalidPacket",
    "InvalidState",
    "Issue",
    "Key",
    "Packet",
    "Party",
    "Problem",
    "Provenance",
    "Received",
    "Refused",
    "Registry",
    "Report",
    "SubError",
    "Summary",
    "TaskStatus",
    "Trust",
    "Unchecked",
    "canonical_json",
    "digest",
    "encode",
    "format_time",
    "parse",
    "parse_time",
    "seal",
    "sign",
    "to_document",
    "validate",
]
