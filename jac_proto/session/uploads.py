"""Finds the uploads that a history or a message names by their name, size and digest.

Each is searched for among that user's own files only. Until it has been found, a `NamedUpload`
stands for it in the conversation, and no model may run.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

import attrs

from jac_proto.model import Image, Item, Message, StoredFile, weigh
from jac_proto.session.attachments import NamedUpload
from jac_proto.session.conversation import Conversation
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.transfer import Transfer

FindUpload: TypeAlias = Callable[[str, str], Iterable[StoredFile]]
"""Takes a user and a name, and gives that user's files of that name with their present digests."""


class UploadLookups:
    """Replaces each `NamedUpload` in a conversation, with one job for each name."""

    def __init__(self, conversation: Conversation, user: str, find: FindUpload | None) -> None:
        self._conversation = conversation
        self._user = user
        self._find = find
        self._names: dict[str, None] = {}
        self._found: dict[tuple[str, int, str], StoredFile] = {}
        self._unreadable: set[str] = set()
        self.job: Job | None = None
        """The job that is running, if any."""
        self.done = False
        self.missing: str | None = None
        """Once `done`, the name of an upload in the very last item that was not found."""

    def add(self, items: Iterable[Item]) -> None:
        """Search for the uploads that these items of the conversation name."""
        self._names |= {file.name: None for item in items for file in named_uploads(item)}

    def next_job(self) -> Job | None:
        """Return the job for the next name. After the last, put the files in the conversation.

        Raises LimitExceeded, since a file in memory takes more room than its name.
        """
        if self.job:
            return None
        if self._names and self._conversation.items:  # A session that has closed has no items.
            name = self._names.popitem()[0]
            self.job = Job(Transfer(name, False, self._user), partial(self._files_named, name))
        else:
            self._fill_in()
        return self.job

    def finish_job(self, job: Job) -> None:
        """Keep what `job` has found."""
        self.job, name = None, job.owner.name
        if job.error:
            self._unreadable.add(name)
        for file in job.value or ():
            self._found[name, file.size, file.sha256] = file

    def _files_named(self, name: str) -> list[StoredFile]:
        return list(self._find(self._user, name)) if self._find else []

    def _fill_in(self) -> None:
        self.done, conversation = True, self._conversation
        for position, item in enumerate(conversation.items):
            self.missing = None
            if isinstance(item, Message) and named_uploads(item):
                filled = Message(item.role, tuple(map(self._file_or_note, item.content)))
                conversation.reserve(weigh(filled) - weigh(item))
                conversation.items[position] = filled

    def _file_or_note(self, part: str | Image | StoredFile) -> str | Image | StoredFile:
        if not isinstance(part, NamedUpload):
            return part
        if file := self._found.get((part.name, part.size, part.sha256)):
            return attrs.evolve(file, mime=file.mime or part.mime)
        self.missing = part.name
        gone = self._find and part.name not in self._unreadable
        why = "is no longer on the server" if gone else "cannot be read"
        return f"\n[The attachment {part.name} {why}.]"


def named_uploads(item: Item) -> list[NamedUpload]:
    """Return the uploads that `item` only names."""
    parts = item.content if isinstance(item, Message) else ()
    return [part for part in parts if isinstance(part, NamedUpload)]
