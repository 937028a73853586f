"""Two parties, a packet of each profile, and ways to damage one."""

import json
import random

from hypothesis import strategies as st

from jac_proto import uai

NOW = 1_800_000_000.0
ALPHA = uai.Author(
    uai.Party("agent", "alpha", "https://alpha.example/runtime"),
    trust=uai.Trust("credentialed", principal="did:web:alpha.example", credential_ref="urn:vc:1"),
    model_id="reasoner",
    random=random.Random(1).randbytes,
)
BETA = uai.Author(uai.Party("service", "beta"), random=random.Random(2).randbytes)
ABSENT = object()


def request(author=ALPHA, target=BETA.party, now=NOW, parameters=None, **options):
    body = uai.IntentRequest(intent="identify", subject="三叶虫", parameters=parameters)
    return author.packet(target, body, now, **{"mode": "async", **options})


def _samples():
    asked = request(parameters={"depth": 12.5, "tags": ['a "find"', None]}, expires_in=300)
    accepted = BETA.accept(asked, NOW)
    statement = uai.CapabilityStatement(
        operations=["identify"],
        profiles=["uai.intent.request.v1"],
        endpoints=[uai.Address("http-keyed", "https://beta.example/uai")],
        bindings=["http-keyed"],
        channels=["public-web"],
    )
    return {
        "request": asked,
        "response": accepted,
        "status": BETA.status(accepted, "running", NOW, progress=40),
        "error": BETA.error(accepted, "task_failed", "the photo is too dark", NOW),
        "capability": BETA.packet(ALPHA.party, statement, NOW),
        "conformance": BETA.packet(ALPHA.party, uai.validate(asked, NOW + 900).as_result(), NOW),
    }


SAMPLES = _samples()
TEXT = uai.encode(SAMPLES["request"])


def changed(packet, changes):
    """The keyed document with each `a.b` set, or removed if ABSENT. It is not sealed again."""
    document = json.loads(uai.encode(packet))
    for path, value in changes.items():
        *parents, name = path.split(".")
        holder = document
        for parent in parents:
            holder = holder[parent]
        if value is ABSENT:
            del holder[name]
        else:
            holder[name] = value
    return document


def resealed(packet, changes):
    return uai.seal(changed(packet, changes))


def with_depth(text):
    """The sample request's bytes, with `text` in place of the number at body.parameters.depth."""
    return TEXT.replace(b"12.5", text)


def with_checksum(state):
    """Saved state around these bytes, whatever they are."""
    return b'{"version":1,"checksum":"%b","state":%b}' % (uai.digest(state).encode(), state)


def found(source, now=NOW, **options):
    return [(issue.path, issue.code) for issue in uai.validate(source, now, **options).issues]


texts = st.text(max_size=6) | st.text('"\\:,[{\n\uffff😀', max_size=4)
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**53) + 1, 2**53 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts
)
json_values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=8,
)

_name = st.text(min_size=1, max_size=5)
_names = st.lists(_name, max_size=2)
_object = st.dictionaries(texts, json_values, max_size=2)
_count = st.integers(0, 2**53 - 1)


def _record(required, **optional):
    return st.fixed_dictionaries(required, optional=optional)


def _some(records):
    return st.lists(records, max_size=2)


_artifacts = _some(_record({"ref": _name}, digest=_name))
_BODIES = {
    "uai.intent.request.v1": _record(
        {"intent": _name, "subject": _name},
        requested_profile=_name,
        parameters=_object,
        constraints=_names,
        response_profile=_name,
    ),
    "uai.intent.response.v1": _record(
        {"status": st.sampled_from(["result", "accepted"]), "request_ref": _name},
        result=_object,
        notices=_names,
    ),
    "uai.capability.statement.v1": _record(
        dict.fromkeys(["operations", "profiles", "bindings", "channels"], _names),
        endpoints=_some(_record({"binding": _name, "uri": _name})),
        security_schemes=_names,
        levels=_names,
    ),
    "uai.error.v1": _record(
        {"status": st.integers(400, 599), "code": _name, "detail": texts},
        errors=_some(_record({"code": _name, "detail": texts}, path=texts)),
        type=_name,
        title=texts,
        instance=_name,
    ),
    "uai.conformance.result.v1": _record(
        {
            "status": st.just("pass"),
            "artifacts": _artifacts,
            "passed": _names,
            "issues": _some(
                _record(
                    {"path": texts, "code": texts, "message": texts, "severity": st.just("error")}
                )
            ),
            "unchecked": _some(_record({"path": texts, "reason": texts})),
            "summary": _record(dict.fromkeys(["errors", "warnings", "unchecked"], _count)),
        },
        level=_name,
        checked_at=_name,
    ),
    "uai.task.status.v1": _record(
        {"state": st.sampled_from(["queued", "blocked"])},
        progress=st.integers(0, 100),
        result_refs=_artifacts,
        notes=_names,
        blocking_reasons=_names,
    ),
}


def documents(profile):
    """Keyed documents that fit the profile's schema, written out here and not derived from it."""
    party = _record({"type": _name, "id": _name}, uri=_name)
    return _record(
        {
            "uai_version": st.just("1.0"),
            "profile": st.just(profile),
            "message_id": _name,
            "source": party,
            "target": party,
            "conversation": _record({"conversation_id": _name, "sequence": _count}, turn_id=_name),
            "delivery": _record(
                {"mode": st.just("sync")}, ack_required=st.booleans(), task_ref=_name
            ),
            "trust": _record({"channel": _name}, principal=_name, replay_window_id=_name),
            "body": _BODIES[profile],
            "provenance": _record(
                {"issued_at": _name}, confidence=st.floats(0, 1) | st.just(1), lineage=_names
            ),
            "integrity": st.just(uai.to_document(TEXT)["integrity"]),
            "extensions": _some(_object),
        }
    )
