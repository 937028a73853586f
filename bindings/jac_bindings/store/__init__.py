"""Files on disk: where received ones go, where sent ones come from, and how both resume.

This is the disk code of the bindings. It needs none of their runtimes, so a loop of your own can
use it too. Its calls block unless they say otherwise.

The receiver keeps an unfinished file in a hidden partial, with a record beside it that says how
much of it is safe. Both are named by a hash of the transfer's token, which only the sender stores.
A crash at any point loses no confirmed file and publishes no unverified one, because the steps come
in this order:

1. `Folder` makes the token, an empty partial and a record with offset 0. The sender's `Tokens`
   stores the token before the first byte is sent.
2. Data is appended to the partial. At each checkpoint the partial is synced first, and only then is
   the record replaced by one with the new offset and digest.
3. When the file is whole and verified, the partial is synced and the final name is written to the
   record. The partial is then hard-linked to that name, the folder is synced, and the partial's own
   name is removed. Only then is the sender told.

When the sender offers the file again with its token, a crash before the link resumes at the
record's offset. After a crash that follows the link, the record leads to the published file, which
is hashed and confirmed again without a second copy. A sender that has lost its token sends a new
copy, and the old partial is swept away when it expires.

The Responses server's stored responses are on disk too, in a database that
`jac_bindings.store.database.open_database` opens.
"""

from jac_bindings.store.folder import Folder, Store, Uploads
from jac_bindings.store.sources import as_source
from jac_bindings.store.tokens import Tokens, state_folder

__all__ = ["Folder", "Store", "Tokens", "Uploads", "as_source", "state_folder"]
