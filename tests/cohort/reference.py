"""Landmarks, outcomes, follow-up and splits in plain Python, one subject and landmark at a time.

It follows docs/tasks.md, and shares no rule with the engine. A time is a `date` or a `datetime`.
"""

from collections import namedtuple
from datetime import datetime, time, timedelta
from fnmatch import fnmatch
from fractions import Fraction
from itertools import combinations, pairwise

import polars as pl

from ehrpipe.tables.splits import hash_splits
from tests.reference import (
    age,
    both_timed,
    by,
    day,
    days_between,
    instant,
    opening,
    outside_life,
    place,
    stay_fault,
)

Subject = namedtuple("Subject", "id birth death seen family")
Stay = namedtuple("Stay", "id visit start end kind site")
Period = namedtuple("Period", "id start end")
Listed = namedtuple("Listed", "id time")
Result = namedtuple("Result", "id visit time code value", defaults=[None])  # as "1.3" or ">2"
Export = namedtuple("Export", "subjects visits events notes periods cohort")

Fact = namedtuple("Fact", "code time occurred visible visit is_input value began")
Life = namedtuple("Life", "subject stays facts periods listed")
Landmark = namedtuple("Landmark", "time stay number")
Row = namedtuple("Row", "subject time split visit outcomes record")

TICK, YEAR = timedelta(microseconds=1), timedelta(days=365)
STAY, DAY_VISIT, GRID = range(3)  # the order of steps that end at one instant


def life_of(subject, export):
    stays = [s for s in export.visits if s.id == subject.id and not stay_fault(subject, s)]
    facts = []
    for is_input, rows in ((True, export.events), (False, export.notes)):
        for event in (e for e in rows if e.id == subject.id):
            where = place(subject, event, stays, export.visits)
            linked = next((s for s in stays if s.visit == event.visit), None)
            when = event.time or (linked and linked.end)
            if not when or (isinstance(where, str) and where != "open_visit"):
                continue
            if not is_input and any(
                (f.code, f.time, f.is_input) == (event.code, when, False) for f in facts
            ):
                continue  # a repeat, since such rows join no visit
            if is_input and where != "open_visit":
                together = [opening(s.start) for s in stays if instant(s.end) == where[0]]
                start = opening(day(when)) if where[1] else min(together)
                occurred = min(instant(when), where[0])
            else:
                holds = linked and (not linked.end or by(when, linked.end))
                start = opening(linked.start) if holds else datetime.min
                occurred, where = instant(when), None
            visible, began = max(occurred, start), start if start > datetime.min else occurred
            facts.append(
                Fact(event.code, when, occurred, visible, where, is_input, event.value, began)
            )
    periods = [
        p for p in export.periods if p.id == subject.id and (not p.end or by(p.start, p.end))
    ]
    listed = [
        row.time
        for row in export.cohort
        if row.id == subject.id and not outside_life(subject, row.time)
    ]
    stays.sort(key=lambda s: (opening(s.start), s.visit))
    return Life(subject, stays, facts, periods, listed)


def before(life, cut):
    def past(moment):
        return moment if moment and opening(moment) < cut else None

    return Life(
        life.subject._replace(death=past(life.subject.death)),
        [s._replace(end=past(s.end)) for s in life.stays if past(s.start)],
        [fact for fact in life.facts if fact.visible < cut],
        [p._replace(end=past(p.end)) for p in life.periods if past(p.start)],
        life.listed,
    )


def span(days):
    return timedelta(minutes=round(days * 24 * 60))


def number(value):
    return Fraction(str(value).lstrip("<>"))


def within_limits(value, codes):
    if codes.above is None:
        return True
    if not value or value[0] == "<":
        return False
    return (
        number(value) >= number(codes.above)
        if value[0] == ">"
        else number(value) > number(codes.above)
    )


def has_changed(earlier, later, codes):
    if earlier.code != later.code or not (earlier.value and later.value):
        return False
    if not timedelta(0) < instant(later.time) - instant(earlier.time) <= span(codes.within_days):
        return False
    low, high = (later.value, earlier.value) if codes.falls_by else (earlier.value, later.value)
    if low[0] == ">" or high[0] == "<":
        return False
    if codes.rises_times:
        return number(low) > 0 and number(high) / number(low) >= number(codes.rises_times)
    return number(high) - number(low) >= number(codes.rises_by or codes.falls_by)


def is_listed(fact, codes):
    """The generated codes go by prefix, and the ends of a range have three characters."""
    if not codes.block:
        return fact.code in codes.codes
    code = fact.code.replace(".", "")
    below = any(code.startswith(entry.replace(".", "")) for entry in codes.codes)
    between = any(text[:3] <= code[:3] <= text[4:] for text in codes.ranges)
    return ("events" if fact.is_input else "notes") in codes.block and (below or between)


def time_between(earlier, later, days):
    """On the calendar if `days` are whole, and else on the clock."""
    return later - earlier if days % 1 else later.date() - earlier.date()


def meeting(life, codes, at=None):
    """The facts that are the last of `at_least`, in the window before `at` or before themselves."""
    facts, apart = list(matching(life, codes)), codes.apart_days or 1
    window = None if codes.tests_change else codes.within_days
    for fact in facts:
        for earlier in combinations(sorted(f.visible for f in facts), codes.at_least - 1):
            times = [*earlier, fact.visible]
            if any(time_between(a, b, apart) < span(apart) for a, b in pairwise(times)):
                continue
            if window and time_between(times[0], at or times[-1], window) > span(window):
                continue
            is_late = earlier and fact.visible > fact.occurred
            yield fact._replace(time=fact.visible, occurred=fact.visible) if is_late else fact
            break


def matching(life, codes):
    """The facts that a set of codes matches. A change is visible once both of its ends are."""
    for fact in life.facts:
        if not is_listed(fact, codes) or not within_limits(fact.value, codes):
            continue
        if not codes.tests_change:
            yield fact
        elif known := [f.visible for f in life.facts if has_changed(f, fact, codes)]:
            yield fact._replace(visible=max(fact.visible, min(known)))


def is_stale(stay, data_end):
    return not stay.end and opening(stay.start) + YEAR < data_end


def as_moment(at):
    return at.date() if at.time() == time.max else at


def offsets_into(stay, spec, data_end):
    if not spec.every:
        yield from spec.times_into_stay
        return
    offset = step = timedelta(hours=int(spec.every.removesuffix("h")))
    while instant(stay.start) + offset <= data_end and not is_stale(stay, data_end):
        yield offset
        offset += step


def landmarks_of(life, task, data_end):
    kinds, spec = task.eligibility.visit_kinds, task.landmarks

    def fits(stay):
        return not kinds or stay.kind in kinds

    if spec.kind == "visit_end":
        ends = sorted({instant(s.end) for s in life.stays if s.end})
        for number, end in enumerate(ends, 1):
            together = [s for s in life.stays if instant(s.end) == end]
            if any(map(fits, together)):
                yield Landmark(as_moment(end), together[0], number)
    elif spec.kind in ("after_visit_start", "every"):
        found = {}
        for number, stay in enumerate(life.stays, 1):
            for offset in offsets_into(stay, spec, data_end):
                at = instant(stay.start) + offset
                there = at < instant(stay.end) if stay.end else at <= data_end
                if there and fits(stay) and not is_stale(stay, data_end):
                    found.setdefault(at, Landmark(as_moment(at), stay, number))
        yield from (found[at] for at in sorted(found))
    else:
        times = {instant(moment) for moment in life.listed}
        if spec.first:
            times = sorted(f.visible for f in meeting(life, spec.first))[:1]
        for at in sorted(times):
            begun = [s for s in life.stays if opening(s.start) <= at]
            live = [s for s in begun if at <= instant(s.end) and not is_stale(s, data_end)]
            stay = next(filter(fits, live), None)
            if stay or not kinds:
                yield Landmark(as_moment(at), stay, len(begun))


def holding_period(life, at, open_end):
    merged = []
    for period in sorted(life.periods, key=lambda p: opening(p.start)):
        start, end = opening(period.start), day(period.end or open_end)
        if merged and (start.date() - merged[-1][1]).days <= 1:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    begun = [span for span in merged if span[0] <= instant(at)]
    return begun[-1] if begun and begun[-1][1] >= day(at) else None


def is_eligible(life, landmark, config, last_day):
    task, at, death = config.task, landmark.time, life.subject.death
    at_end, rules = task.landmarks.kind == "visit_end", task.eligibility
    if death and (day(death) <= day(at) if at_end else by(death, at)):
        return False
    if task.landmarks.washout_days:
        records = [s.start for s in life.stays] + [f.visible for f in life.facts]
        stated = config.source.observed_from and day(
            datetime.fromisoformat(config.source.observed_from)
        )
        since = stated or min(map(day, records))
        if config.source.follow_up_ends.periods:
            period = holding_period(life, at, last_day)
            since = day(period[0]) if period else day(at)
            since = max(since, stated or since)
        if (day(at) - since).days < task.landmarks.washout_days:
            return False

    def has_had(codes):
        def seen(fact):
            if at_end and fact.is_input:
                return max(fact.visit[0], fact.visible) if fact.visit else datetime.max
            return fact.visible

        return any(seen(f) <= instant(at) for f in meeting(life, codes, instant(at)))

    return (
        age(life.subject.birth, at) >= (rules.min_age or 0)
        and landmark.number >= (rules.from_visit or 0)
        and all(map(has_had, rules.with_codes))
        and not any(map(has_had, rules.without_codes))
    )


def follow_up_of(life, at, config, last_day, data_end, cut):
    source, death = config.source, life.subject.death
    rule = source.follow_up_ends.rule
    if rule == "column":
        end = life.subject.seen or death
    elif rule == "periods":
        period = holding_period(life, at, last_day)
        end = period and period[1]
    elif rule == "last_record":
        ends = [f.visit[0] for f in life.facts if f.visit] + [s.end for s in life.stays if s.end]
        known = [e for e in ends if instant(e) < cut] + [s.start for s in life.stays]
        end = max(map(day, filter(None, [*known, death])), default=None)
    elif rule == "days_after_landmark" and config.task.landmarks.kind == "visit_end":
        end = datetime.max
    elif rule == "days_after_landmark":
        begun = [s for s in life.stays if opening(s.start) <= instant(at)]
        ends = [instant(s.end) for s in begun if not is_stale(s, data_end)]
        end = max(ends, default=None)
        if end == datetime.max:
            end = data_end
        elif end:
            days = timedelta(source.follow_up_ends.days_after_landmark)
            end = datetime.max if end >= instant(at) else end + days
    else:
        end = last_day
    if source.deaths_after_follow_up == "count" and death and not (end and by(death, end)):
        end = death
    return cut - TICK if end and instant(end) >= cut - TICK and cut < datetime.max else end


def follows_on(end, start):
    return day(start) <= day(end) or (both_timed(end, start) and start - end <= timedelta(hours=1))


def next_visit(life, at, outcome, at_end):
    stays = [s for s in life.stays if not outcome.visit_kinds or s.kind in outcome.visit_kinds]
    stays = [s._replace(end=s.end or opening(s.start) + YEAR) for s in stays]
    if not at_end:
        stays = [
            stay
            for n, stay in enumerate(stays)
            if not (n and follows_on(max((s.end for s in stays[:n]), key=instant), stay.start))
        ]
    start = next((s.start for s in stays if opening(s.start) > instant(at)), None)
    under_way = any(opening(s.start) <= instant(at) < instant(s.end) for s in stays)
    return start, not (at_end and (under_way or (start and follows_on(at, start))))


def dies_in(stay, death):
    """By its end, within an hour after it, or on the day whose midnight stands for its end."""
    if not (death and stay.end):
        return bool(death)
    soon = isinstance(death, datetime) and death - instant(stay.end) <= timedelta(hours=1)
    return by(death, stay.end) or soon or stay.end == opening(day(death))


def death_in(stay, death):
    return stay.end if stay.end and day(death) > day(stay.end) else death


def has_had_in_stay(landmark, times):
    """Each of `times` is when something occurred, and when its visit began."""
    if not (stay := landmark.stay):
        return False
    return any(
        at <= instant(landmark.time) and (at > instant(stay.start) or began >= opening(stay.start))
        for at, began in times
    )


def occurrences(life, landmark, task, outcome, counted=None, until=None):
    """For each plain outcome behind this one: its next time, whether at risk, and its `until`."""
    counted = counted or outcome.once_per or (outcome.recurrent and "always")
    until = until or outcome.until
    at, at_end = landmark.time, task.landmarks.kind == "visit_end"
    death = life.subject.death
    if outcome.any:
        members = (task.outcomes[name] for name in outcome.any)
        return [o for m in members for o in occurrences(life, landmark, task, m, counted, until)]
    if outcome.event == "death":
        when, at_risk = death, True
    elif outcome.event == "next_visit":
        when, at_risk = next_visit(life, at, outcome, at_end)
        if counted == "stay":
            starts = [opening(s.start) for s in life.stays if s.kind in outcome.visit_kinds]
            at_risk = not has_had_in_stay(landmark, zip(starts, starts, strict=True))
    else:
        facts = list(meeting(life, outcome))
        later = [f.time for f in facts if (opening(f.time) if at_end else f.occurred) > instant(at)]
        when, at_risk = min(later, key=instant, default=None), counted or len(later) == len(facts)
        if counted == "stay":
            times = [(max(f.occurred, f.began), f.began) for f in facts]
            at_risk = not has_had_in_stay(landmark, times)
        if when and death and not by(when, death):
            when = death
    if until:
        stay = landmark.stay
        at_risk = at_risk and bool(stay) and instant(stay.end) > instant(at)
        if when and stay and dies_in(stay, death):
            when = death_in(stay, death) if outcome.event == "death" else when
        elif when and stay and stay.end and not by(when, stay.end):
            when = None
    return [(when, at_risk, until)]


def label_of(life, landmark, task, outcome, follow_up, data_end):
    found = occurrences(life, landmark, task, outcome)
    if not all(at_risk for _, at_risk, _ in found):
        return None
    horizons = outcome.horizons_days or task.horizons_days
    at, death, horizon = landmark.time, life.subject.death, max(horizons)
    when, rival = min((w for w, _, _ in found if w), key=instant, default=None), death
    if all(until for _, _, until in found):
        leaves = landmark.stay.end
        rival = death_in(landmark.stay, death) if dies_in(landmark.stay, death) else leaves
        if not leaves and follow_up and data_end <= instant(follow_up):
            follow_up = data_end
    if when and death and not by(when, death):
        when = None
    for event, moment in ((1, when), (2, rival)):
        if moment and follow_up and by(moment, follow_up):
            days = days_between(at, moment) or days_between(at, instant(moment))
            if days <= horizon:
                return None if days <= task.gap_days else (days, event)
    if not follow_up:
        return 0, 0
    if any(days % 1 for days in horizons) and not isinstance(follow_up, datetime):
        at, follow_up = instant(at), instant(follow_up)  # the hours of its last day count
    return max(0, min(days_between(at, follow_up), horizon)), 0


def grid_points(life, step_days, at):
    for stay in life.stays if step_days else ():
        point, until = instant(stay.start), min(instant(stay.end), opening(stay.start) + YEAR)
        while (point := point + span(step_days)) < until and point <= at:
            yield point


def record_of(life, at, at_end, step_days, hidden):
    """The codes of each step that the model is given. A step is its end and its kind."""
    inputs = [fact for fact in life.facts if fact.is_input]
    points = set(grid_points(life, step_days, at))
    ends = {(instant(s.end), STAY) for s in life.stays if s.end}
    ends |= {f.visit for f in inputs if f.visit} | {(point, GRID) for point in points}
    ends = sorted(end for end in ends if end[0] <= at)
    if at_end:
        ends = [end for end in ends if end <= (at, STAY)]

    def step_of(fact):
        later = [(point, GRID) for point in points if fact.visible <= point]
        return min([*later, fact.visit or (datetime.max, STAY)])

    steps = [{f.code for f in inputs if step_of(f) == end} for end in ends]
    pending = {f.code for f in inputs if f.visible <= at and step_of(f) not in ends}
    in_stay = any(
        instant(s.start) <= at < min(instant(s.end), opening(s.start) + YEAR) for s in life.stays
    )
    knows_more = pending or in_stay or not ends or ends[-1][0] < at
    if not at_end and at not in points and knows_more:
        steps.append(pending)
    shown = (
        {code for code in codes if not any(fnmatch(code, h) for h in hidden)} for codes in steps
    )
    return [sorted(codes) or ["[EMPTY]"] for codes in shown]


def is_at_site(splits, subject, stay):
    values = {"family": subject.family, "site": stay and stay.site}
    return all(values[name] in wanted for name, wanted in splits.held_out_where.items())


def split_of(life, splits):
    subject = life.subject
    if splits.held_out_where and any(is_at_site(splits, subject, s) for s in life.stays or [None]):
        return "held_out"
    sites = sorted((opening(s.start), s.site) for s in life.stays if s.site)
    group = {"family": subject.family, "site": sites and sites[0][1], None: None}[splits.by]
    return hash_splits(pl.Series([group or subject.id]), splits).item()


def study(export, config):
    task, splits, ends = config.task, config.splits, config.source.follow_up_ends
    lives = [life_of(subject, export) for subject in sorted(export.subjects)]
    anchors = [s.start for life in lives for s in life.stays]
    anchors += [life.subject.death for life in lives if life.subject.death]
    recorded = [f.time for life in lives for f in life.facts]
    recorded += [s.end for life in lives for s in life.stays if s.end]
    at_end = task.landmarks.kind == "visit_end"
    stated = ends.at if ends.rule == "date" else ends.until
    stated = stated and day(datetime.fromisoformat(stated))

    whole = (stated or max(map(day, anchors)), max(map(instant, anchors + recorded)))
    sides = [(splits.cut or datetime.min, datetime.max, *whole)]
    if splits.cut:
        eve = splits.cut - TICK
        sides.insert(0, (datetime.min, splits.cut, stated or day(eve), eve))
    for full in lives:
        for since, cut, last_day, data_end in sides:
            life = before(full, cut)
            split = "held_out" if since == splits.cut else split_of(life, splits)
            for landmark in landmarks_of(life, task, data_end):
                at, stay = landmark.time, landmark.stay
                elsewhere = splits.held_out_where and not is_at_site(splits, life.subject, stay)
                if not since <= instant(at) < cut or (split == "held_out" and elsewhere):
                    continue
                if not is_eligible(life, landmark, config, last_day):
                    continue
                follow_up = follow_up_of(life, at, config, last_day, data_end, cut)
                labels = [
                    label_of(life, landmark, task, outcome, follow_up, data_end)
                    for outcome in task.all_outcomes.values()
                ]
                if any(labels):
                    record = record_of(
                        full, instant(at), at_end, config.step_days, config.inputs.exclude
                    )
                    visit = stay and stay.visit
                    yield Row(life.subject.id, instant(at), split, visit, labels, record)
