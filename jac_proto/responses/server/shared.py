"""What all the requests to one site have in common."""

from collections.abc import Callable
from typing import NamedTuple

from jac_proto.access import OnRecord
from jac_proto.budget import Budget
from jac_proto.limits import Limits
from jac_proto.responses.server.history import ResponseStore


class Shared(NamedTuple):
    """A site's settings and stored responses."""

    limits: Limits
    history: ResponseStore
    budget: Budget
    model_names: tuple[str, ...]
    started_at: int
    wall_time: Callable[[], float]
    random: Callable[[int], bytes]
    on_record: OnRecord | None

    def new_id(self, prefix: str) -> str:
        """An id that nobody can guess."""
        return f"{prefix}_{self.random(16).hex()}"
