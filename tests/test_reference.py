"""The generated reference is current, and its schema agrees with the codec."""

import json
import re
import runpy
from pathlib import Path

import attrs
import griffe
import jsonschema
import pytest

from jac_proto import Code, Limits
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.wire.codec import Malformed, decode
from jac_proto.wire.messages import MESSAGES
from tests.traces import full_session, messages
from tests.wire.samples import SAMPLES

ROOT = Path(__file__).parents[1]
PAGES = runpy.run_path(ROOT / "docs" / "generate.py")["PAGES"]


def page(name):
    return (ROOT / "docs" / "reference" / name).read_text("utf-8")


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(page("jac-messages.schema.json"))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_current(name):
    assert page(name) == PAGES[name](), "run `python docs/generate.py`"


def variants(value):
    """`value` with one member, at any depth, left out or replaced."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield {other: value[other] for other in value if other != key}
            for changed in (None, -1, [1], *variants(member)):
                yield value | {key: changed}
    elif isinstance(value, list):
        yield from ([changed] for changed in variants(value[0]))


@pytest.mark.parametrize("name", [rule.name for rule in MESSAGES.values()])
def test_the_schema_takes_a_sample_and_just_the_variants_that_the_codec_takes(validator, name):
    sample = {"type": name, **SAMPLES[name][1]}
    validator.validate(sample | {"unknown": 1})
    for message in variants(sample):
        try:
            decode(json.dumps(message), DEFAULT_LIMITS)
        except Malformed:
            assert not validator.is_valid(message), message
        else:
            assert validator.is_valid(message), message


def test_all_that_a_session_says_fits_the_schema(validator):
    trace = full_session().trace("server")
    for message in messages(trace, "in") + messages(trace, "out"):
        if isinstance(message, str):
            validator.validate(json.loads(message))


def test_every_table_in_the_source_has_a_diagram():
    sources = [path.read_text("utf-8") for path in (ROOT / "jac_proto").rglob("*.py")]
    assert page("states.md").count("```mermaid") == "".join(sources).count("= Table(") + 1
    assert "    declared --> idle: session.ready\n" in page("states.md")


def test_every_limit_has_the_docstring_that_lists_it():
    limits = griffe.load("jac_proto.limits.Limits", search_paths=[ROOT])
    listed = [name for name, field in limits.attributes.items() if field.docstring]
    assert listed == list(attrs.fields_dict(Limits))


def test_the_wire_reference_names_every_message_field_and_code():
    text = (ROOT / "docs" / "wire.md").read_text("utf-8")
    for name, (_, fields) in SAMPLES.items():
        row = next(line for line in text.splitlines() if re.match(rf"\| \**`{name}`", line))
        assert [field for field in fields if not re.search(rf"`{field}\??`", row)] == [], name
    assert [code for code in Code if not re.search(rf"^\| \**{code.value}", text, re.M)] == []
