"""The exceptions that every layer shares. Each one's text is a single line for a person to read."""


class JacError(Exception):
    """The base class of whatever goes wrong with a peer, a connection or a transfer."""


class LocalProtocolError(JacError):
    """The caller asked for something that is not allowed now. Nothing has changed."""


class LimitExceeded(JacError):
    """Something went past one of the `Limits`.

    Args:
        limit: The name of the field of `Limits`.
        value: The value of that field.
    """

    def __init__(self, limit: str, value: float) -> None:
        super().__init__(limit, value)
        self.limit = limit
        """The name of the field of `Limits`, such as `max_message_size`."""
        self.value = value
        """The value of that field."""

    def __str__(self) -> str:
        return f"the limit {self.limit} ({self.value}) was exceeded"


class CodedError(JacError):
    """An error that has a JAC error code or a WebSocket close code.

    Args:
        code: The code.
        message: What went wrong, without the code.
    """

    def __init__(self, code: int | str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        """A JAC error code, which the enum `Code` names, a WebSocket close code, or a word."""
        self.message = message
        """What went wrong, without the code."""

    def __str__(self) -> str:
        return f"{self.message} (code {self.code})"


class RemoteProtocolError(CodedError):
    """The peer broke a rule or a limit, so we closed the session with `code`."""


class SessionError(CodedError):
    """The peer ended the session with an `error` message, or with a close code for an error."""


class ConnectionLost(JacError):
    """The connection could not be opened, ended without a closing handshake, or went silent."""


class HandshakeError(JacError):
    """TLS, a proxy or the WebSocket upgrade was refused.

    Args:
        message: What was refused, and why.
        status: The HTTP status of the refusal.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status of the refusal, or None if there was none."""


class TransferError(JacError):
    """A file was rejected or its transfer was cancelled. The session goes on.

    Args:
        reason: The word that stands for the cause on the wire.
        detail: An explanation for a person.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        """The word that stands for the cause on the wire, such as `no_space`."""
        self.detail = detail
        """An explanation for a person, which may be empty."""

    def __str__(self) -> str:
        return f"{self.detail} ({self.reason})" if self.detail else self.reason


class StoreError(JacError):
    """The database of stored responses cannot be opened, or has failed. It quotes no password."""


class ModelError(JacError):
    """A model raises this to fail its reply in words that the client may see.

    An example is `ModelError("no credit left", status=429, code="insufficient_quota")`. Any other
    exception is logged to the logger `jac_proto`, and the client learns only that the model failed.

    Args:
        message: What the client is told.
        status: The HTTP status for a Responses client, unless the stream has begun. With 400, 413
            or 422, a JAC session withdraws the client's input from the conversation.
        code: The error's `code` for a Responses client, and `TurnError.model_code` for a JAC
            client.
        param: The error's `param`, for a Responses client only.
        type: The error's `type`, for a Responses client only.
        retry_after: The seconds for the header `Retry-After`, unless the stream has begun.
        should_retry: The value of the header `x-should-retry`, unless the stream has begun.
    """

    # A subclass that does not call our `__init__` gets these defaults.
    status: int | None = None
    """The HTTP status."""
    code: str | None = None
    """A word for programs to act on, such as `insufficient_quota`."""
    param: str | None = None
    """The field of the request that is at fault."""
    type: str | None = None
    """The kind of error, such as `invalid_request_error`."""
    retry_after: float | None = None
    """The seconds that the client should wait before it tries again."""
    should_retry: bool | None = None
    """Whether the client should try again, or None to let the status decide."""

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
        """True if `status` is 400, 413 or 422, so that the same input would fail again."""
        return self.status in (400, 413, 422)
