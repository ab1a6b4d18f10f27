"""From every result of a visit to one token per code, and what the vocabulary keeps of `train`."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np
import polars as pl
import pytest

from ehrpipe.config.settings import VocabularySettings
from ehrpipe.tables.tokens import to_shard, token_rows
from ehrpipe.tables.values import fit_scale
from ehrpipe.tables.vocabulary import TrainRows, fit_vocabulary
from ehrpipe.tensors.shards import SUMMARIES
from ehrpipe.tensors.vocabulary import IN_PROGRESS, UNK, Scale
from tests.deliveries import MAPPING, deliver
from tests.tables.ingesting import ingested

WITH_TRAITS = MAPPING.replace(
    "  events:\n", "  events:\n    traits: {file: traits, code: code, value: value, static: true}\n"
)
IDENTITY = Scale((-100.0, 100.0), (-100.0, 100.0))


def frames_of(folder, events, traits=(), subjects="abcdefghijkl"):
    """Every subject has one stay of two days. An event is (subject, hour, code, value)."""

    def table(header, rows):
        return "\n".join([header, *(",".join(map(str, row)) for row in rows)])

    stay = ("2020-01-01 00:00:00", "2020-01-03 00:00:00")
    timed = [(s, f"2020-01-0{1 + h // 24} {h % 24:02}:00:01", *rest) for s, h, *rest in events]
    data = deliver(
        folder,
        WITH_TRAITS,
        subjects=table("id,birth,death", [(s, "1950-01-01", "") for s in subjects]),
        visits=table(
            "id,start,end,kind",
            [(s, *stay, "rare" if s in ("a", "l") else "usual") for s in subjects],
        ),
        events=table("id,time,code,value,unit", [(*row, "mg") for row in timed]),
        traits=table("id,code,value", traits),
    )
    return ingested(data).frames


def fitted(frames, held_out=(), parts=1, **settings):
    visits, events, traits = (frames[name] for name in ("visits", "events", "traits"))
    in_train = ~visits["subject_id"].is_in(list(held_out))

    def train_rows():
        for part in range(parts):
            yield TrainRows.of(
                visits, events, traits, in_train & (visits["subject_index"] % parts == part)
            )

    return fit_vocabulary(train_rows(), train_rows(), VocabularySettings(**settings))


def shard_from(frames, vocabulary):
    tokens = token_rows(frames["visits"], frames["events"], vocabulary)
    subjects = frames["subjects"].with_columns(split=pl.lit("train"))
    return to_shard(tokens, frames["visits"], subjects, frames["traits"], vocabulary)


def test_a_token_sums_up_all_the_results_of_its_code_in_the_visit(tmp_path):
    results = [("a", 36, "K", 3), ("a", 0, "K", 2), ("a", 18, "K", 7), ("a", 20, "K", "")]
    frames = frames_of(tmp_path, results, subjects="a")
    shard = shard_from(frames, replace(fitted(frames), scales={"K": IDENTITY}))
    weights = np.exp([-4, -2, 0])
    expected = (3, 2, 4, 2, 7, np.average([2, 7, 3], weights=weights), np.std([2, 7, 3]))
    assert dict(zip(SUMMARIES, shard.values[0], strict=True)) == pytest.approx(
        dict(zip(SUMMARIES, expected, strict=True)), rel=1e-3
    )
    assert (shard.counts.tolist(), shard.stay_days.tolist()) == ([4], [2])
    assert shard.elapsed_days[0] == pytest.approx(0.5, abs=1e-3)


def test_a_ph_of_735_scores_as_the_highest_and_moves_no_other_score():
    levels, rows = np.linspace(7.0, 7.6, 61), np.ones(61, np.int64)
    sound, spoilt = fit_scale(levels, rows), fit_scale(np.append(levels[:-1], 735), rows)
    assert np.interp(735, *spoilt) == np.interp(7.6, *sound) < 3 == np.interp(1e9, *spoilt)
    assert np.interp(levels[:-1], *spoilt) == pytest.approx(np.interp(levels[:-1], *sound))
    ranks = [NormalDist().inv_cdf((rank + 0.5) / 61) for rank in range(61)]
    assert np.interp(levels, *sound) == pytest.approx(ranks, abs=0.02)


def test_tied_values_share_their_middle_rank():
    scale = fit_scale(np.array([0.0, 1.0]), np.array([90, 10]))
    assert np.interp([0, 1], *scale) == pytest.approx(
        [NormalDist().inv_cdf(p) for p in (0.45, 0.95)], abs=1e-3
    )


def test_a_value_beyond_all_of_train_scores_beyond_them():
    scores = np.interp([1, 2, 3, 4], *fit_scale(np.array([2.0, 3.0]), np.array([30, 70])))
    assert (np.diff(scores) > 1).all()


def test_the_vocabulary_depends_on_train_alone_and_not_on_the_partitions(tmp_path):
    events = [(s, hour, "K", n + hour) for n, s in enumerate("bcdef") for hour in (1, 2)]
    traits = [(s, "height", 160 + n) for n, s in enumerate("bcdef")]
    alone = fitted(frames_of(tmp_path / "alone", events, traits), held_out="a")
    more = [("a", 1, "K", 999), ("a", 1, "NEW", 1)], [("a", "height", 1), ("a", "smoker", "")]
    frames = frames_of(tmp_path / "more", events + more[0], traits + more[1])
    assert fitted(frames, held_out="a", parts=3) == alone != fitted(frames)
    assert (alone.units, alone.traits, alone.visit_kinds[3:]) == (
        {"K": "mg"},
        ("height",),
        ("usual",),  # "rare" is the kind of one subject of train
    )


def test_what_rests_on_few_subjects_is_counted_and_can_be_left_out(tmp_path):
    events = [(s, 1, "K", 4) for s in "abcdefghijkl"] + [("a", h, "RARE", h) for h in range(20)]
    frames = frames_of(tmp_path, events, [("a", "smoker", "")])
    each_once = dict.fromkeys(["codes", "traits", "visit_kinds", "bins", "scales"], 1)
    assert fitted(frames).count_rare(11) == each_once | {"visit_kinds": 2}
    guarded = fitted(frames, min_subjects=11)
    assert guarded.count_rare(11) == dict.fromkeys(each_once, 0)
    assert (guarded.codes[5:], list(guarded.scales), guarded.traits) == (("K//Q1",), ["K"], ())


def test_a_scale_for_sharing_holds_nobodys_extreme_result(tmp_path):
    subjects = [f"s{number}" for number in range(100)]
    frames = frames_of(tmp_path, [(s, 1, "K", n) for n, s in enumerate(subjects)], (), subjects)
    values = fitted(frames, min_subjects=11).scales["K"].values[1:-1]  # the ends are drawn on
    assert 4 <= min(values) < max(values) <= 95


def test_bounded_and_worded_results_reach_the_tokens_but_not_those_of_format_1(tmp_path):
    events = [("a", 1, "K", 50), ("b", 1, "K", ">50"), ("c", 1, "K", "positive")]
    frames = frames_of(tmp_path, events, subjects="abc")
    vocabulary = fitted(frames)
    old = replace(vocabulary, scales={}, bins_only=True)
    new_codes, old_codes = (
        token_rows(frames["visits"], frames["events"], v)["code"].to_list()
        for v in (vocabulary, old)
    )
    assert (new_codes, old_codes) == (["K//Q1", "K//Q2", "K//positive"], ["K//Q1", "K", "K"])
    assert not any(map(shard_from(frames, old).holds, ("values", "elapsed_days", "stay_days")))


def test_a_note_that_one_subject_has_does_not_enter_the_vocabulary(tmp_path):
    events = [
        ("a", 1, "K", "called her son Tom about it"),
        ("b", 1, "K", "clear"),
        ("c", 1, "K", "clear"),
    ]
    assert fitted(frames_of(tmp_path, events)).codes[5:] == ("K//clear", "K")


def test_an_unknown_code_carries_no_value_and_an_unknown_trait_is_left_out(tmp_path):
    traits = [("a", "smoker", ""), ("a", "height", 150), ("b", "height", 160), ("b", "height", 180)]
    frames = frames_of(tmp_path, [("a", 1, "NEW", 1), ("b", 1, "K", 1)], traits, subjects="ab")
    shard = shard_from(
        frames, replace(fitted(frames, "a"), scales={"height": Scale((150, 180), (0, 3))})
    )
    assert shard.codes[0] == UNK and np.isnan(shard.values[0]).all()
    assert (shard.trait_offsets.tolist(), shard.trait_values.tolist()) == ([0, 1, 2], [0, 2])


def test_the_kind_of_a_stay_in_progress_is_not_known(tmp_path):
    frames = frames_of(tmp_path, [("b", 1, "K", 1)], subjects="bc")
    vocabulary = fitted(frames)
    frames["visits"] = frames["visits"].with_columns(is_open=pl.col("subject_id") == "b")
    kinds = shard_from(frames, vocabulary).visit_kinds.tolist()
    assert kinds == [IN_PROGRESS, vocabulary.visit_kinds.index("usual")]
