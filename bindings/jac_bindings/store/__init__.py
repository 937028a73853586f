"""Files on disk: where received ones go, where sent ones come from, and how both resume."""

from jac_bindings.store.folder import Folder, Store, Uploads
from jac_bindings.store.sources import as_source
from jac_bindings.store.tokens import Tokens, state_folder

__all__ = ["Folder", "Store", "Tokens", "Uploads", "as_source", "state_folder"]
