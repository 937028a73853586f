"""UAI-1: canonical JSON beside rfc8785, parsing beside pydantic, growth, and the command."""

import functools
import itertools
import json
import operator
import random
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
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
    rng = random.Random(3)
    cases = {
        "six profiles, 1 KB each": ([uai.to_document(p) for p in six_profiles()], 300),
        "350 KB of records": ([uai.to_document(request({"rows": rows(1000)}))], 4),
        "an embedding of 1,536 floats": ([[rng.gauss(0, 0.03) for _ in range(1536)]], 50),
        "six JSON Schemas": ([*map(uai.DEFAULT_REGISTRY.json_schema, PROFILES)], 40),
        "5,000 token ids": ([[rng.randrange(200_000) for _ in range(5000)]], 30),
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
    prose = " ".join(random.Random(4).choices(WORDS, k=15_000))
    cases = {
        "six profiles, minified": (packets, "minified", 1500),
        "six profiles, indented": (packets, "keyed", 1500),
        "350 KB of records": ([request({"rows": rows(1000)})], "minified", 30),
        "100 KB of text": ([request({"text": prose})], "minified", 200),
    }
    message_id = operator.attrgetter("message_id")
    for case, (packets, form, repeats) in cases.items():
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
            targets={"pydantic": 2},
        )


def cost(function, item, repeats):
    """The best time and the peak memory of one call."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        function(item)
        best = min(best, time.perf_counter() - start)
    tracemalloc.start()
    function(item)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return best, peak


def growth(bench):
    if not bench.wants("UAI growth"):
        return
    counts = bench.size([1, 30, 300, 3000, 30_000], [1, 30, 300])
    packets = [request({"rows": rows(count)}) for count in counts]
    texts = [uai.encode(packet) for packet in packets]

    def validate(data):
        assert uai.validate(data, NOW).valid

    paths = {
        "canonical JSON": (uai.canonical_json, [json.loads(text) for text in texts]),
        "parse": (uai.parse, texts),
        "seal": (uai.seal, packets),
        "validate": (validate, texts),
        "validate CBOR": (validate, [uai.encode(packet, "cbor") for packet in packets]),
    }
    sizes = [len(text) for text in texts]
    span = f"{sizes[0] / 1e3:.1f} KB to {sizes[-1] / 1e6:.1f} MB"
    for name, (function, inputs) in paths.items():
        costs = [
            cost(function, item, bench.size(3 if size > 5e6 else 7, 1))
            for item, size in zip(inputs, sizes, strict=True)
        ]
        for index, what in enumerate(["time", "memory"]):
            each = [measured[index] / size for measured, size in zip(costs, sizes, strict=True)]
            worst = max(10 * after / before for before, after in itertools.pairwise(each))
            case = f"UAI growth, {name}, {span}: {what} for 10x the input, worst step"
            bench.figure(case, worst, "x", at_most=12)
            case = f"UAI growth, {name}, {span}: {what} a byte, largest over smallest"
            bench.figure(case, each[-1] / each[0], "x")


# The least that a script could do instead: no schema, and no check but the checksum.
CHECKSUM_SCRIPT = """
import hashlib, json, sys, rfc8785
packet = json.load(open(sys.argv[1], "rb"))
checksum = packet["integrity"].pop("checksum")
sys.exit(checksum != "sha256:" + hashlib.sha256(rfc8785.dumps(packet)).hexdigest())
"""


def python(*words):
    return lambda: subprocess.run([sys.executable, *words], stdout=subprocess.DEVNULL).returncode


def command(bench):
    for size, count in bench.size({"1 KB": 1, "1 MB": 3000, "10 MB": 30_000}, {"1 KB": 1}).items():
        case = f"jac-proto uai validate, {size}, with start-up"
        if not bench.wants(case):
            continue
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "packet.json")
            path.write_bytes(uai.encode(request({"rows": rows(count)})))
            words = ["uai", "validate", path, "--at", uai.format_time(NOW)]
            contenders = {
                "jac-proto": python("-m", "jac_bindings.cli", *words),
                "json + rfc8785, checksum only": python("-c", CHECKSUM_SCRIPT, path),
            }
            bench.compare(case, contenders, amount=1, unit="runs", expected=0)


def run(bench):
    canonical(bench)
    parsing(bench)
    growth(bench)
    command(bench)
