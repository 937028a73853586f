"""UAI-1: canonical JSON beside rfc8785, parsing beside pydantic, and growth with size."""

import functools
import operator
import random
import timeit
from typing import Annotated, Literal, get_args, get_origin

import pydantic
import rfc8785

from jac_proto import uai

NOW = 1_800_000_000.0
PROFILES = list(uai.DEFAULT_REGISTRY.profiles)
WORDS = ["fossil", "layer", "survey", "shale", "化石", "地层", "café", "sample", 'a "find"', "dig"]
ALPHA = uai.Author(
    uai.Party("agent", "agent.alpha", "https://alpha.example/runtime"),
    trust=uai.Trust(
        "credentialed",
        auth_scheme="did+vc",
        principal="did:web:alpha.example",
        credential_ref="https://alpha.example/credentials/interop.json",
    ),
    model_id="reasoner-2",
    random=random.Random(1).randbytes,
)
BETA = uai.Author(uai.Party("service", "catalogue"), random=random.Random(2).randbytes)


def request(parameters):
    body = uai.IntentRequest(
        intent="identify", subject="specimen-17", parameters=parameters, constraints=["public"]
    )
    return ALPHA.packet(BETA.party, body, NOW, mode="async", expires_in=300)


def rows(count):
    """Records of about 350 bytes, with text, integers, fractions, whole floats and nulls."""
    rng = random.Random(count)
    return [
        {
            "id": rng.randrange(10**9),
            "name": " ".join(rng.choices(WORDS, k=3)),
            "note": " ".join(rng.choices(WORDS, k=30)),
            "depth": float(rng.randrange(400)),
            "score": rng.random(),
            "tags": rng.sample(WORDS, 2),
            "seen": rng.choice([True, False, None]),
        }
        for _ in range(count)
    ]


def six_profiles():
    asked = request({"limit": 5, "fields": ["age", "site"]})
    accepted = BETA.accept(asked, NOW)
    statement = uai.CapabilityStatement(
        operations=["identify", "date"],
        profiles=PROFILES,
        endpoints=[uai.Address("http-keyed", "https://catalogue.example/uai")],
        bindings=["http-keyed"],
        channels=["public-web", "mtls"],
    )
    return [
        asked,
        BETA.result(accepted, {"name": "三叶虫", "age": 5.1e8, "sure": True}, NOW),
        BETA.status(accepted, "running", NOW, progress=40, notes=["reading the photo"]),
        BETA.error(accepted, "task_failed", "the photo is too dark", NOW),
        BETA.packet(ALPHA.party, statement, NOW),
        BETA.packet(ALPHA.party, uai.validate(asked, NOW + 900).as_result(), NOW),
    ]


def pydantic_hint(hint):
    """The same type, with pydantic's spelling of its bounds."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        bounds = {name: getattr(args[1], name) for name in ("ge", "le", "min_length", "max_length")}
        return Annotated[args[0], pydantic.Field(**bounds)]
    if origin in (list, dict):
        return origin[tuple(map(pydantic_hint, args))]
    if args and origin is not Literal:
        return functools.reduce(operator.or_, map(pydantic_hint, args))
    return hint


def pydantic_model(shape, profile=None):
    fields = {}
    for name, field in shape.fields.items():
        hint = pydantic_model(field.record) if field.record else pydantic_hint(field.hint)
        fields[name] = (list[hint] if field.many else hint, ... if field.required else None)
    if profile:
        fields["profile"] = (Literal[profile], ...)
    config = pydantic.ConfigDict(extra="forbid", strict=True, protected_namespaces=())
    return pydantic.create_model(shape.cls.__name__, __config__=config, **fields)


def pydantic_reader():
    """The same schema. Unlike `parse`, it lets duplicate keys and oversized integers through."""
    models = [pydantic_model(shape, name) for name, shape in uai.DEFAULT_REGISTRY.shapes.items()]
    union = Annotated[
        functools.reduce(operator.or_, models), pydantic.Field(discriminator="profile")
    ]
    return pydantic.TypeAdapter(union).validator.validate_json


def over(function, inputs, repeats, check=lambda result: result):
    def contender():
        for _ in range(repeats - 1):
            for item in inputs:
                function(item)
        return [check(function(item)) for item in inputs]

    return contender


def canonical(bench):
    cases = {
        "six profiles, 1 KB each": ([uai.to_document(p) for p in six_profiles()], 300),
        "350 KB of records": ([uai.to_document(request({"rows": rows(1000)}))], 4),
    }
    for case, (documents, repeats) in cases.items():
        repeats = bench.size(repeats, 1)
        bench.compare(
            f"Canonical JSON, {case}",
            {
                "jac-proto": over(uai.canonical_json, documents, repeats),
                "rfc8785": over(rfc8785.dumps, documents, repeats),
            },
            amount=len(documents) * repeats,
            unit="documents",
            expected=[rfc8785.dumps(document) for document in documents],
            targets={"rfc8785": 7},
        )


def parsing(bench):
    peer, packets = pydantic_reader(), six_profiles()
    cases = {
        "six profiles, 1 KB each": (packets, "minified", 1500, {"pydantic": 1}),
        "six profiles, indented": (packets, "keyed", 1500, {}),
        "350 KB of records": ([request({"rows": rows(1000)})], "minified", 30, {}),
    }
    message_id = operator.attrgetter("message_id")
    for case, (packets, form, repeats, targets) in cases.items():
        repeats = bench.size(repeats, 1)
        texts = [uai.encode(packet, form) for packet in packets]
        bench.compare(
            f"Parse with the schema check, {case}",
            {
                "jac-proto": over(uai.parse, texts, repeats, message_id),
                "pydantic": over(peer, texts, repeats, message_id),
            },
            amount=len(texts) * repeats,
            unit="packets",
            expected=[packet.message_id for packet in packets],
            targets=targets,
        )


def growth(bench):
    """The time for a byte should not grow with the packet."""
    case = "Validate, time for each byte, a 10 MB packet over a 100 KB one"
    if not bench.wants(case):
        return
    costs = []
    for count in bench.size([300, 30_000], [30, 300]):
        text = uai.encode(request({"rows": rows(count)}))
        assert uai.validate(text, NOW).valid
        validate = functools.partial(uai.validate, text, NOW)
        costs.append(min(timeit.repeat(validate, "gc.enable()", number=1, repeat=3)) / len(text))
    bench.figure(case, costs[1] / costs[0], "x")


def run(bench):
    canonical(bench)
    parsing(bench)
    growth(bench)
