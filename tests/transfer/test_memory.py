import pytest

from jac_proto import MemoryInbox, Offer, TransferError


def half_done(inbox, user=None):
    sink = inbox(Offer("a", 1000, user=user))
    sink.write(b"x" * 600)
    sink.checkpoint(500, "digest")
    return sink


def test_a_token_resumes_at_the_checkpoint():
    inbox = MemoryInbox()
    old = half_done(inbox)
    new = inbox(Offer("a", 1000, token=old.token))
    assert (new.token, new.offset, new.sha256) == (old.token, 500, "digest")
    assert new.read(0, 1000) == b"x" * 500


@pytest.mark.parametrize(
    ("name", "size", "user"), [("b", 1000, "li"), ("a", 9, "li"), ("a", 1000, "wu")]
)
def test_a_token_for_another_name_size_or_user_starts_from_zero(name, size, user):
    inbox = MemoryInbox()
    old = half_done(inbox, "li")
    new = inbox(Offer(name, size, token=old.token, user=user))
    assert (new.offset, new.token == old.token) == (0, False)


def test_a_download_that_was_taken_over_still_gives_its_bytes_but_is_kept_only_once():
    inbox = MemoryInbox()
    old = half_done(inbox)
    new = inbox(Offer("a", 1000, token=old.token))
    assert old.publish("digest").data == b"x" * 600
    assert [new.publish("digest")] == inbox.files == inbox.find(None, "a")


def test_an_upload_that_was_taken_over_can_neither_publish_nor_delete():
    inbox = MemoryInbox()
    old = half_done(inbox, "li")
    inbox(Offer("a", 1000, token=old.token, user="li"))
    with pytest.raises(TransferError, match="taken"):
        old.publish("digest")
    old.close(keep=False)
    assert inbox(Offer("a", 1000, token=old.token, user="li")).offset == 500


def test_capacity_counts_partials_until_they_are_deleted():
    inbox = MemoryInbox(capacity=2000)
    first, _ = half_done(inbox), half_done(inbox)
    with pytest.raises(TransferError, match="no_space"):
        inbox(Offer("empty", 0))
    first.close(keep=False)
    assert inbox(Offer("a", 1000, token=first.token)).offset == 0
