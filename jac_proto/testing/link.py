"""The description of a simulated link."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

import attrs
from attrs.validators import ge, lt, optional

from jac_proto.limits import MIB
from jac_proto.testing.network import Network


class Schedule:
    """A rate over time."""

    def __init__(self, rate: float | Mapping[float, float]) -> None:
        rates = rate if isinstance(rate, Mapping) else {0.0: rate}
        if 0 not in rates or not all(0 <= time < math.inf for time in rates):
            raise ValueError("a schedule for 'rate' must start at time 0, and its times be finite")
        if wrong := [value for value in rates.values() if not value > 0]:
            raise ValueError(f"'rate' must be > 0: {wrong[0]}")
        starts = sorted(rates)
        self._rates = [rates[start] for start in starts]
        self._ends = [*starts[1:], math.inf]

    def at(self, time: float) -> float:
        """Bytes a second at `time`."""
        return self._rates[bisect_right(self._ends, time)]

    def passed_at(self, time: float, size: float) -> float:
        """When `size` bytes have passed, if the first does at `time`."""
        step = bisect_right(self._ends, time)
        while size > (room := (self._ends[step] - time) * self._rates[step]):
            time, size, step = self._ends[step], size - room, step + 1
        return time + size / self._rates[step]


def _schedule(link: "Link", field: Any, rate: float | Mapping[float, float]) -> None:
    link.schedule = Schedule(rate)


def _check_down(link: "Link", field: Any, down: Any) -> None:
    if down is not None and (down is link or not isinstance(down, Link) or down.down):
        raise ValueError("'down' must be another Link, with no 'down' of its own")


@attrs.define(kw_only=True)
class Link:
    """A link between clients and servers. A change applies to the bytes that enter after it.

    All the pairs that are given one `Link` share its rate, its queue and its clock.
    """

    rate: float | Mapping[float, float] = attrs.field(default=math.inf, validator=_schedule)
    """Bytes a second, or a schedule of them such as `{0: 1e6, 30: 1e5}`, by the link's clock."""
    delay: float = attrs.field(default=0.0, validator=[ge(0), lt(math.inf)])
    """Seconds one way."""
    jitter: float = attrs.field(default=0.0, validator=[ge(0), lt(math.inf)])
    """Up to this many seconds more, at random. Bytes stay in order."""
    loss: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """The chance that a TCP segment is lost, and has to be sent again."""
    split: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """Deliver bytes in pieces of random size, from one byte to this many."""
    buffer: int = attrs.field(default=4 * MIB, validator=ge(1))
    """Bytes on the way at which a sender must wait, as with a socket's send buffer."""
    down: "Link | None" = attrs.field(default=None, validator=_check_down)
    """The direction from server to client, if it differs. The other fields then mean up."""

    # The simulator's own.
    schedule: Schedule = attrs.field(init=False, repr=False, eq=False)
    network: Network = attrs.field(factory=Network, init=False, repr=False, eq=False)
