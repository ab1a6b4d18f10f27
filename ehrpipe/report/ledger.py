"""The row ledger, with faults told from rows that were set aside by design."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ehrpipe.report.formatting import share
from ehrpipe.report.small_counts import coarse
from ehrpipe.results.summary import Summary

# Every other reason is a fault. The reader's own list needs Polars, so a test holds the two equal.
NO_FAULTS = {
    "filtered": "left out by a filter in the mapping",
    "unmapped": "the source maps the code to no concept",
    "static": "a fact about the subject that has no time",  # in summaries of format 1
    "no_code": "the row holds no code to make a token from",
    "open_visit": "the visit has not ended, so only a landmark inside it is given its timed rows",
    "duplicate": "a row that repeats another",
}


@dataclass(frozen=True)
class Account:
    table: str
    read: int
    kept: int
    faults: dict[str, int]
    others: dict[str, int]
    faulty: int
    not_faulty: int
    balances: bool

    @property
    def faulty_share(self) -> str:
        """Of the rows that pass the filter, as in the check on faulty rows."""
        return share(self.faulty, max(self.read - self.others.get("filtered", 0), self.faulty))


def _account(table: str, read: int, kept: int, set_aside: Mapping[str, int], limit: int) -> Account:
    """Sums are made of the true counts, and only then rounded to `report.min_count`."""
    faults = {why: n for why, n in set_aside.items() if why not in NO_FAULTS}
    others = {why: n for why, n in set_aside.items() if why in NO_FAULTS}
    return Account(
        table,
        coarse(read, limit),
        coarse(kept, limit),
        faults={why: coarse(n, limit) for why, n in faults.items()},
        others={why: coarse(n, limit) for why, n in others.items()},
        faulty=coarse(sum(faults.values()), limit),
        not_faulty=coarse(sum(others.values()), limit),
        balances=read == kept + sum(set_aside.values()),
    )


def accounts(summary: Summary) -> list[Account]:
    return [
        _account(table, rows["read"], rows["kept"], rows["set_aside"], summary.min_count)
        for table, rows in summary.ledger.items()
    ]


def total(summary: Summary) -> Account:
    tables = summary.ledger.values()
    read, kept = (sum(rows[key] for rows in tables) for key in ("read", "kept"))
    set_aside = sum((Counter(rows["set_aside"]) for rows in tables), Counter[str]())
    return _account("All tables", read, kept, set_aside, summary.min_count)
