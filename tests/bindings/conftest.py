import inspect
import ssl

import pytest
import trustme

from tests.bindings.asgi_hosts import HOSTS, serve_asgi
from tests.bindings.runtimes import RUNTIMES, Awaitable, leftovers


@pytest.fixture(params=RUNTIMES)
def rt(request):
    """Each runtime in turn, behind one async interface. Checks that nothing is left running."""
    with leftovers():
        yield RUNTIMES[request.param]()


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def tls(authority):
    """A server's and a client's context for 127.0.0.1."""
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(server)
    client = ssl.create_default_context()
    authority.configure_trust(client)
    return server, client


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs an `async def` test on its `rt`."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    pyfuncitem.funcargs["rt"].run(lambda: pyfuncitem.obj(**arguments))
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    """Gives `served` each runtime's own server, and each ASGI server with one kind of client."""
    if "served" in metafunc.fixturenames:
        ways = [(name, "serve") for name in RUNTIMES] + [("threads", host) for host in HOSTS]
        metafunc.definition.add_marker(pytest.mark.parametrize("rt, served", ways, indirect=True))


@pytest.fixture
def served(request, rt):
    """`async with served(model, **options) as server`, which has a `port` and a `ws_url`."""
    if request.param == "serve":
        return rt.serve
    return lambda model, **options: Awaitable(serve_asgi(model, request.param, **options))
