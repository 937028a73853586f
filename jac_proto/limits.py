"""Every size, count and time that bounds the engine."""

import math

import attrs

from jac_proto.errors import LimitExceeded

__all__ = ["DEFAULT_LIMITS", "GIB", "KIB", "MIB", "Limits"]

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB


@attrs.frozen(kw_only=True)
class Limits:
    """Sizes are bytes, times are seconds and rates are per second. All are positive and finite."""

    # Any input
    max_message_size: int = 16 * MIB
    """One WebSocket message, in either direction."""
    max_head_size: int = 64 * KIB
    """The first line and headers of an HTTP request or response."""
    max_body_size: int = 32 * MIB
    """An HTTP body that is read whole."""
    max_event_size: int = 32 * MIB
    """One server-sent event."""
    max_json_depth: int = 128
    """Nesting of arrays and objects."""
    max_json_items: int = 500_000
    """Array elements and object members in one JSON text."""
    max_fragments: int = 65_536
    """Frames in one WebSocket message, or chunks in a request's body."""
    max_control_rate: int = 1000
    """Pings and pongs from a peer; and, counted apart, tool updates and refused requests."""
    max_unread_replies: int = 10_000
    """Answers that wait for a peer which does not read."""
    event_queue_size: int = 1 * MIB
    """The bytes of unread events at which a binding stops reading from the peer."""
    max_event_queue_size: int = 32 * MIB
    """A call that waits for an answer reads past that size, and fails at this one."""

    # Connections
    connect_timeout: float = 10.0
    """Opening a connection, through any proxy."""
    head_timeout: float = 10.0
    """TLS and the WebSocket upgrade, or a request's head."""
    body_timeout: float = 60.0
    """A request's whole body."""
    keepalive_timeout: float = 75.0
    """An HTTP connection between requests."""
    websocket_lifetime: float = 3600.0
    """A server's Responses WebSocket. Open Responses fixes this default."""
    ping_interval: float = 20.0
    """Silence before a ping, or before a heartbeat in an event stream."""
    ping_timeout: float = 20.0
    """Further silence before the peer counts as gone."""
    close_timeout: float = 5.0
    """The closing handshake, and a server's drain at shutdown."""
    max_connections: int = 16_384
    """Open connections on one server."""
    max_newcomers: int = 2048
    """Connections that have yet to show a key. Past it, the oldest gives way to the next."""
    max_memory: int = 1 * GIB
    """All that a server holds for its peers. No user gets more of it than is left free."""
    max_user_memory: int = 256 * MIB
    """One user's share of that."""
    max_reconnects: int = 10
    """Reconnects in a row that move no file forward."""

    # Sessions and turns
    declare_timeout: float = 5.0
    """From the upgrade to `session.declare`. The guide fixes this default."""
    ready_timeout: float = 30.0
    """From `session.declare` to `session.ready`."""
    silence_timeout: float = 300.0
    """A turn or a Responses stream in which nothing arrives."""
    reply_timeout: float = 600.0
    """The same for a Responses request that is not streamed. A longer `silence_timeout` wins."""
    tool_timeout: float = 600.0
    """A server's wait for the next tool output."""
    max_tool_rounds: int = 8
    """Rounds of tool calls in one turn. The guide fixes this default."""
    max_tools: int = 1024
    """Tools in a session or request, and tool calls in one round."""
    max_conversation_size: int = 64 * MIB
    """A server's memory for one conversation and its context.

    Text that is not ASCII counts double, and fourfold if it holds an emoji.
    """
    max_output_size: int = 64 * MIB
    """What a client assembles of one turn or response, and one reply of a server's model."""
    max_user_abandoned_runs: int = 32
    """One user's cancelled runs of the model that have yet to end. Past it, none is started."""
    max_abandoned_runs: int = 256
    """The same for all users. Past it, only those who have none can start a run."""
    max_stored_size: int = 32 * MIB
    """What a server keeps for one user's `previous_response_id`; a UAI-1 exchange's tasks."""
    stored_lifetime: float = 3600.0
    """How long a response is kept for `previous_response_id`; a UAI-1 packet's longest life."""

    # Files
    max_transfers: int = 4
    """Transfers in a session at once, both directions together. The guide fixes this default."""
    max_file_size: int = 1024 * GIB
    """One received file."""
    max_chunk_size: int = 1 * MIB
    """File bytes in one message."""
    max_window_size: int = 16 * MIB
    """The window that a session shares among its incoming files, whatever the policy says."""
    max_session_files: int = 100_000
    """Finished uploads that a session remembers for `attachments`; the oldest goes first."""
    offer_timeout: float = 120.0
    """From `file.offer` to its answer."""
    max_offer_retries: int = 30
    """New offers of one file after `too_many` or `busy`."""
    stall_timeout: float = 60.0
    """A transfer that waits for the peer and hears nothing about it."""
    checkpoint_interval: float = 2.0
    """From a write to the checkpoint that makes it durable."""
    max_partial_bytes: int = 64 * GIB
    """The offered sizes of one user's unfinished files."""
    max_partials: int = 1000
    """One user's unfinished files."""
    max_published_bytes: int = 256 * GIB
    """One user's finished files on a server."""
    min_free_space: int = 64 * MIB
    """What must stay free on the disk after an offered file."""
    resume_lifetime: float = 7 * 86_400.0
    """How long partials, resume records and tokens are kept."""

    # UAI-1
    max_packet_size: int = 16 * MIB
    """One packet, in any form."""
    max_replay_entries: int = 100_000
    """Message ids that an exchange remembers."""

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if not 0 < value < math.inf:
                raise ValueError(f"Limits.{name} must be positive and finite, not {value}")

    def exceeded(self, name: str) -> LimitExceeded:
        """The error that reports the field `name`."""
        return LimitExceeded(name, getattr(self, name))


DEFAULT_LIMITS = Limits()
