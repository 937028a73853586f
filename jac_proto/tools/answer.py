"""An answer of a given type: the schema that asks for it, and the reading of its text."""

import contextlib
import re
from typing import Any

from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.jsontext import loads
from jac_proto.limits import Limits
from jac_proto.tools.fields import NO_DEFAULT, describe
from jac_proto.tools.lenient import fitted
from jac_proto.tools.schema import Schema, strict, target

_KEY = "value"


class AnswerType:
    """Takes any type that a tool's parameter may have."""

    def __init__(self, hint: Any) -> None:
        self._definitions: Schema = {}
        try:
            self._field = describe(_KEY, hint, NO_DEFAULT, self._definitions)
        except (TypeError, ValueError, NameError) as error:
            raise LocalProtocolError(f"cannot describe {hint!r}: {error}") from None
        name = hint.__name__ if isinstance(hint, type) else "value"
        self.name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
        root = self._field.schema
        if "$ref" in root:
            root = self._definitions[target(root)]
        # Servers want an object at the top.
        self._wrapped = root.get("type") != "object"
        if self._wrapped:
            root = {"type": "object", "properties": {_KEY: root}, "required": [_KEY]}
        self.schema = root | {"$defs": self._definitions} if self._definitions else root
        self.strict = False
        """Whether `schema` suits strict mode, which has no way to say `dict` or `Any`."""
        with contextlib.suppress(ValueError):
            self.schema, self.strict = strict(self.schema), True

    def read(self, text: str, limits: Limits) -> Any:
        """The value that `text` stands for. Raises ValueError."""
        try:
            value = loads(text, limits)
        except LimitExceeded as error:
            raise ValueError(str(error)) from None
        if self._wrapped and isinstance(value, dict) and value.keys() == {_KEY}:
            value = value[_KEY]
        return self._field.read(fitted(value, self._field.schema, self._definitions, f"$.{_KEY}"))
