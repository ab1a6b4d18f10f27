"""A history is stored once, in steps, and each landmark reads what plain loops say that it knew."""

import math
import tempfile
from datetime import datetime, timedelta
from pathlib import Path
from statistics import fmean, pstdev

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ehrpipe.tensors.shards import record_at
from ehrpipe.tensors.vocabulary import IN_PROGRESS, SPECIAL_CODES, Scale, Vocabulary
from ehrpipe.tensors.windows import WindowRule, pad_windows, plan_windows
from tests.deliveries import MAPPING, deliver
from tests.engine import Study, small_study

START = datetime(2020, 1, 1, 1)
# A value is its own score.
VOCABULARY = Vocabulary(
    (*SPECIAL_CODES, *"KL"), scales=dict.fromkeys("KL", Scale((-3, 3), (-3, 3)))
)
STAY = "id,visit,start,end\na,1,2020-01-01 08:00,2020-01-01 11:30"
EVENTS = """id,visit,code,time
a,1,X,2020-01-01 08:30
a,1,Y,2020-01-01 09:00
a,1,X,2020-01-01 10:20
a,1,BILL,"""


def study(folder, landmarks, *overrides):
    task = f"outcome: death, landmarks: {landmarks}"
    return small_study(folder, task, *overrides, visits=STAY, events=EVENTS)


def test_a_stay_is_cut_on_the_grid_of_its_landmarks_and_stored_once(tmp_path):
    hourly = study(tmp_path, "{every: 1h}")
    assert hourly.visit_codes == [["X", "Y"], ["[EMPTY]"], ["X"], ["BILL"]]
    assert hourly.labels["visit_index"].to_list() == [0, 1, 2]
    shard = hourly.chain.shard
    assert shard.visit_ids.tolist() == [0, 0, 1, 2, 3] and not shard.is_partial.any()
    assert (24 * shard.stay_days).round(2).tolist() == [1, 2, 3, 3.5]
    assert (
        shard.visit_kinds.tolist()[:3] == [IN_PROGRESS] * 3 and shard.visit_kinds[3] != IN_PROGRESS
    )


def test_a_landmark_off_the_grid_reads_the_finished_steps_and_one_of_its_own(tmp_path):
    mixed = study(tmp_path, "{after_visit_start: [45min, 2h, 150min]}", "inputs.step_days=2h")
    assert mixed.inputs == [[["X"]], [["X", "Y"]], [["X", "Y"], ["X"]]]
    assert mixed.chain.shard.is_partial.tolist() == [True, False, True, False]


def test_with_a_grid_a_landmark_at_discharge_reads_the_stay_in_steps(tmp_path):
    ended = study(tmp_path, "visit_end", "inputs.step_days=2h")
    assert ended.inputs == [[["X", "Y"], ["BILL", "X"]]]


def at(quarters):
    return START + timedelta(minutes=15 * quarters)


def records(stays, events, landmarks, grid, *, cut=math.inf):
    """The shard and its landmarks, from an export made at `cut`. Times are quarter hours."""
    tables = {
        "visits": ["id,visit,start,end"]
        + [f"a,{n},{at(s)},{at(e) if e <= cut else ''}" for n, (s, e) in stays.items() if s <= cut],
        "events": ["id,visit,code,time,value"]
        + [f"a,{n},{code},{at(t)},{value}" for n, code, t, value in events if t <= cut],
        "cohort": ["id,time", *(f"a,{at(t)}" for t in landmarks)],
    }
    task = "task: {outcome: death, horizons_days: 30, landmarks: {file: cohort, time: time}}"
    with tempfile.TemporaryDirectory() as folder:
        texts = {name: "\n".join(rows) for name, rows in tables.items()}
        data = deliver(Path(folder), MAPPING + task, **texts)
        steps = Study(data, *([f"inputs.step_days={15 * grid}min"] if grid else []), scoring=True)
        vars(steps.chain)["vocabulary"] = VOCABULARY
        return steps.chain.shard, steps.labels["visit_index"].to_numpy()


def spelled_out(shard, visit):
    record = record_at(shard, np.array([visit]))
    tokens = zip(record.visit_ids, record.codes, record.counts, record.values, strict=True)
    return [(int(v), VOCABULARY.codes[c], int(n), *map(float, s)) for v, c, n, s in tokens]


def by_plain_loops(stays, events, landmark, grid):
    points = {t for s, e in stays.values() for t in range(s + grid, e, grid)} if grid else set()
    ends = {(e, "end") for _, e in stays.values()} | {(t, "grid") for t in points}
    ends = sorted(end for end in ends if end[0] <= landmark)
    in_stay = any(s <= landmark < e for s, e in stays.values())
    if not ends or ends[-1][0] < landmark or (in_stay and ends[-1][1] == "end"):
        ends.append((landmark, "partial"))
    left, tokens = list(events), []
    for number, (end, kind) in enumerate(ends):
        own = [e for e in left if e[2] <= end and (kind != "end" or stays[e[0]][1] == end)]
        left = [event for event in left if event not in own]
        for code in "KL":
            if rows := sorted({(t, value) for _, c, t, value in own if c == code}):
                times, values = zip(*rows, strict=True)
                span = max(times[-1] - times[0], 1)
                recent = fmean(values, [math.exp(4 * (t - times[-1]) / span) for t in times])
                ranges = fmean(values), min(values), max(values), recent, pstdev(values)
                tokens.append((number, code, len(rows), values[-1], values[0], *ranges))
        if not own:
            tokens.append((number, "[EMPTY]", 1, *[math.nan] * 7))
    return tokens


@st.composite
def histories(draw):
    spans = draw(
        st.lists(st.tuples(st.integers(0, 20), st.integers(1, 20)), min_size=1, max_size=3)
    )
    stays = {number: (start, start + length) for number, (start, length) in enumerate(spans)}
    events = [
        (n, draw(st.sampled_from("KL")), draw(st.integers(*stays[n])), draw(st.integers(-8, 8)) / 4)
        for n in draw(st.lists(st.sampled_from(list(stays)), min_size=1, max_size=14))
    ]
    landmarks = sorted(draw(st.sets(st.integers(0, 42), min_size=1, max_size=8)))
    return stays, events, landmarks, draw(st.sampled_from([None, 2, 5]))


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(histories())
def test_each_landmark_reads_what_plain_loops_give_it_whatever_comes_later(history):
    stays, events, landmarks, grid = history
    shard, visits = records(stays, events, landmarks, grid)
    for landmark, visit in zip(landmarks, visits, strict=True):
        expected = by_plain_loops(stays, events, landmark, grid)
        found = spelled_out(shard, visit)
        assert found == [pytest.approx(token, abs=2e-3, nan_ok=True) for token in expected]

    # Alone, and from an export that was made at that instant, as in live scoring.
    number = len(landmarks) // 2
    if any(event[2] <= landmarks[number] for event in events):
        live = records(stays, events, [landmarks[number]], grid, cut=landmarks[number])
        np.testing.assert_equal(vars(record_at(*live)), vars(record_at(shard, visits[[number]])))

    # A partial step has the window that it would have at the end of a record of its own.
    for rule in (WindowRule(6), WindowRule(6, True, True), WindowRule(4, tokens_a_place=2)):
        for visit in visits:
            alone = record_at(shard, np.array([visit]))
            np.testing.assert_equal(
                up_to(shard, rule, visit), up_to(alone, rule, len(alone.gap_days) - 1)
            )


def up_to(shard, rule, visit):
    windows = plan_windows(shard, rule)
    window, [visit_id] = windows.scoring(np.array([visit]))
    padded = pad_windows(shard, windows, window)
    seen = padded.visit_ids[0] <= visit_id
    tokens = [padded[name][0, seen] for name in ("codes", "visit_ids", "values", "elapsed_days")]
    return [*tokens, padded.gap_days[0, : visit_id + 1], padded.stay_days[0, : visit_id + 1]]
