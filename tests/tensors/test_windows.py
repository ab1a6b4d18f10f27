import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ehrpipe.tensors.vocabulary import CLS, UNK
from ehrpipe.tensors.windows import WindowRule, pad_windows, plan_windows
from tests.tensors.cohorts import Subject, Visit, shard_of


def padded(subjects, rule):
    shard = shard_of(subjects)
    windows = plan_windows(shard, rule)
    return windows, pad_windows(shard, windows, np.arange(len(windows)))


def record(*sizes):
    return Subject([Visit(range(10, 10 + size)) for size in sizes])


def bounds(windows):
    return np.stack([windows.first_visit, windows.first_scored, windows.end_visit], 1).tolist()


def test_three_visits_flatten_to_four_aligned_tensors_padded_with_zero():
    visits = [Visit([250, 401, 500], 62), Visit([250, 428], 62), Visit([428], 63)]
    _, out = padded([Subject(visits), record(8)], WindowRule(16))
    assert out.codes[0].tolist() == [250, 401, 500, 250, 428, 428, 0, 0]
    assert out.ages[0].tolist() == [62, 62, 62, 62, 62, 63, 0, 0]
    assert out.visit_ids[0].tolist() == [0, 0, 0, 1, 1, 2, 0, 0]
    assert out.attention_mask[0].tolist() == [1, 1, 1, 1, 1, 1, 0, 0]


def test_a_visit_that_does_not_fit_opens_a_window_with_up_to_half_as_context():
    windows, out = padded([record(3, 2, 2, 4, 3, 1)], WindowRule(8))
    assert bounds(windows) == [[0, 0, 3], [1, 3, 4], [3, 4, 6]]
    assert out.visit_ids[1].tolist() == [0, 0, 1, 1, 2, 2, 2, 2]


def test_cut_at_the_landmark_each_visit_ends_a_window_of_the_latest_whole_visits():
    windows, _ = padded([record(3, 2, 2, 4)], WindowRule(8, cut_at_landmark=True))
    assert bounds(windows) == [[0, 0, 1], [0, 1, 2], [0, 2, 3], [1, 3, 4]]


@pytest.mark.parametrize(
    ("max_length", "kept"),
    [(12, [UNK, 30, 9, 20, 6, 5]), (10, [UNK, 30, 9, 20, 5]), (6, [30, 9, 20]), (4, [9, 20])],
)
def test_the_cap_cuts_later_blocks_first_then_unknown_and_rare_codes(max_length, kept):
    visit = Visit([UNK, 30, 9, 20, 6, 5], blocks=[0, 0, 0, 0, 1, 1])
    windows, out = padded([Subject([visit])], WindowRule(max_length))
    assert (out.codes[0].tolist(), windows.cut_tokens) == (kept, 6 - len(kept))


def test_a_cls_token_opens_each_visit_and_counts_towards_its_cap():
    visits = [Visit([7, 6, 5], 40), Visit([8], 41)]
    windows, out = padded([Subject(visits)], WindowRule(6, cls=True))
    assert out.codes[0].tolist() == [CLS, 6, 5, CLS, 8]
    assert out.ages[0].tolist() == [40, 40, 40, 41, 41]
    assert windows.cut_tokens == 1


def test_a_cls_token_has_no_result_of_its_own():
    _, out = padded([Subject([Visit([20], values={20: 1.0})])], WindowRule(6, cls=True))
    assert (out.counts.tolist(), out.value_mask.tolist()) == ([[1, 2]], [[0, 1]])
    assert (out.elapsed_days.tolist(), out.values[0, :, 0].tolist()) == ([[0, 0.25]], [0, 1])


def test_an_empty_shard_has_no_window():
    windows, out = padded([], WindowRule(8))
    assert (len(windows), windows.cut_tokens, out.codes.shape) == (0, 0, (0, 0))


def reference_windows(subject, rule):
    """Each window as (its tokens, how many of its visits are context), by plain loops."""

    def tokens_of(visit):
        def precedence(i):
            return visit.blocks[i], visit.codes[i] == UNK, visit.codes[i]

        kept = sorted(range(len(visit.codes)), key=precedence)[: rule.max_length // 2 - rule.cls]
        codes = [CLS] * rule.cls + [visit.codes[i] for i in sorted(kept)]
        return [(code, visit.age) for code in codes]

    def latest(visits, room):
        while sum(map(len, visits)) > room:
            visits = visits[1:]
        return visits

    visits = [tokens_of(visit) for visit in subject.visits]
    windows = []
    for number, visit in enumerate(visits):
        if rule.cut_at_landmark:
            context = latest(visits[:number], rule.max_length - len(visit))
        elif windows and sum(map(len, windows[-1][0])) + len(visit) <= rule.max_length:
            windows[-1][0].append(visit)
            continue
        else:
            context = latest(visits[:number], rule.max_length // 2)
        windows.append(([*context, visit], len(context)))
    return [
        ([(*token, i) for i, visit in enumerate(held) for token in visit], context)
        for held, context in windows
    ]


def built_windows(subjects, rule):
    windows, out = padded(subjects, rule)
    assert windows.lengths.tolist() == out.attention_mask.sum(1).tolist()
    tokens = np.stack([out.codes, out.ages, out.visit_ids], axis=2)
    context = (windows.first_scored - windows.first_visit).tolist()
    return [
        ([tuple(token) for token in row[mask == 1].tolist()], count)
        for row, mask, count in zip(tokens, out.attention_mask, context, strict=True)
    ]


VISITS = st.builds(
    lambda tokens, age: Visit([c for _, c in tokens], age, [b for b, _ in tokens]),
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from([UNK, *range(5, 12)])), min_size=1, max_size=9
    ),
    st.integers(0, 90),
)
SUBJECTS = st.builds(Subject, st.lists(VISITS, min_size=1, max_size=10))
RULES = st.builds(WindowRule, st.integers(4, 17), st.booleans(), st.booleans())


@settings(derandomize=True, deadline=None, database=None, max_examples=120)
@given(st.lists(SUBJECTS, min_size=1, max_size=3), RULES)
def test_the_window_builder_agrees_with_plain_loops(subjects, rule):
    expected = [window for subject in subjects for window in reference_windows(subject, rule)]
    assert built_windows(subjects, rule) == expected


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(SUBJECTS, RULES)
def test_later_visits_change_nothing_before_a_visit_in_its_window(subject, rule):
    whole = built_windows([subject], rule)
    for count in range(1, len(subject.visits)):
        *earlier, (tokens, context) = built_windows([Subject(subject.visits[:count])], rule)
        assert earlier == whole[: len(earlier)]
        later_tokens, later_context = whole[len(earlier)]
        assert (later_tokens[: len(tokens)], later_context) == (tokens, context)
