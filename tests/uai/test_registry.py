import datetime
import json
from typing import Any, Literal

import attrs
import jsonschema
import pytest

from jac_proto import uai
from jac_proto.errors import LocalProtocolError
from tests.uai.support import ALPHA, BETA, NOW, SAMPLES, TEXT, changed, found, resealed

DEFAULT = uai.DEFAULT_REGISTRY


@attrs.frozen
class Layer:
    name: str
    metres: float | None = None


@attrs.frozen
class Survey:
    layers: list[Layer]
    count: int = attrs.field(validator=attrs.validators.ge(0))
    grade: Literal[1, "top"] = 1
    note: Any = None
    sites: dict[str, list[str]] | None = None


SURVEYS = DEFAULT.with_profile("acme.survey.v1", Survey)
SURVEY = Survey([Layer("shale", 2.5), Layer("chalk")], 2, "top", {"a": [None]}, {"x": ["y"]})


def survey():
    return attrs.evolve(ALPHA, registry=SURVEYS).packet(BETA.party, SURVEY, NOW)


@pytest.mark.parametrize("form", uai.FORMS)
def test_a_users_profile_works_in_every_form_and_only_in_their_registry(form):
    data = uai.encode(survey(), form, registry=SURVEYS)
    assert uai.validate(data, NOW, registry=SURVEYS).packet.body == SURVEY
    assert found(data) == [("$.profile", "unknown_profile")]


@pytest.mark.parametrize(
    ("field", "value", "issue"),
    [
        ("count", -1, ("$.body", "bad_value")),
        ("count", 2**53 + 1, ("$.body.count", "bad_number")),
        ("layers", [{"name": "a", "metres": 2**53 + 1}], ("$.body.layers[0].metres", "bad_number")),
        ("note", None, ("$.body.note", "bad_value")),
    ],
)
def test_a_users_profile_is_checked_with_its_own_validators_too(field, value, issue):
    document = uai.to_document(survey(), registry=SURVEYS)
    document["body"][field] = value
    assert found(json.dumps(document).encode(), registry=SURVEYS)[0] == issue


@attrs.frozen
class Sites:
    names: list[str] = attrs.field(converter=tuple, alias="sites")


def test_a_users_class_is_made_by_its_own_constructor():
    registry = DEFAULT.with_profile("acme.sites.v1", Sites)
    packet = attrs.evolve(ALPHA, registry=registry).packet(BETA.party, Sites(sites="ab"), NOW)
    assert uai.parse(uai.encode(packet, registry=registry), registry=registry).body.names == (
        "a",
        "b",
    )


def test_a_users_profile_has_a_schema():
    schema = SURVEYS.json_schema("acme.survey.v1")
    jsonschema.validate(uai.to_document(survey(), registry=SURVEYS), schema)
    assert schema["properties"]["body"]["required"] == ["layers", "count", "grade"]


@attrs.define
class Tree:
    children: "list[Tree]"


@attrs.define
class Dated:
    when: datetime.date


async def refuse(*arguments):
    raise ValueError("no")


@attrs.define
class Unguarded:
    site: str = attrs.field(validator=refuse)


@attrs.define
class UnguardedLater:
    __attrs_post_init__ = refuse


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (dict, "attrs class"),
        (Tree, "contains itself"),
        (Dated, "plain JSON"),
        (Unguarded, "is async"),
        (UnguardedLater, "is async"),
    ],
)
def test_a_body_that_cannot_be_carried_or_checked_is_refused(body, words):
    with pytest.raises(TypeError, match=words):
        DEFAULT.with_profile("acme.bad.v1", body)


def test_another_field_order_changes_the_keyless_form_and_not_the_checksum():
    registry = attrs.evolve(DEFAULT, field_order={uai.Party: ["id", "type", "uri"]})
    data = uai.encode(TEXT, "keyless", registry=registry)
    assert json.loads(data)[4] == ["beta", "service"]
    assert found(data, registry=registry) == []


def test_an_order_that_drops_a_field_is_refused():
    with pytest.raises(TypeError, match="each of its fields once"):
        attrs.evolve(DEFAULT, field_order={uai.Party: ["id"]}).export()


def test_channels_codes_and_levels_can_be_replaced():
    registry = attrs.evolve(
        DEFAULT, channels={"lan": []}, error_codes={"oops": 500}, levels={"one": ["schema"]}
    )
    packet = resealed(SAMPLES["error"], {"trust.channel": "lan", "body.code": "oops"})
    report = uai.validate(packet, NOW, registry=registry)
    assert (report.issues, report.level) == ([], "one")


def test_the_export_has_the_published_names_and_order():
    exported = json.loads(json.dumps(DEFAULT.export()))
    orders = exported["field_order"]["uai.error.v1"]
    assert " ".join(orders["$"]) == (
        "uai_version profile message_id source target conversation delivery trust body"
        " provenance integrity extensions"
    )
    assert orders["$.body.errors[*]"] == ["code", "detail", "path"]
    assert " ".join(exported["channels"]) == (
        "public-web private-api mtls signed-envelope credentialed"
    )
    assert len(exported["profiles"]) == 6


@pytest.mark.parametrize("name", SAMPLES)
def test_each_schema_takes_its_own_profile_and_no_other_field(name):
    schema = DEFAULT.json_schema(SAMPLES[name].profile)
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert [other for other in SAMPLES if is_valid(changed(SAMPLES[other], {}))] == [name]
    assert not is_valid(changed(SAMPLES[name], {"body.more": 1}))


def test_an_unknown_profile_has_no_schema():
    with pytest.raises(LocalProtocolError, match="there are"):
        DEFAULT.json_schema("uai.poem.v1")
