"""A server's keys: fixed ones, or the user's function, plain or async."""

import inspect
import secrets
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeAlias, cast

from jac_bindings._driver.runtime.base import Cancel, Runtime, log, needs_a_loop
from jac_proto.errors import LocalProtocolError
from jac_proto.http.admission import key_fault, verdict_on
from jac_proto.http.auth import Authenticate, Keys
from jac_proto.http.gate import KeyLookup
from jac_proto.redaction import Redactor
from jac_proto.tools.callables import is_async

FixedKeys: TypeAlias = str | Mapping[str, str | Iterable[str]]
KeyFunction: TypeAlias = Callable[[str | None], Awaitable[str | None] | str | None]


class Keyring:
    """Checks keys, and logs a key function's faults. Given no keys, it makes one."""

    def __init__(self, keys: FixedKeys | KeyFunction | None, blocking: bool) -> None:
        self.made_key = keys is None
        self.key: str | None = None
        """The key, if there is just one."""
        self._blocking = blocking
        self._function: Authenticate
        if keys is None or isinstance(keys, str | Mapping):
            self.replace("jac-" + secrets.token_urlsafe(24) if keys is None else keys)
        elif not callable(keys):
            raise LocalProtocolError("keys must be a key, a mapping of users to keys or a function")
        elif blocking and is_async(keys):
            raise needs_a_loop("an async key function")
        else:
            self._function = cast(Authenticate, keys)

    def replace(self, keys: FixedKeys) -> Keys:
        """Take these keys from now on. Bad ones raise LocalProtocolError, and change nothing."""
        self._function = fixed = Keys({"default": keys} if isinstance(keys, str) else keys)
        self.key = keys if isinstance(keys, str) else None
        return fixed

    def check(self, key: str | None) -> object:
        """The verdict on `key`: a `KeyLookup` if it has to be awaited."""
        verdict = verdict_on(self._function, key)
        if type(verdict) is not str and inspect.isawaitable(verdict) and not self._blocking:
            return KeyLookup(verdict, key)
        return _logged(verdict, key)


def look_up(rt: Runtime, lookup: KeyLookup, then: Callable[[object], object]) -> Cancel:
    """Await `lookup` in the background, and hand its verdict to `then`."""

    async def run() -> None:
        try:
            verdict = await lookup.result
        except BaseException as error:
            if not rt.is_failure(error):
                raise
            verdict = error if isinstance(error, Exception) else RuntimeError(repr(error))
        then(_logged(verdict, lookup.key))

    return rt.spawn(run)


def _logged(verdict: object, key: str | None) -> object:
    if fault := key_fault(verdict):
        # As text, since an exception such as KeyError quotes the key.
        text = "".join(traceback.format_exception(fault)).rstrip()
        redactor = Redactor()
        redactor.add(key)
        log.error("the key check failed: %s", redactor.hide(text))
    return verdict
