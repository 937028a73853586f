"""The modules that docs/api.md calls public are enough to name every type in their signatures."""

import importlib
import inspect
import pathlib
import re
import sys
import typing

import jac_proto
from jac_bindings.asgi import App

DOCS = pathlib.Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "api.md").read_text("utf-8")
TABLE = PAGE[PAGE.index("| Module |") :].partition("\n\n")[0]
MODULES = [importlib.import_module(name) for name in re.findall(r"^\| `(\S+)` \|", TABLE, re.M)]
PUBLIC = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in m.__all__}

# Users get these from the library, and never make one.
HANDED_OUT = "AsyncTurn SyncTurn AsyncResponseStream SyncResponseStream Outputs Peer Probe"
HANDED_OUT += " HttpServer ResponseReply SocketServer SocketSession UpstreamCall"
# These join parts of the library, and the manual does not offer them.
JOINTS = "Registry.shapes Registry.envelope Registry.lane Link.schedule Link.network"
JOINTS += " Upstream.close Server.runtime Session.runtime Responses.runtime"
JOINTS += " ModelRequest.reading ModelRequest.as_read __init__.as_read"
LEFT_OUT = {*JOINTS.split(), *(f"{name}.__init__" for name in HANDED_OUT.split())}


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("jac_")


def hints(owner):
    """Annotations may name what only a type checker imports, so lend them other modules' names."""
    lent = {name.rpartition(".")[2]: value for name, value in PUBLIC.items()} | vars(pathlib)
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


def test_the_manual_has_every_public_name():
    manual = "".join(page.read_text("utf-8") for page in DOCS.glob("*.md"))
    code = re.findall(r"```.*?```|`[^`]+`", manual, re.S)
    written = set(re.findall(r"\w+", " ".join(code)))
    assert [name for name in PUBLIC if name.rpartition(".")[2] not in written] == []


def test_dir_shows_the_names_that_load_on_first_use():
    assert {"ClientConnection", "Limits", "Tool"} <= set(jac_proto.__all__) <= set(dir(jac_proto))
