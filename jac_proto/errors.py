"""The exceptions that every layer shares. Each one's text is a single line for a person."""


class JacError(Exception):
    """The base of every error in this library."""


class LocalProtocolError(JacError):
    """The caller asked for something that is not allowed now. Nothing changed."""


class LimitExceeded(JacError):
    """Input went past the field of `Limits` that `limit` names."""

    def __init__(self, limit: str, value: float) -> None:
        super().__init__(limit, value)
        self.limit = limit
        self.value = value

    def __str__(self) -> str:
        return f"the limit {self.limit} ({self.value}) was exceeded"


class CodedError(JacError):
    """An error with a JAC error code or a WebSocket close code."""

    def __init__(self, code: int | str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} (code {self.code})"


class RemoteProtocolError(CodedError):
    """The peer broke a rule or a limit, so we closed with `code`."""


class SessionError(CodedError):
    """The peer ended the session with an `error` message or a close code that reports one."""


class ConnectionLost(JacError):
    """The transport could not be opened, ended without a goodbye, or went silent."""


class HandshakeError(JacError):
    """TLS, a proxy or the upgrade was refused. `status` is the HTTP status, if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class TransferError(JacError):
    """A file was rejected or cancelled. `reason` is the word on the wire, such as `no_space`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.detail} ({self.reason})" if self.detail else self.reason


class ModelError(JacError):
    """A model's failure, in words fit for the client. Other exceptions' text stays private.

    A Responses client gets the HTTP `status`, the error's `code`, `param` and `type`, and as
    headers `retry_after` (in seconds) and `should_retry`. A JAC client gets the `code`.
    """

    def __init__(
        self,
        message: object = "",
        *,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        type: str | None = None,
        retry_after: float | None = None,
        should_retry: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.type = type
        self.retry_after = retry_after
        self.should_retry = should_retry

    @property
    def rejects_input(self) -> bool:
        """Whether the input is at fault, so that the same conversation would fail again."""
        return self.status in (400, 413, 422)
