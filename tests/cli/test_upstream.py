import argparse

import pytest

from jac_bindings.cli.serve import add_upstream_arguments, chosen_model
from jac_bindings.cli.terminal import UsageError
from jac_bindings.threads import Responses, serve
from jac_proto import Limits
from jac_proto.responses import StatusError
from tests.bindings.scripted import Scripted
from tests.responses.support import answer


def model_for(*arguments):
    parser = argparse.ArgumentParser()
    parser.set_defaults(allow_cleartext=False)
    add_upstream_arguments(parser)
    return chosen_model(parser.parse_args(arguments), Limits())


def test_the_flags_set_models_fields_and_headers(monkeypatch):
    monkeypatch.setenv("AZURE_KEY", "secret\n")
    with Scripted(answer("ok")) as behind:
        model = model_for(
            *("--upstream", behind.url, "--model", "big", "--model", "fast=small:1b"),
            *("--upstream-field", 'text={"verbosity": "low"}', "--upstream-field", "top_p=null"),
            *("--upstream-field", "truncation=auto", "--upstream-allow", "service_tier"),
            *("--upstream-header", "X-Title=a=b", "--upstream-header-env", "api-key=AZURE_KEY"),
        )
        with serve(model, port=0) as front, Responses(front.url, api_key=front.key) as client:
            client.create(model="fast", input="hi", top_p=0.5, service_tier="flex", store=False)
            with pytest.raises(StatusError, match="big, fast"):
                client.create(model="small:1b", input="hi")
    assert behind.requests == [
        {"model": "small:1b", "input": "hi", "text": {"verbosity": "low"}, "truncation": "auto"}
        | {"service_tier": "flex", "store": False, "stream": True}
    ]
    assert (behind.headers[0]["x-title"], behind.headers[0]["api-key"]) == ("a=b", "secret")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--upstream-field", "top_p"], "NAME=JSON"),
        (["--upstream-field", "text={verbosity: low}"], "not valid JSON"),
        (["--upstream-field", "store=False"], "not valid JSON"),
        (["--upstream-header", "api-key: secret"], "NAME=VALUE"),
        (["--upstream-header-env", "api-key=JAC_UNSET"], "not set"),
        (["--model", "m"], "twice"),
    ],
)
def test_a_bad_flag_is_wrong_usage(arguments, words):
    with pytest.raises(UsageError, match=words) as caught:
        model_for("--upstream", "http://127.0.0.1:1", "--model", "m", *arguments)
    assert "secret" not in str(caught.value)


def test_the_flags_need_an_upstream():
    with pytest.raises(UsageError, match="--upstream-allow needs --upstream"):
        model_for("--upstream-allow", "file_id")
