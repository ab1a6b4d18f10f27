"""How a column is spelled, where one cell cannot tell: `01/02/2024`, `1.250`, `250.0`.

The mapping may state it. Otherwise the cells of all the column's files vote, and doubt is refused.
Surveying first would read every table twice, so rows are typed by the answer that leads so far. If
the whole column ends with another answer, those rows are thrown away and the table is read again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ehrpipe.errors import UsageError

Question = Literal["day_order", "decimal", "whole_numbers", "encoding", "midnight", "letter_f"]
Dialect = dict[str, str]  # a column's answer to each question that its cells settled

# Besides a vote for an answer, a cell can be counted as one of these.
EITHER = "either"  # it fits both answers and means something else under each
DOUBT = "doubt"  # the same, and the usual answer may not be assumed for it

# The first answer is the usual one.
_ANSWERS: dict[Question, tuple[str, str]] = {
    "day_order": ("day_first", "month_first"),
    "decimal": ("point", "comma"),
    "whole_numbers": ("as_written", "floats"),
    "encoding": ("utf-8", "cp1252"),
    # A cell at midnight votes for the second, and any other for the first.
    "midnight": ("time", "date"),
    "letter_f": ("false", "female"),  # in a column called `female`
}
_REFUSALS: dict[Question, str] = {
    "day_order": "whether the day or the month comes first. "
    'Set source.time_format, for example to "%d/%m/%Y" or "%m/%d/%Y".',
    "decimal": "whether a comma or a point marks the decimals. "
    "Set source.decimal to comma or point.",
    "letter_f": "whether F means false or female. State the coding in source.subjects.sex.",
}
_STRAY_SHARE = 0.01  # votes this rare are taken for typing errors
_TOO_MANY_MIDNIGHTS = 20  # for chance, in a column that had times of day in training


def _leader(question: Question, votes: Counter[str]) -> str | None:
    usual, other = _ANSWERS[question]
    if not (votes[usual] or votes[other]):
        return None
    if question == "whole_numbers":
        return usual if votes[usual] else other  # one 401.9 shows that 250.0 is a code
    if question == "midnight":
        return usual if votes[usual] > _STRAY_SHARE * votes.total() else other
    return other if votes[other] > votes[usual] else usual


def _problem(question: Question, votes: Counter[str], stored: str | None) -> str | None:
    fewer, more = sorted(votes[answer] for answer in _ANSWERS[question])
    if fewer > _STRAY_SHARE * (fewer + more):
        return "its values contradict each other on"
    if not more:
        return "no value settles" if votes[DOUBT] and not stored else None
    # One typing error must not turn a small delivery against the data that the model saw.
    if stored and stored != _leader(question, votes) and more < votes[EITHER] + votes[DOUBT]:
        return "its values and the model's training data disagree on"
    return None


@dataclass
class Survey:
    """The votes of one table's columns."""

    stored: Mapping[str, Dialect]  # what a model's training data settled
    is_one_subject: bool = False
    votes: dict[tuple[str, Question], Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    answered: set[tuple[str, Question, str]] = field(default_factory=set)
    closed: bool = False

    def ask(self, column: str, question: Question, votes: Mapping[str, int]) -> str:
        """Counts a block's votes, and gives the answer by which to type that block."""
        if not self.closed:
            self.votes[column, question].update(votes)
        answer = self._answer(column, question) or _ANSWERS[question][0]
        if any(votes.values()):
            self.answered.add((column, question, answer))
        return answer

    def _answer(self, column: str, question: Question) -> str | None:
        votes, stored = self.votes[column, question], self.stored.get(column, {}).get(question)
        # One subject may well have only midnights, or only codes such as 250.0.
        if self.is_one_subject and stored and (question == "midnight" or stored == "as_written"):
            return stored
        # Other rows of a delivery must not decide when one subject's rows were known.
        if question == "midnight" and (stored == "date" or votes["date"] < _TOO_MANY_MIDNIGHTS):
            return stored or _leader(question, votes)
        return _leader(question, votes) or stored

    def settle(self, place: Callable[[str], str]) -> dict[str, Dialect]:
        """Ends the vote. From here on, `ask` gives each column's one answer."""
        self.closed = True
        dialects: dict[str, Dialect] = {}
        for (column, question), votes in sorted(self.votes.items()):
            stored = self.stored.get(column, {}).get(question)
            if question in _REFUSALS and (problem := _problem(question, votes, stored)):
                raise UsageError(f"{place(column)}: {problem} {_REFUSALS[question]}")
            if answer := self._answer(column, question):
                dialects.setdefault(column, {})[question] = answer
        return dialects

    @property
    def needs_other_rows(self) -> bool:
        """Of a few rows: they do not show that their table is still spelled as in training."""
        return any(
            _leader(question, votes)
            != self.stored.get(column, {}).get(question, _ANSWERS[question][0])
            for (column, question), votes in self.votes.items()
            if any(votes.values())
        )

    @property
    def changed_its_answer(self) -> bool:
        return any(
            answer != (self._answer(column, question) or _ANSWERS[question][0])
            for column, question, answer in self.answered
        )


@dataclass(frozen=True)
class Tally:
    """All that one pass over a table counts."""

    survey: Survey
    counts: Counter[str] = field(default_factory=Counter)  # what the table's checks need
    numbers: Counter[str] = field(default_factory=Counter)  # results, by code
    words: Counter[str] = field(default_factory=Counter)
    filled_times: Counter[str] = field(default_factory=Counter)  # cells, by column
    short_years: Counter[str] = field(default_factory=Counter)
