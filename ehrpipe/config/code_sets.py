"""A set of codes: the one grammar of eligibility, landmarks and outcomes."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import ClassVar

from ehrpipe.config.convert import require_at_least
from ehrpipe.config.mapping import require_lengths

MAX_REPEATS = 100
# As in I50.x, I50.-, I50% and I50x.
_AND_BELOW = re.compile(r"(\.[xX]+|\.-|(?<=\w)[%*]|(?<=^[A-Z]\d\d)[xX]+)$")


def plain_code(text: str) -> str:
    """Without its dots, and without an ending by which papers and queries mean the codes below."""
    return _AND_BELOW.sub("", text.strip()).replace(".", "")


def range_ends(text: str) -> tuple[str, str]:
    ends = [plain_code(end).upper() for end in re.split("[-\u2013]", text)]
    if len(ends) != 2 or not all(end.isalnum() for end in ends):
        raise ValueError(f'ranges: "{text}" is no range. Write two codes, as in C00-C97.')
    low, high = ends
    if low[: len(high)] > high:
        raise ValueError(f'ranges: "{text}" runs backwards. Write the lower code first.')
    return low, high


@dataclass(frozen=True)
class CodeList:
    SHORTHAND: ClassVar[str] = "file"

    file: str
    column: str | None = None  # by default `code`, or the file has one code a line
    block: tuple[str, ...] = ()  # in place of the set's


@dataclass(frozen=True)
class Matches:
    """What the entries of a set with `block` stand for in one delivery."""

    blocks: tuple[int, ...]  # as the rows number them
    pairs: tuple[tuple[str, str], ...] = field(repr=False)  # an entry, and a whole code


@dataclass(frozen=True)
class CodeSet:
    SHORTHAND: ClassVar[str] = "codes"

    codes: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()
    ranges: tuple[str, ...] = ()
    code_list: CodeList | None = None  # read into `codes` when the task is loaded
    # With it, entries are in the source's own spelling, and cover the codes below them.
    block: tuple[str, ...] = ()
    name: str | None = None
    # With these, a row counts only if its value is known to lie beyond them.
    above: float | None = None
    below: float | None = None
    # With one of these, only if it has changed by at least so much from an earlier result.
    rises_by: float | None = None
    rises_times: float | None = None
    falls_by: float | None = None
    unit: str | None = None  # of those tests; results in another unit do not count
    within_days: float | None = None  # how much earlier that result may be; else see `window_days`
    at_least: int = 1
    apart_days: float | None = None  # between one of those rows and the next; by default a day
    matches: Matches | None = field(default=None, metadata={"derived": True})

    def __post_init__(self) -> None:
        for name in ("codes", "prefixes"):  # as the tables' codes are composed
            texts = tuple(unicodedata.normalize("NFC", text) for text in getattr(self, name))
            object.__setattr__(self, name, texts)
        if self.code_list and self.code_list.block:
            if self.block not in ((), self.code_list.block):
                raise ValueError("block: differs from that of `code_list`. Give it once.")
            object.__setattr__(self, "block", self.code_list.block)
        if self.ranges and not self.block:
            raise ValueError("ranges: needs `block`, the event block whose codes are meant.")
        for text in self.ranges:
            range_ends(text)
        if self.is_empty and (self.block or self.at_least > 1):
            raise ValueError("codes: give `codes`, `prefixes`, `ranges` or a `code_list`.")
        self._check_values()
        self._check_change()
        self._check_times()

    def _check_times(self) -> None:
        require_at_least(1, self, "at_least")
        if self.at_least > MAX_REPEATS:
            raise ValueError(f"at_least: the limit is {MAX_REPEATS}.")
        if self.apart_days is not None and self.at_least == 1:
            raise ValueError("apart_days: applies only with `at_least` of 2 or more.")
        require_lengths(self, "within_days", "apart_days")
        if self.window_days and self.window_days < (self.at_least - 1) * (self.apart_days or 1):
            raise ValueError(
                f"within_days: is too short for {self.at_least} codes that lie `apart_days` "
                "apart, which is 1 by default. Lengthen the one or shorten the other."
            )

    def refuse_look_back(self) -> None:
        """For an outcome or a first landmark, which have no landmark to look back from."""
        if self.window_days and self.at_least == 1:
            raise ValueError(
                "within_days: applies only with `at_least`, with a rise or fall, or in eligibility."
            )

    def _check_values(self) -> None:
        if self.tests_values and self.is_empty:
            raise ValueError("codes: name the codes whose values are tested.")
        if self.unit and not self.tests_values:
            raise ValueError("unit: applies only with `above`, `below`, or a rise or fall.")
        if self.above is not None and self.below is not None and self.above >= self.below:
            raise ValueError(
                "above: no value is both above this and below `below`. For either of the two, "
                "define two outcomes and join them with `any`."
            )

    def _check_change(self) -> None:
        floors = {"rises_by": 0, "rises_times": 1, "falls_by": 0}
        given = [name for name in floors if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(
                f"{given[1]}: cannot stand beside `{given[0]}`. For either of the two, define two "
                "outcomes and join them with `any`."
            )
        for name in given:
            if getattr(self, name) <= floors[name]:
                raise ValueError(f"{name}: must be above {floors[name]}.")
            if self.within_days is None:
                raise ValueError(f"within_days: `{name}` needs it. Give a time, as in 48h.")

    @property
    def entries(self) -> tuple[str, ...]:
        starts = (f"{prefix}*" for prefix in self.prefixes)
        return tuple(dict.fromkeys((*self.codes, *starts, *self.ranges)))

    @property
    def in_words(self) -> str:
        more = f" or {len(self.entries) - 5:,} more" if len(self.entries) > 5 else ""
        return self.name or ", ".join(self.entries[:5]) + more

    @property
    def window_days(self) -> float | None:
        """In which the codes must lie: before the landmark, or else before the last of them."""
        return None if self.tests_change else self.within_days

    @property
    def is_plain(self) -> bool:
        """Every row of its whole `codes` and `prefixes` counts."""
        return not (self.block or self.tests_values or self.at_least > 1)

    @property
    def is_empty(self) -> bool:
        return not (self.codes or self.prefixes or self.ranges or self.code_list)

    @property
    def tests_change(self) -> bool:
        return (self.rises_by, self.rises_times, self.falls_by) != (None, None, None)

    @property
    def tests_values(self) -> bool:
        return self.above is not None or self.below is not None or self.tests_change
