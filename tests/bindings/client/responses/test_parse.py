import pydantic
import pytest

from jac_bindings.models import echo
from jac_proto import Finish, LocalProtocolError
from jac_proto.responses import BadAnswer
from tests.bindings.support import KEY


class Fossil(pydantic.BaseModel):
    name: str
    age: int = pydantic.Field(1, gt=0)


async def test_parse_sends_the_schema_and_gives_the_type(rt):
    asked = []

    def model(request):
        asked.append(request.options["text"])
        yield request.message.text

    async with rt.serve(model, keys=KEY) as server, rt.Responses(server.url, api_key=KEY) as client:
        text = '{"name": "rex", "age": "66"}'
        response = await client.parse(Fossil, input=text, text={"verbosity": "low"})
        assert (response.parsed, response.text) == (Fossil(name="rex", age=66), text)
        assert (await client.parse(list[int], input='{"value": [1]}')).parsed == [1]
    schema = {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "age": {"type": "integer", "exclusiveMinimum": 0},
        },
        "required": ["name", "age"],
        "additionalProperties": False,
    }
    format = {"type": "json_schema", "name": "Fossil", "schema": schema, "strict": True}
    assert asked[0] == {"verbosity": "low", "format": format}


@pytest.mark.parametrize("text", ["Sure!\nHere it is", '{"name": "rex", "age": 0}', "[" * 999])
async def test_an_answer_of_another_type_raises_with_its_text(rt, text):
    async with rt.serve(echo, keys=KEY) as server, rt.Responses(server.url, api_key=KEY) as client:
        with pytest.raises(BadAnswer, match="not a valid Fossil") as raised:
            await client.parse(Fossil, input=text)
    assert raised.value.text == text and str(raised.value).isprintable()


async def test_an_answer_that_was_cut_short_raises_though_it_parses(rt):
    def model(request):
        yield from ["12", Finish("length")]

    async with rt.serve(model, keys=KEY) as server, rt.Responses(server.url, api_key=KEY) as client:
        with pytest.raises(BadAnswer, match="max_output_tokens"):
            await client.parse(int, input="How many?")


@pytest.mark.parametrize(
    ("hint", "fields"), [(complex, {}), (int, {"text": {"format": {}}}), (int, {"tools": [abs]})]
)
async def test_misuse_is_refused_before_anything_is_sent(rt, hint, fields):
    async with rt.Responses("http://127.0.0.1:9") as client:
        with pytest.raises(LocalProtocolError):
            await client.parse(hint, input="hi", **fields)
