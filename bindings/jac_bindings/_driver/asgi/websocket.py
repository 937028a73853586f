"""A WebSocket upgrade under an ASGI server, for either protocol."""

import contextlib

from jac_bindings._driver.asgi.call import Receive, Scope, Send, final_verdict, headers_of
from jac_bindings._driver.asgi.jac import JacCall
from jac_bindings._driver.asgi.responses import ResponsesCall
from jac_bindings._driver.responses.server import HttpSite
from jac_bindings._driver.runtime.base import Runtime
from jac_proto.errors import HandshakeError
from jac_proto.http.exchange import Answer
from jac_proto.http.gate import Guest
from jac_proto.responses.server.socket import is_its_path, subprotocol_for
from jac_proto.wire.codes import PATH

_PROTOCOLS = b"sec-websocket-protocol"


async def serve_websocket(
    rt: Runtime, site: HttpSite, scope: Scope, receive: Receive, send: Send
) -> None:
    """Refuse the upgrade, or accept it and serve the session to its end."""
    if (await receive())["type"] != "websocket.connect":
        return
    service, gate, offered = site.service, site.core.gate, scope.get("subprotocols", ())
    # A server may keep the subprotocols, and with them a page's key, out of the headers.
    headers = [pair for pair in headers_of(scope) if pair[0] != _PROTOCOLS]
    headers += [(_PROTOCOLS, name.encode(errors="replace")) for name in offered]
    verdict = await final_verdict(rt, gate.check("GET", PATH, headers), service.limits)
    with contextlib.suppress(OSError):  # How `send` reports a client that has left.
        if not isinstance(guest := gate.upgrade(headers, verdict), Guest):
            return await _refuse(guest, scope, send)
        try:
            subprotocol = subprotocol_for(scope["path"], offered)
        except HandshakeError as error:
            return await _refuse(gate.refuse(guest.user, error), scope, send)
        await send({"type": "websocket.accept", "subprotocol": subprotocol})
        if is_its_path(scope["path"]):
            await ResponsesCall(rt, site, guest, headers).run(receive, send)
        else:
            await JacCall(rt, service, guest, headers).run(receive, send)


async def _refuse(answer: Answer, scope: Scope, send: Send) -> None:
    if "websocket.http.response" not in (scope.get("extensions") or ()):
        return await send({"type": "websocket.close"})  # The server makes a bare 403 of it.
    head = {"status": answer.status, "headers": [*answer.headers]}
    await send({"type": "websocket.http.response.start", **head})
    await send({"type": "websocket.http.response.body", "body": answer.take(answer.size)})
