"""Every size, count and time that bounds what a peer can make us hold or wait for."""

import math

import attrs

from jac_proto.errors import LimitExceeded

__all__ = ["DEFAULT_LIMITS", "GIB", "KIB", "MIB", "Limits"]

KIB = 1024
"""The bytes in a kibibyte."""
MIB = 1024 * KIB
"""The bytes in a mebibyte."""
GIB = 1024 * MIB
"""The bytes in a gibibyte."""


@attrs.frozen(kw_only=True)
class Limits:
    """The sizes, counts and times that bound a session, a client or a server.

    Pass the fields to change as keywords, as in `limits=Limits(max_transfers=8)`. Sizes are bytes,
    times are seconds and rates are per second.

    Raises:
        ValueError: A field is not positive and finite.
    """

    # Any input
    max_message_size: int = 16 * MIB
    """The largest WebSocket message, in either direction."""
    max_head_size: int = 64 * KIB
    """The largest head of an HTTP request or response: its first line and its headers."""
    max_body_size: int = 32 * MIB
    """The largest HTTP body that is read whole."""
    max_event_size: int = 32 * MIB
    """The largest server-sent event."""
    max_json_depth: int = 128
    """The deepest nesting of JSON arrays and objects."""
    max_json_items: int = 500_000
    """The most array elements and object members in one JSON text."""
    max_fragments: int = 65_536
    """The most frames in one WebSocket message, or chunks in a request's body."""
    max_control_rate: int = 1000
    """The most pings and pongs that a peer may send in a second.

    The same rate applies separately to tool updates, cancels and refused requests.
    """
    max_unread_replies: int = 10_000
    """The most answers that may wait for a peer which does not read them."""
    event_queue_size: int = 1 * MIB
    """The bytes of unread events at which a binding pauses reading from the peer."""
    max_event_queue_size: int = 32 * MIB
    """The bytes of unread events at which a call that waits for an answer fails.

    Such a call has to keep reading past `event_queue_size`, or its answer would never come.
    """

    # Connections
    connect_timeout: float = 10.0
    """The time for a client to open a connection: name lookup, any proxy and TLS."""
    head_timeout: float = 10.0
    """The time for the WebSocket upgrade, or for a request's head and its TLS to arrive."""
    body_timeout: float = 60.0
    """The time for a request's whole body to arrive."""
    keepalive_timeout: float = 75.0
    """How long an HTTP connection may stay idle between requests."""
    websocket_lifetime: float = 3600.0
    """How long a server keeps a Responses WebSocket open. Open Responses fixes this default."""
    ping_interval: float = 20.0
    """The silence after which a ping is sent, or a heartbeat in an event stream."""
    ping_timeout: float = 20.0
    """The further silence after a ping, after which the peer counts as gone."""
    close_timeout: float = 5.0
    """The time for the closing handshake, and for running work when a server shuts down."""
    max_connections: int = 16_384
    """The most open connections on one server."""
    max_newcomers: int = 2048
    """The most connections that have yet to show a key. Past it, the oldest is closed."""
    max_memory: int = 1 * GIB
    """The memory that a server holds for all its peers. No user gets more than is left free."""
    max_user_memory: int = 256 * MIB
    """The most of `max_memory` that one user can get."""
    reconnect_timeout: float = 60.0
    """How long a JAC client that needs its connection back goes on dialling."""
    max_reconnects: int = 10
    """The most new connections in a row that are lost again before anything has got through."""
    probe_timeout: float = 12.0
    """The silence after which a JAC client that can resume, and is waiting, dials again.

    It sends a ping after the first third of this time.
    """
    detached_lifetime: float = 60.0
    """How long a server keeps a resumable JAC session that has lost its connection."""

    # Sessions and turns
    declare_timeout: float = 5.0
    """The time from the upgrade to `session.declare`. The JAC guide fixes this default."""
    ready_timeout: float = 30.0
    """The time from `session.declare` to `session.ready`."""
    silence_timeout: float = 300.0
    """How long a turn or a Responses stream may go on with nothing arriving."""
    reply_timeout: float = 600.0
    """The wait for a response that is not streamed. A longer `silence_timeout` wins."""
    tool_timeout: float = 600.0
    """How long a server waits for the next tool output."""
    max_tool_rounds: int = 8
    """The most rounds of tool calls in one turn. The JAC guide fixes this default."""
    max_tools: int = 1024
    """The most tools in a session or a request, and the most tool calls in one round."""
    max_conversation_size: int = 64 * MIB
    """The memory that a server holds for one conversation and its context.

    Text that is not ASCII counts double, and fourfold if it holds an emoji.
    """
    max_output_size: int = 64 * MIB
    """The largest turn or response that a client assembles, and the largest reply of a model."""
    max_user_abandoned_runs: int = 32
    """The most cancelled runs of the model that one user may have still running.

    A plain model cannot be closed while it is blocked, so a cancelled one keeps its thread until it
    next yields. At this limit, the user's next request waits up to a second and is then refused.
    """
    max_abandoned_runs: int = 256
    """The most cancelled runs of the model that all users together may have still running.

    At this limit, only a user who has none can start a run.
    """
    max_user_runs: int = 2048
    """The most runs of the model that one user may have at once in a process.

    Those of background responses and of detached JAC sessions count too. Past it comes a 429.
    """

    # Stored responses
    max_stored_size: int = 32 * MIB
    """The largest stored conversation, and the memory for all of one user's stored responses.

    It also bounds the open exchanges and task outcomes that a UAI-1 endpoint keeps.
    """
    stored_lifetime: float = 3600.0
    """How long a response is kept in memory, and a UAI-1 packet may live."""
    max_user_database_size: int = 1 * GIB
    """The bytes of one user's responses in a database. The oldest conversations make room."""
    database_lifetime: float = 7 * 86_400.0
    """How long a response can be fetched or continued from a database."""
    store_timeout: float = 10.0
    """How long a request waits for one read or write of the database."""
    background_lease: float = 20.0
    """How long a background response's worker may be silent before the response has failed."""

    # Files
    max_transfers: int = 4
    """The most file transfers that run at once in a session, both directions together.

    The JAC guide fixes this default.
    """
    max_file_size: int = 1024 * GIB
    """The largest file that is accepted."""
    max_chunk_size: int = 1 * MIB
    """The most file bytes in one message."""
    max_window_size: int = 16 * MIB
    """The largest window that a session shares among incoming files, whatever its policy."""
    max_session_files: int = 100_000
    """The most uploads that a session remembers for `attachments`. It forgets the oldest."""
    offer_timeout: float = 120.0
    """The time from `file.offer` to its answer."""
    max_offer_retries: int = 30
    """How often a file is offered again after the answer `too_many` or `busy`."""
    stall_timeout: float = 60.0
    """How long a transfer waits for the peer while hearing nothing about it."""
    checkpoint_interval: float = 2.0
    """The longest time from a write to the checkpoint that makes it durable."""
    max_partial_bytes: int = 64 * GIB
    """The largest sum of the offered sizes of one user's unfinished files."""
    max_partials: int = 1000
    """The most unfinished files that one user may have."""
    max_published_bytes: int = 256 * GIB
    """The most bytes of finished files that one user may have on a server."""
    min_free_space: int = 64 * MIB
    """The space that must stay free on the disk after an offered file is stored."""
    resume_lifetime: float = 7 * 86_400.0
    """How long partial files, resume records and resume tokens are kept."""

    # UAI-1
    max_packet_size: int = 16 * MIB
    """The largest UAI-1 packet, in any form."""
    max_replay_entries: int = 100_000
    """The most message ids that a UAI-1 endpoint remembers in order to refuse replays."""

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if not 0 < value < math.inf:
                raise ValueError(f"Limits.{name} must be positive and finite, not {value}")

    def exceeded(self, name: str) -> LimitExceeded:
        """Return the error that reports the field called `name`."""
        return LimitExceeded(name, getattr(self, name))


DEFAULT_LIMITS = Limits()
"""The limits that apply wherever none are given."""
