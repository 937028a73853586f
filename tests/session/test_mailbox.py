"""When unread events stop a client from reading, and which are kept when nobody reads."""

from types import SimpleNamespace

from jac_proto import FileProgress, Limits, Mailbox
from jac_proto.session.mailbox import EVENT_SIZE, Backpressure

LIMITS = Limits(event_queue_size=3000, max_event_queue_size=5000)


def event(number=0):
    """An event that counts as 1,000 bytes."""
    return SimpleNamespace(raw="x" * (1000 - EVENT_SIZE), number=number)


def test_reading_pauses_at_the_limit_unless_a_caller_waits_and_then_overflows_at_a_higher_one():
    backpressure, turn, seen = Backpressure(LIMITS), Mailbox(), []
    for _ in range(6):
        turn.put(event())
        seen.append((backpressure.should_pause(turn, False), backpressure.overflowing()))
    assert seen == [(False, False)] * 2 + [(True, False)] * 3 + [(True, True)]
    backpressure.waiters += 1
    assert not backpressure.should_pause(turn, False)
    turn.events.popleft()
    assert not backpressure.overflowing()


def test_events_outside_turns_count_while_they_have_a_reader_and_are_trimmed_after_it():
    backpressure = Backpressure(LIMITS)
    for number in range(5):
        backpressure.put(event(number), has_reader=True)
    assert backpressure.should_pause(None, True) and not backpressure.should_pause(None, False)
    backpressure.session_mailbox.events.popleft()
    backpressure.reader_left()
    for later in event(5), FileProgress(None, 0), event(6):
        backpressure.put(later, has_reader=False)
    assert [each.number for each in backpressure.session_mailbox.events] == [4, 5, 6]
