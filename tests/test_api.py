"""The modules that docs/api.md calls public name every type that they use, and are documented."""

import importlib
import inspect
import pathlib
import re
import sys
import typing

import griffe
import pytest

import jac_proto
from jac_bindings.asgi import App
from jac_bindings.options import CallOptions, RequestFields

DOCS = pathlib.Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "api.md").read_text("utf-8")
TABLE = PAGE[PAGE.index("| Module |") :].partition("\n\n")[0]
MODULES = [importlib.import_module(name) for name in re.findall(r"^\| `(\S+)` \|", TABLE, re.M)]
PUBLIC = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in m.__all__}
SHORT_NAMES = {name.rpartition(".")[2]: value for name, value in PUBLIC.items()}

# Users get these from the library, and never make one.
HANDED_OUT = "AsyncTurn SyncTurn AsyncResponseStream SyncResponseStream Outputs Peer Probe"
HANDED_OUT += " HttpServer ResponseReply SocketServer SocketSession UpstreamCall ResumeWanted"
HANDED_OUT += " BackgroundRun StoreJob SqlDatabase"
# These join parts of the library, and the manual does not offer them.
JOINTS = "Registry.shapes Registry.envelope Registry.lane Link.schedule Link.network"
JOINTS += " Upstream.close Server.runtime Session.runtime Responses.runtime"
JOINTS += " ModelRequest.reading ModelRequest.as_read __init__.as_read"
JOINTS += " ServerConnection.websocket ScriptedServer.websocket ResumeWanted.request"
JOINTS += " BackgroundRun.start"
# A user only passes a `Database` from `open_database` to a `Site`, which makes these calls.
for call in ("find", "find_items", "keep", "delete", "begin", "renew", "follow", "cancel"):
    JOINTS += f" Database.{call} SqlDatabase.{call}"
LEFT_OUT = {*JOINTS.split(), *(f"{name}.__init__" for name in HANDED_OUT.split())}


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("jac_")


def hints(owner):
    """Annotations may name what only a type checker imports, so lend them other modules' names."""
    lent = SHORT_NAMES | vars(pathlib)
    for name, module in list(sys.modules.items()):
        if name.startswith("jac_bindings."):
            lent = vars(module) | lent
    found = typing.get_type_hints(owner, localns=lent | vars(sys.modules[owner.__module__]))
    return [hint for name, hint in found.items() if is_offered(owner, name)]


def is_offered(owner, name):
    hidden = name.startswith("_") and name not in ("__init__", "__call__")
    return not hidden and f"{owner.__name__}.{name}" not in LEFT_OUT


def signatures(value):
    if inspect.isclass(value) and is_ours(value):
        yield from hints(value)
        for name, member in inspect.getmembers(value):
            if is_offered(value, name):
                function = getattr(member, "fget", member)
                if inspect.isroutine(function) and is_ours(function):
                    yield from hints(function)
    elif inspect.isroutine(value):
        yield from hints(value)
    elif typing.get_args(value):
        yield value


def classes(hint):
    if isinstance(hint, type) and is_ours(hint):
        yield hint
    parts = hint if isinstance(hint, list) else (typing.get_origin(hint), *typing.get_args(hint))
    for part in filter(None, parts):
        if part is not hint:
            yield from classes(part)


def test_every_type_in_a_public_signature_is_public():
    known = {id(value) for value in PUBLIC.values()}
    hidden = {
        f"{cls.__module__}.{cls.__name__}": name
        for name, value in PUBLIC.items()
        for hint in signatures(value)
        for cls in classes(hint)
        if id(cls) not in known
    }
    assert App in PUBLIC.values() and hidden == {}


@pytest.fixture(scope="module")
def source():
    """The packages as the site's builder reads them, with the docstrings under attributes."""
    loader = griffe.GriffeLoader(search_paths=[DOCS.parent, DOCS.parent / "bindings"])
    loader.load("jac_proto")
    loader.load("jac_bindings")
    loader.resolve_aliases(external=False)
    return loader.modules_collection


def test_the_reference_has_every_public_name_and_no_other():
    pages = "".join(page.read_text("utf-8") for page in (DOCS / "reference").glob("*.md"))
    listed = set(re.findall(r"^::: (\S+)", pages, re.M))
    listed.add("jac_proto.Limits")  # It is shown with the rest of jac_proto.limits.
    # One page stands for the three async bindings.
    names = {re.sub(r"\.(trio|anyio)\.", ".asyncio.", name) for name in PUBLIC}
    assert {name for name in names if not {name, name.rpartition(".")[0]} & listed} == set()
    assert listed - names - {module.__name__ for module in MODULES} == set()


def test_every_public_name_has_a_docstring(source):
    """The site would leave out a name that has none."""
    assert [name for name in PUBLIC if not source[name].docstring] == []


def documented_calls(source):
    """Each public function and hand-written constructor, with the text that documents it."""
    for name, value in PUBLIC.items():
        if inspect.isroutine(value):
            yield value, inspect.getdoc(value) or ""
        elif inspect.isclass(value) and is_ours(value):
            for member, function in inspect.getmembers(value, inspect.isroutine):
                if not (is_ours(function) and is_offered(value, member)):
                    continue
                text = inspect.getdoc(function) or ""
                if member != "__init__":
                    yield function, text
                elif source[name].is_class and "__init__" in source[name].all_members:
                    fields = [key for key, at in source[name].attributes.items() if at.docstring]
                    yield function, " ".join([text, inspect.getdoc(value), *fields])


def parameters(function):
    """The names that a caller can pass, with the keys of any `**options: Unpack[...]`."""
    for name, parameter in inspect.signature(function).parameters.items():
        hint = parameter.annotation
        if isinstance(hint, str) and hint.startswith("Unpack["):
            hint = eval(hint, SHORT_NAMES | function.__globals__)
        if typing.get_origin(hint) is typing.Unpack:
            keys = typing.get_args(hint)[0]
            # The API's own fields are too many to repeat in each method.
            yield from (CallOptions if keys is RequestFields else keys).__annotations__
        elif name != "self":
            yield name


def test_every_public_docstring_names_its_parameters(source):
    missing = {
        f"{function.__module__}.{function.__qualname__}": names
        for function, text in documented_calls(source)
        if (names := [name for name in parameters(function) if not re.search(rf"\b{name}\b", text)])
    }
    assert missing == {}


def test_dir_shows_the_names_that_load_on_first_use():
    assert {"ClientConnection", "Limits", "Tool"} <= set(jac_proto.__all__) <= set(dir(jac_proto))
