"""The calls that wait for a client's peer, and the unread events that may stand in their way."""

from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TypeAlias

from jac_bindings._driver.net.link import SocketLink
from jac_bindings._driver.runtime.base import Event
from jac_proto.limits import Limits
from jac_proto.session.result import Mailbox, TurnResult
from jac_proto.transfer.transfer import Transfer

Subject: TypeAlias = TurnResult | Transfer


class Waits:
    """Unread events stop the reading, unless a call is waiting. Then they have a higher limit."""

    def __init__(self, link: SocketLink, limits: Limits) -> None:
        self.link = link
        self.limits = limits
        self.mailboxes: list[Mailbox] = []
        """Those whose unread events count."""
        self.current: TurnResult | None = None
        """The oldest turn that has not ended."""
        self._count = 0
        self._parked: dict[Subject, list[Event]] = {}

    async def until(self, ready: Callable[[], object], subject: Subject | None = None) -> None:
        """Wait for the peer. Raises LimitExceeded if too much goes unread meanwhile.

        Thousands of calls may queue, so `ready` is not polled before `subject` starts or ends.
        """
        link, woken = self.link, None
        link.rt.check_process()
        try:
            with link.lock:
                self._count += 1
                if subject and not (ready() or subject.ended or subject is self.current):
                    self._parked.setdefault(subject, []).append(woken := link.rt.event())
                link.advance(monotonic())
            if woken:
                await woken.wait()
            while True:  # Before we run, a reader may undo what has woken us.
                await link.wait(lambda: ready() or self._overflowing())
                with link.lock:
                    if ready():
                        return
                    if self._overflowing():
                        raise self.limits.exceeded("max_event_queue_size")
        finally:
            with link.lock:
                self._count -= 1
                if subject and woken in (parked := self._parked.get(subject, [])):
                    parked.remove(woken)

    async def for_transfers(self, transfers: Sequence[Transfer]) -> None:
        """Wait until all of these have ended."""
        running = deque(transfers)

        def ended() -> bool:
            while running and running[0].ended:
                running.popleft()
            return not running

        while running:
            await self.until(ended, running[0])

    # Under the lock

    def wake(self, subject: Subject) -> None:
        """Have the calls that wait for `subject` look again."""
        for event in self._parked.pop(subject, ()):
            event.set()

    def should_pause(self) -> bool:
        """Whether to stop reading. Calls that can wait no longer are woken."""
        if not self._count:
            return self._unread() >= self.limits.event_queue_size
        if self._parked and self._overflowing():
            for subject in list(self._parked):
                self.wake(subject)
        return False

    def _unread(self) -> int:
        return sum([mailbox.size for mailbox in self.mailboxes if mailbox.events])

    def _overflowing(self) -> bool:
        most = self.limits.max_event_queue_size
        return self._unread() > most and sum(map(Mailbox.recount, self.mailboxes)) > most
