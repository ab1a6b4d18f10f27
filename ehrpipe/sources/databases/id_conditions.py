"""The WHERE clause that leaves a database only the rows with certain IDs to send.

It must let through every spelling that the readers take for such an ID, as ` 11` and `11.0` for
`11`. It may let through more, since the readers test each row again. IDs are always parameters.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from uuid import UUID

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
EVERY_ROW = "1 = 1"


@dataclass(frozen=True)
class Condition:
    """Gives SQL for a cell of each type, and collects the parameters that this SQL names."""

    ids: tuple[str, ...] = field(repr=False)
    mark: str
    parameters: list[object] = field(default_factory=list, repr=False)

    def _marked(self, value: object) -> str:
        self.parameters.append(value)
        return self.mark.format(len(self.parameters))

    def _among(self, cell: str, typed: Callable[[str], object], cast: str = "") -> str:
        return f"{cell} IN ({', '.join(self._marked(typed(i)) + cast for i in self.ids)})"

    def on_number(self, cell: str) -> str | None:
        """None unless every ID is a whole number of 64 bits."""
        if all(re.fullmatch(r"-?[0-9]{1,19}", i) and abs(int(i)) < 2**63 for i in self.ids):
            return self._among(cell, int)
        return None

    def on_uuid(self, cell: str, cast: str = "") -> str | None:
        """`cast` is for a driver that takes a UUID only as text."""
        if all(map(_UUID.fullmatch, self.ids)):
            return self._among(cell, str if cast else UUID, cast)
        return None

    def on_text(self, cell: str, is_untidy: str = EVERY_ROW) -> str:
        """`is_untidy` must hold for a cell with `.0`, a space, or anything but printable ASCII."""
        # No sign of an ID reaches the pattern, as databases differ in which they take literally.
        patterns = (re.sub(r"[^A-Za-z0-9-]+", "%", f" {one} ") for one in self.ids)
        holds_one = " OR ".join(f"{cell} LIKE {self._marked(pattern)}" for pattern in patterns)
        return f"({is_untidy}) AND ({holds_one}) OR {self._among(cell, str)}"
