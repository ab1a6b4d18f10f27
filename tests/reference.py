"""The rules for time and tokens in plain Python, to check the Polars engine against.

cohort/reference.py builds landmarks, labels and splits on them.
A time is a `date` or a `datetime`. Rows are assumed readable, with unique keys.
"""

from collections import Counter, namedtuple
from datetime import datetime, time, timedelta

Subject = namedtuple("Subject", "id birth death")
Stay = namedtuple("Stay", "id visit start end")
Event = namedtuple("Event", "id visit time code")


def day(moment):
    return moment.date() if isinstance(moment, datetime) else moment


def both_timed(a, b):
    return isinstance(a, datetime) and isinstance(b, datetime)


def by(a, b):
    return a <= b if both_timed(a, b) else day(a) <= day(b)


def days_between(a, b):
    return (b - a).total_seconds() / 86400 if both_timed(a, b) else (day(b) - day(a)).days


def instant(end):
    if end is None:
        return datetime.max
    return end if isinstance(end, datetime) else datetime.combine(end, time.max)


def opening(start):
    return start if isinstance(start, datetime) else datetime.combine(start, time.min)


def outside_life(subject, moment):
    if day(moment) < subject.birth:
        return "before_birth"
    if subject.death and day(moment) > day(subject.death):
        return "after_death"
    return None


def stay_fault(subject, stay):
    if stay.end and not by(stay.start, stay.end):
        return "ends_before_start"
    return outside_life(subject, stay.start)


def place(subject, event, own, all_stays):
    """A reason, or the visit as (its end, whether it is a day visit)."""
    linked = next((s for s in all_stays if s.visit == event.visit), None)
    if not linked and not event.time:
        return "unknown_visit"
    if linked and linked.id != subject.id:
        if not event.time or by(linked.start, event.time):
            return "other_subjects_visit"
        linked = None
    if linked and linked not in own:
        return "visit_set_aside"
    closed_next_day = (
        linked
        and linked.end
        and subject.death
        and days_between(day(subject.death), linked.end) == 1
    )
    is_last_entry = closed_next_day and event.time and by(event.time, linked.end)
    fault = event.time and outside_life(subject, event.time)
    if fault and not (fault == "after_death" and is_last_entry):
        return fault
    if linked and event.time and linked.end and not by(event.time, linked.end):
        linked = None
    if not linked:
        holding = [
            s for s in own if by(s.start, event.time) and (not s.end or by(event.time, s.end))
        ]
        holding = [s for s in holding if by(event.time, opening(s.start) + timedelta(days=365))]
        linked = min(holding, key=lambda s: instant(s.end), default=None)
    if not linked:
        return instant(day(event.time)), True
    return (instant(linked.end), False) if linked.end else "open_visit"


def age(birth, at):
    return min(90, at.year - birth.year - ((at.month, at.day) < (birth.month, birth.day)))


def tokenise(subjects, stays, events):
    tokens, ledger = [], Counter()
    seen = set()
    for subject in sorted(subjects):
        own = [s for s in stays if s.id == subject.id and not stay_fault(subject, s)]
        visits = {(instant(s.end), False): set() for s in own if s.end}
        for event in (e for e in events if e.id == subject.id):
            where = place(subject, event, own, stays)
            if isinstance(where, str):
                ledger[where] += 1
            else:
                visits.setdefault(where, set()).add(event.code)
                stay = next((s for s in own if s.visit == event.visit), None)
                row = (subject.id, where, event.code, event.time or stay.end)
                ledger["duplicate" if row in seen else "kept"] += 1
                seen.add(row)
        for number, (key, codes) in enumerate(sorted(visits.items())):
            years = age(subject.birth, key[0])
            tokens += [(subject.id, number, years, code) for code in sorted(codes) or ["[EMPTY]"]]
    return tokens, ledger
