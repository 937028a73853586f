"""Finds the uploads that a history names among its user's own files, with a job for each name."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

import attrs

from jac_proto.model import Message, StoredFile, weigh
from jac_proto.session.conversation import Conversation
from jac_proto.session.history import uploads_in
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.transfer import Transfer

FindUpload: TypeAlias = Callable[[str, str], Iterable[StoredFile]]
"""Gives a user's own files of one name, each with the digest of the bytes that it has now."""


class Lookups:
    """Until it is `done`, the conversation holds names in place of files and no model may run."""

    def __init__(self, conversation: Conversation, user: str, find: FindUpload | None) -> None:
        self._conversation = conversation
        self._user = user
        self._find = find
        self._names = list({f.name: None for item in conversation.items for f in uploads_in(item)})
        self._found: dict[tuple[str, int, str], StoredFile] = {}
        self._unreadable: set[str] = set()
        self.job: Job | None = None
        """The one that is out."""
        self.done = False

    def next_job(self) -> Job | None:
        """The next name's job. After the last, the files take their places.

        Raises LimitExceeded, since a file in memory weighs more than its name.
        """
        if self.job:
            return None
        if self._names and self._conversation.items:  # A session that has closed has no items.
            name = self._names.pop()
            self.job = Job(Transfer(name, False, self._user), partial(self._files_named, name))
        else:
            self._fill_in()
        return self.job

    def finish_job(self, job: Job) -> None:
        """Take back `job`."""
        self.job, name = None, job.owner.name
        if job.error:
            self._unreadable.add(name)
        for file in job.value or ():
            self._found[name, file.size, file.sha256] = file

    def _files_named(self, name: str) -> list[StoredFile]:
        return list(self._find(self._user, name)) if self._find else []

    def _fill_in(self) -> None:
        self.done, conversation = True, self._conversation
        for index, item in enumerate(conversation.items):
            if isinstance(item, Message) and (files := uploads_in(item)):
                filled = Message(item.role, (item.text, *map(self._file_or_note, files)))
                conversation.reserve(weigh(filled) - weigh(item))
                conversation.items[index] = filled

    def _file_or_note(self, named: StoredFile) -> StoredFile | str:
        if file := self._found.get((named.name, named.size, named.sha256)):
            return attrs.evolve(file, mime=file.mime or named.mime)
        gone = self._find and named.name not in self._unreadable
        why = "is no longer on the server" if gone else "cannot be read"
        return f"\n[The attachment {named.name} {why}.]"
