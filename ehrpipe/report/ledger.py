"""The row ledger, with faults told from rows that were set aside by design."""

from dataclasses import dataclass

from ehrpipe.report.formatting import share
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

    @property
    def faulty(self) -> int:
        return sum(self.faults.values())

    @property
    def not_faulty(self) -> int:
        return sum(self.others.values())

    @property
    def faulty_share(self) -> str:
        """Of the rows that pass the filter, as in the check on faulty rows."""
        return share(self.faulty, self.read - self.others.get("filtered", 0))

    @property
    def balances(self) -> bool:
        return self.read == self.kept + self.faulty + self.not_faulty


def accounts(summary: Summary) -> list[Account]:
    return [
        Account(
            table,
            rows["read"],
            rows["kept"],
            faults={why: n for why, n in rows["set_aside"].items() if why not in NO_FAULTS},
            others={why: n for why, n in rows["set_aside"].items() if why in NO_FAULTS},
        )
        for table, rows in summary.ledger.items()
    ]


def total(tables: list[Account]) -> Account:
    faults: dict[str, int] = {}
    others: dict[str, int] = {}
    for account in tables:
        faults |= {why: faults.get(why, 0) + n for why, n in account.faults.items()}
        others |= {why: others.get(why, 0) + n for why, n in account.others.items()}
    read, kept = sum(a.read for a in tables), sum(a.kept for a in tables)
    return Account("All tables", read, kept, faults, others)
