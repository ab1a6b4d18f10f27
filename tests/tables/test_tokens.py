"""From every result of a visit to one token per code, and what the vocabulary keeps of `train`."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np
import polars as pl
import pytest

from ehrpipe.config.settings import VocabularySettings
from ehrpipe.sources.hierarchies import Hierarchies
from ehrpipe.tables.fit_hierarchy import Ancestry
from ehrpipe.tables.fit_vocabulary import TrainRows, fit_vocabulary
from ehrpipe.tables.tokens import to_shard, token_rows
from ehrpipe.tables.value_ranks import fit_scale
from ehrpipe.tensors.shards import SUMMARIES
from ehrpipe.tensors.vocabulary import IN_PROGRESS, UNK, Scale
from tests.deliveries import MAPPING, deliver
from tests.engine import ingested

WITH_TRAITS = MAPPING.replace(
    "  events:\n", "  events:\n    traits: {file: traits, code: code, value: value, static: true}\n"
)
IDENTITY = Scale((-100.0, 100.0), (-100.0, 100.0))


def frames_of(folder, events, traits=(), subjects="abcdefghijkl"):
    """Every subject has one stay of two days. An event is (subject, hour, code, value, unit?)."""

    def table(header, rows):
        return "\n".join([header, *(",".join(map(str, row)) for row in rows)])

    stay = ("2020-01-01 00:00:01", "2020-01-03 00:00:01")
    timed = [(s, f"2020-01-0{1 + h // 24} {h % 24:02}:00:01", *rest) for s, h, *rest in events]
    data = deliver(
        folder,
        WITH_TRAITS,
        subjects=table("id,birth,death", [(s, "1950-01-01", "") for s in subjects]),
        visits=table(
            "id,start,end,kind",
            [(s, *stay, "rare" if s in ("a", "l") else "usual") for s in subjects],
        ),
        events=table("id,time,code,value,unit", [(*row, "mg")[:5] for row in timed]),
        traits=table("id,code,value", traits),
    )
    return ingested(data).frames


def fitted(frames, held_out=(), parts=1, **settings):
    visits, events, traits = (frames[name] for name in ("visits", "events", "traits"))
    in_train = ~visits["subject_id"].is_in(list(held_out))

    def train_rows():
        for part in range(parts):
            chosen = in_train & (visits["subject_index"] % parts == part)
            own = traits.join(visits.filter(chosen), "subject_id", "semi")
            yield TrainRows.of(visits, events, own, chosen)

    chosen = VocabularySettings(**{"min_subjects": 1} | settings)
    return fit_vocabulary(
        train_rows(), train_rows(), train_rows(), chosen, Ancestry(Hierarchies(), ())
    )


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
    traits = [("a", "smoker", ""), ("a", "height", 150), ("b", "height", 170)]
    frames = frames_of(tmp_path, [("a", 1, "NEW", 1), ("b", 1, "K", 1)], traits, subjects="ab")
    shard = shard_from(
        frames, replace(fitted(frames, "a"), scales={"height": Scale((150, 180), (0, 3))})
    )
    assert shard.codes[0] == UNK and np.isnan(shard.values[0]).all()
    assert (shard.trait_offsets.tolist(), shard.trait_values.tolist()) == ([0, 1, 2], [0, 2])


def test_the_kind_of_a_stay_in_progress_is_not_known(tmp_path):
    frames = frames_of(tmp_path, [("b", 1, "K", 1)], subjects="bc")
    vocabulary = fitted(frames)
    frames["visits"] = frames["visits"].with_columns(
        is_open=pl.col("subject_id") == "b", is_partial=False
    )
    kinds = shard_from(frames, vocabulary).visit_kinds.tolist()
    assert kinds == [IN_PROGRESS, vocabulary.visit_kinds.index("usual")]


MANY = [f"s{number:02}" for number in range(60)]


def results_of(code, unit, values, first=0):
    return [(s, 1, code, value, unit) for s, value in zip(MANY[first:], values, strict=False)]


def scored(frames, vocabulary):
    """By subject, the name and the score of its one token."""
    tokens = token_rows(frames["visits"], frames["events"], vocabulary)
    owners = frames["visits"]["subject_id"].gather(tokens["visit_index"])
    return dict(zip(owners, tokens.select("code", "last").rows(), strict=True))


def test_a_codes_subjects_are_counted_before_it_is_binned(tmp_path):
    frames = frames_of(tmp_path, results_of("K", "mg", range(30)), (), MANY[:30])
    vocabulary = fitted(frames, min_subjects=11)
    assert sorted(vocabulary.codes[5:]) == [f"K//Q{n}" for n in range(1, 6)]
    assert vocabulary.rare_share == 0 and not any(fitted(frames).count_rare(11).values())


def test_no_edge_or_point_is_among_the_many_extreme_results_of_one_subject(tmp_path):
    events = results_of("K", "mg", range(20)) + [("s00", h, "K", 731 + h) for h in range(2, 40)]
    vocabulary = fitted(frames_of(tmp_path, events, (), MANY[:20]), min_subjects=11)
    assert max(*vocabulary.bins["K"], *vocabulary.scales["K"].values[:-1]) == 15


def test_no_name_that_few_subjects_have_is_stored(tmp_path):
    events = [
        *results_of("K", "", range(20)),
        *results_of("K", "smith", [3], first=20),
        *results_of("NOTE", "", ["called her son Tom about it"]),
        *results_of("LEAD", "jones", range(10)),
        *results_of("URINE", "", ["cloudy"] * 10 + ["clear"] * 11),
    ]
    vocabulary = fitted(frames_of(tmp_path / "data", events, (), MANY[:21]), min_subjects=11)
    vocabulary.save(tmp_path)
    stored = (tmp_path / "vocabulary.json").read_text().lower()
    assert [w for w in ("smith", "note", "tom", "lead", "jones", "cloudy") if w in stored] == []
    assert "URINE//clear" in vocabulary.codes and vocabulary.rare_share == 0.4


@pytest.mark.parametrize("parts", [1, 3])
def test_values_are_ranked_within_their_unit(tmp_path, parts):
    events = [
        *results_of("K", "mmol/L", range(4, 24)),
        *results_of("K", "mg/dL", range(72, 432, 18), first=20),
        *results_of("K", "g/L", [1], first=40),  # too rare to be ranked
        *results_of("K", "", [5], first=41),  # could be in either unit
    ]
    frames = frames_of(tmp_path, events, (), MANY[:42])
    found = scored(frames, fitted(frames, parts=parts, min_subjects=11))
    for one, other in zip(MANY[:20], MANY[20:], strict=False):
        assert found[one] == (found[other][0], pytest.approx(found[other][1], abs=1e-3))
    assert [found[s][0] for s in ("s19", "s20", "s40", "s41")] == ["K//Q5", "K//Q1", "K", "K"]
    assert np.isnan([found["s40"][1], found["s41"][1]]).all()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("µg/L", "mcg / l"),
        ("ng/mL", "ug/L"),
        ("mm[Hg]", "mm Hg"),
        ("K/uL", "x10^9/L"),
        ("[IU]/L", "U/litre"),
        ("mg/dL", ""),
    ],
)
def test_spellings_of_one_unit_and_a_missing_unit_share_a_scale(tmp_path, one, other):
    events = results_of("K", one, range(20)) + results_of("K", other, range(20, 40), first=20)
    frames = frames_of(tmp_path, events, (), MANY[:40])
    found = scored(frames, fitted(frames, min_subjects=11))
    assert found["s19"][1] < 0 < found["s20"][1]


def test_two_units_that_are_both_rare_are_not_ranked_together(tmp_path):
    events = results_of("K", "mmol/L", range(8)) + results_of("K", "mg/dL", range(80, 88), first=8)
    vocabulary = fitted(frames_of(tmp_path, events, (), MANY[:16]), min_subjects=11)
    assert (vocabulary.codes[5:], vocabulary.scales) == (("K",), {})


def test_a_vocabulary_of_format_2_ranks_all_units_together_as_it_did(tmp_path):
    events = results_of("K", "mg", range(20)) + results_of("K", "g", [19], first=20)
    frames = frames_of(tmp_path, events, (), MANY[:21])
    found = scored(frames, replace(fitted(frames, ["s20"]), other_units=None))
    assert found["s20"] == found["s19"]
