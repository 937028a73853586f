import attrs
import pytest

from jac_proto.model import Message, ModelRequest

HELLO = (Message("user", ("hello",)),)


class Source(dict):
    """Notes each field that it is asked for."""

    def __init__(self, **fields):
        whole = attrs.asdict(ModelRequest(user="u", conversation=HELLO, **fields), recurse=False)
        super().__init__(whole)
        self.asked = []

    def __getitem__(self, name):
        self.asked.append(name)
        return super().__getitem__(name)


def test_a_field_is_asked_of_the_source_once_and_only_when_it_is_read():
    request = ModelRequest.reading(source := Source(raw={}), user="ann")
    assert (request.user, request.over_jac, request.changed("tools")) == ("ann", False, False)
    assert source.asked == []
    assert (request.message.text, request.conversation) == ("hello", HELLO)
    assert source.asked == ["conversation"]


def test_a_name_that_is_no_field_is_an_attribute_error():
    with pytest.raises(AttributeError, match="converstion"):
        _ = ModelRequest.reading(Source(), user="ann").converstion


@pytest.mark.parametrize(
    "request_", [ModelRequest(user="u", conversation=HELLO), ModelRequest.reading(Source())]
)
def test_a_copy_knows_which_fields_a_model_has_changed(request_):
    copy = attrs.evolve(request_, instructions="Be brief.")
    assert (copy.changed("instructions"), copy.changed("conversation")) == (True, False)
    assert (copy.conversation, copy.over_jac) == (HELLO, True)
