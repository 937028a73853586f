"""`help` is enough to use each binding's entry points."""

import importlib
import inspect
import pydoc
import re

import pytest

from jac_bindings.options import ConnectOptions, ServiceOptions

TYPED = {"connect": ConnectOptions, "upload": ConnectOptions, "serve": ServiceOptions}


@pytest.mark.parametrize("binding", ["asyncio", "trio", "anyio", "threads"])
@pytest.mark.parametrize("name", ["connect", "upload", "serve", "Responses"])
def test_help_describes_every_option(binding, name):
    entry = getattr(importlib.import_module(f"jac_bindings.{binding}"), name)
    options = inspect.signature(entry).parameters.keys() - {"options"}
    options |= TYPED[name].__optional_keys__ if name in TYPED else set()
    text = pydoc.render_doc(entry, renderer=pydoc.plaintext)
    assert options - set(re.findall(r"^[ |]+(\w+)(?: \(.*\))?: \S", text, re.M)) == set()
