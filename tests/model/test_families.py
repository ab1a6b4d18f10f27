"""The linear and boosted families, on cohorts whose hazards are known."""

from dataclasses import replace

import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ehrpipe.config.task import Landmarks, Outcome, Task
from ehrpipe.errors import DataError
from ehrpipe.evaluation.censoring import Outcomes, cumulative_incidence
from ehrpipe.evaluation.ranking import auc
from ehrpipe.model.families import fit_family, open_member
from ehrpipe.model.risks import risks_of, time_bins
from ehrpipe.model.tabular.features import Matrix
from ehrpipe.model.tabular.risk_sets import RiskSets, time_at_risk
from ehrpipe.model.tabular.trees import PARAMETERS, Trees, as_arrays, inner_range, thresholds_within
from ehrpipe.tensors.hierarchy import Hierarchy
from ehrpipe.tensors.labels import NOT_AT_RISK
from ehrpipe.tensors.shards import record_at, write_shard
from ehrpipe.tensors.vocabulary import IN_PROGRESS
from tests.model.models import every_visit
from tests.tensors.cohorts import Subject, Visit, prepare, shard_of, vocabulary_of

FAMILIES = pytest.mark.parametrize("family", ["linear", "boosted"])
STROKE_CODE, DEATH_CODE, LAB = 5, 6, 20
DEATHS_A_YEAR = (0.2, 1.5)  # without and with its code


def rates(visit):
    """Per year, of the outcome and of the competing event."""
    outcome = 0.3 * (4 if STROKE_CODE in visit.codes else 1) * np.exp(0.5 * visit.values[LAB])
    return outcome, DEATHS_A_YEAR[DEATH_CODE in visit.codes]


def cohort(count, seed=0):
    """A third are censored within the year."""
    rng, subjects = np.random.default_rng(seed), []
    for split in rng.choice(["train", "tuning", "held_out"], count, p=[0.7, 0.15, 0.15]):
        codes = [code for code in range(5, 12) if rng.random() < 0.3]
        visit = Visit([*codes, LAB], values={LAB: rng.normal()})
        years = [min(rng.exponential(2), 1), *rng.exponential(1 / np.array(rates(visit)))]
        label = (365 * min(years), int(np.argmin(years)))
        subjects.append(Subject([replace(visit, label=label)], str(split)))
    return subjects


def true_risks(subjects):
    outcome, competing = np.array([rates(subject.visits[0]) for subject in subjects]).T
    return outcome / (outcome + competing) * -np.expm1(-outcome - competing)


def prepared_of(folder, subjects, **options):
    folder.mkdir(exist_ok=True)
    return prepare(folder, subjects, horizons_days=(365,), causes=2, **options)


def risks(model, subjects):
    """(landmarks, outcomes)."""
    shard = shard_of(subjects)
    return risks_of(model.logits(shard, every_visit(shard)), time_bins([365]), [365])[..., 0]


@pytest.mark.slow
@FAMILIES
def test_the_incidence_is_learnt_under_censoring_and_a_competing_event(tmp_path, family):
    model, unseen = (
        fit_family(family, prepared_of(tmp_path, cohort(2_000))).model,
        cohort(500, seed=1),
    )
    found, truth = risks(model, unseen)[:, 0], true_risks(unseen)
    assert found.mean() == pytest.approx(truth.mean(), rel=0.08)
    assert np.abs(found - truth).mean() < 0.045 < truth.std() / 4

    files = {f"{family}.safetensors": model.to_bytes()}
    stored = open_member(family, files, model.features.vocabulary, "cpu")
    np.testing.assert_array_equal(risks(stored, unseen)[:, 0], found)


@FAMILIES
def test_with_many_events_the_incidence_is_fitted_directly(tmp_path, family, monkeypatch):
    monkeypatch.setattr("ehrpipe.model.tabular.proportional.MANY_EVENTS", 300)
    monkeypatch.setitem(globals(), "DEATHS_A_YEAR", (0.6, 2))
    model, unseen = fit_family(family, prepared_of(tmp_path, cohort(3_000))).model, cohort(500, 1)
    found, truth = risks(model, unseen)[:, 0], true_risks(unseen)
    assert model.log_baseline.shape[-1] == len(model.slopes) == 1
    assert found.mean() == pytest.approx(truth.mean(), rel=0.06)
    assert np.abs(found - truth).mean() < truth.std() / 4


def test_keeping_the_dead_at_risk_until_they_would_be_censored_gives_the_incidence():
    rng = np.random.default_rng(0)
    times = np.minimum(rng.exponential([200, 500, 100], (40_000, 3)), [365, np.inf, np.inf])
    known = Outcomes(np.ceil(times.min(axis=1)), times.argmin(axis=1), 365)
    days = time_at_risk(known, np.ones(len(known)), rng.random(len(known)))
    assert (days >= known.duration_days).all()
    expected = cumulative_incidence(known.duration_days, known.event, [30, 365])
    assert cumulative_incidence(days, known.event == 1, [30, 365]) == pytest.approx(expected, 0.01)


def test_a_loss_that_is_aimed_at_horizons_is_the_mean_of_those_cut_at_each():
    rng, horizons = np.random.default_rng(0), (30, 365)
    days, scores, edges = rng.exponential(200, 500), rng.normal(size=500), time_bins(horizons)
    cut = [RiskSets.of(days.clip(max=end), days <= end, np.ones(500), edges) for end in horizons]
    losses, expected = zip(*(sets.loss(scores) for sets in cut), strict=True)
    aimed = replace(cut[-1], horizons_days=horizons)[np.arange(500)].loss(scores)
    assert aimed[0] == pytest.approx(np.mean(losses))
    assert aimed[1] == pytest.approx(np.mean(expected, axis=0))


def ward(count):
    """Stays in hourly steps, and which are partial. Half the hours have a landmark off the grid."""
    rng, subjects, partial = np.random.default_rng(0), [], []
    for split in rng.choice(["train", "tuning"], count, p=[0.8, 0.2]):
        level, steps = 0.0, []
        for hour in range(1, 9):
            for share in [0.5, 1][int(hour == 1 or rng.random() < 0.5) :]:
                earlier, level = level, level + rng.normal()
                codes, label = (
                    [rng.integers(5, 9), LAB],
                    (9, 1) if level > earlier + 1 else (365, 0),
                )
                step = Visit(codes, gap_days=share / 24, label=label, values={LAB: level})
                steps.append(replace(step, stay_days=(hour - 1 + share) / 24, kind=IN_PROGRESS))
                partial.append(share < 1)
        subjects.append(Subject(steps, str(split)))
    return subjects, np.array(partial)


@FAMILIES
def test_a_risk_on_or_off_the_grid_depends_on_no_later_step_and_no_other_landmark(tmp_path, family):
    subjects, is_partial = ward(100)
    prepared = prepared_of(tmp_path, subjects, shards=1)
    shard = replace(shard_of(subjects), is_partial=is_partial)
    write_shard(shard, prepared.shards[0])
    model = fit_family(family, prepared).model
    assert model.terms.columns.max() >= model.features.first_trend
    together = model.logits(shard, every_visit(shard))
    assert len(np.unique(together[:40, 0, 0, 0])) > 20

    for own in np.arange(40)[:, None]:
        step = np.repeat(every_visit(shard), np.diff(shard.visit_offsets))
        is_unread = (step > own) | (is_partial[step] & (step != own))
        changed = replace(
            shard,
            codes=np.where(is_unread, LAB, shard.codes),
            values=np.where(is_unread[:, None], 3, shard.values),
        )
        np.testing.assert_array_equal(model.logits(changed, own), together[own])
        cut = record_at(shard, own)
        np.testing.assert_array_equal(model.logits(cut, every_visit(cut)[-1:]), together[own])


@FAMILIES
def test_a_code_that_training_never_saw_counts_as_its_ancestor(tmp_path, family):
    """The codes from 20 to 38 lie below 39. Each is too rare to learn from, and 38 never occurs."""
    rng = np.random.default_rng(0)
    subjects = [
        Subject([Visit([code], label=(100, 1) if code >= 20 and n % 5 else (365, 0))])
        for n, code in enumerate([*rng.integers(5, 9, 200), *np.arange(20, 38).repeat(4)])
    ]
    prepared = prepared_of(tmp_path, subjects)
    ancestors = {f"code {number}": ("code 39",) for number in range(20, 39)}
    replace(vocabulary_of(), hierarchy=Hierarchy(ancestors=ancestors)).save(tmp_path)
    model = fit_family(family, prepared).model
    [sibling], [stranger] = risks(model, [Subject([Visit([code])]) for code in (38, 19)])
    assert sibling > 0.6 > 0.4 > stranger


@FAMILIES
def test_neither_held_out_nor_the_shards_nor_a_sample_make_the_fit_vary(
    tmp_path, family, monkeypatch
):
    monkeypatch.setattr("ehrpipe.model.tabular.examples.MOST_ENTRIES", 5_000)
    subjects = cohort(400)
    whole = fit_family(family, prepared_of(tmp_path / "whole", subjects, shards=1))
    known = [subject for subject in subjects if subject.split != "held_out"]
    rest = fit_family(family, prepared_of(tmp_path / "rest", known, shards=3))
    assert whole.landmarks < 0.7 * whole.available
    np.testing.assert_array_equal(risks(whole.model, subjects), risks(rest.model, subjects))


def test_a_sample_that_favours_events_is_weighted_back_to_the_true_rate(tmp_path, monkeypatch):
    monkeypatch.setattr("ehrpipe.model.tabular.examples.MOST_ENTRIES", 40_000)
    subjects = cohort(4_000)
    learnt = fit_family("linear", prepared_of(tmp_path, subjects))
    assert learnt.landmarks < learnt.available / 2
    assert risks(learnt.model, subjects).mean() == pytest.approx(true_risks(subjects).mean(), 0.1)


@FAMILIES
def test_each_outcome_learns_from_the_landmarks_at_risk_of_it(tmp_path, family):
    """The second outcome is the first one's competing event, and half are not at risk of it."""
    subjects = cohort(800)
    prepared = prepared_of(tmp_path, subjects, shards=1)
    table = pq.read_table(prepared.labels[0])
    at_risk = np.arange(len(table)) % 2 == 0
    event = np.where(at_risk, table["event"].to_numpy() == 2, NOT_AT_RISK)
    table = table.append_column("event_1", pa.array(event, pa.int8()))
    days = pa.array(table["duration_days"].to_numpy() * at_risk)
    pq.write_table(table.append_column("duration_days_1", days), prepared.labels[0])
    model = fit_family(family, replace(prepared, outcomes=("a", "b"), outcome_causes=(2, 1))).model
    dying = np.array([DEATH_CODE in subject.visits[0].codes for subject in subjects])
    found = risks(model, subjects)
    assert found[dying, 1].mean() == pytest.approx(1 - np.exp(-1.5), abs=0.12)
    assert found[~dying, 1].mean() == pytest.approx(1 - np.exp(-0.2), abs=0.08)
    assert auc(found[:, 0], true_risks(subjects) > 0.3) > 0.9


@FAMILIES
def test_an_event_that_is_one_outcome_and_competes_with_another_is_fitted_once(tmp_path, family):
    subjects = cohort(800)
    prepared = prepared_of(tmp_path, subjects, shards=1)
    alone = fit_family(family, prepared).model
    table = pq.read_table(prepared.labels[0])
    table = table.append_column("event_1", pa.array(table["event"].to_numpy() == 2).cast(pa.int8()))
    table = table.append_column("duration_days_1", table["duration_days"])
    pq.write_table(table, prepared.labels[0])
    names = (("stroke", "death"), ("death",))
    prepared = replace(prepared, outcomes=("a", "b"), outcome_causes=(2, 1), cause_names=names)
    both = fit_family(family, prepared).model
    assert len(alone.slopes) == len(both.slopes) == 2
    assert risks(both, subjects)[:, 0] == pytest.approx(risks(alone, subjects)[:, 0], abs=1e-3)


def test_causes_share_a_name_only_where_they_are_the_same_event():
    stroke, death = Outcome(codes=("I63",)), Outcome(event="death")
    outcomes = {
        "dies": death,
        "stroke": stroke,
        "either": Outcome(any=("stroke", "dies")),
        "stroke in hospital": replace(stroke, until="discharge"),
        "dies in hospital": replace(death, until="discharge"),
        "mixed": Outcome(any=("stroke", "dies in hospital")),
    }
    task = Task("study", outcomes=outcomes, landmarks=Landmarks(after_visit_start=("24h",)))
    assert task.cause_names == (
        ("death",),
        ("outcome stroke", "death"),
        ("outcome either",),
        ("outcome stroke in hospital", "death or discharge"),
        ("outcome dies in hospital", "discharge"),
        ("outcome mixed", "death after discharge"),
    )


@pytest.mark.slow
@FAMILIES
def test_a_signal_is_found_beyond_the_commonest_thousand_codes(tmp_path, family):
    rng, rare = np.random.default_rng(0), 1_499
    subjects = [
        Subject([Visit([*codes, *[rare] * ill], label=(100, 1) if ill else (365, 0))])
        for ill in (rng.random(600) < 0.05).tolist()
        for codes in [rng.choice(np.arange(5, 1_200), 100, replace=False)]
    ]
    model = fit_family(family, prepared_of(tmp_path, subjects, vocabulary_size=1_500)).model
    [without], [having] = risks(model, [Subject([Visit(codes)]) for codes in ([7], [7, rare])])
    assert having > 5 * without


def test_the_linear_family_learns_which_of_two_codes_came_first(tmp_path):
    def subject(codes, label=None):
        *earlier, last = ([code] for code in codes)
        return Subject([*map(Visit, earlier), Visit(last, label=label)])

    rng = np.random.default_rng(0)
    records = [rng.permutation([5, 6, 7, 8, 9, 10]).tolist() for _ in range(300)]
    fates = {True: (100, 1), False: (365, 0)}
    subjects = [subject(codes, fates[codes.index(5) < codes.index(6)]) for codes in records]
    model = fit_family("linear", prepared_of(tmp_path, subjects)).model
    before, after = (risks(model, [subject([7, 8, 9, *two])])[-1, 0] for two in ([5, 6], [6, 5]))
    assert before > 0.7 > 0.3 > after


@FAMILIES
@pytest.mark.parametrize("count", [1, 4, 30])
def test_a_tiny_cohort_gives_risks_that_are_neither_impossible_nor_certain(tmp_path, family, count):
    subjects = [replace(subject, split="train") for subject in cohort(count)]
    found = risks(fit_family(family, prepared_of(tmp_path, subjects)).model, cohort(20, seed=1))
    assert ((found > 0.01) & (found < 0.99)).all()


@pytest.mark.parametrize("depth", [4, 6])
def test_the_stored_trees_give_what_lightgbm_predicts(depth):
    rng = np.random.default_rng(0)
    dense = (rng.normal(size=(300, 6)) * (rng.random((300, 6)) < 0.6)).astype(np.float32)
    dataset = lightgbm.Dataset(dense, dense[:, 1] * dense[:, 4] + dense[:, 2], params=PARAMETERS)
    booster = lightgbm.train(PARAMETERS | {"max_depth": depth, "num_leaves": 24}, dataset, 30)
    roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
    scores = as_arrays([roots], np.arange(6, dtype=np.int32), depth).scores(Matrix(dense))
    np.testing.assert_allclose(scores[:, 0], booster.predict(dense), atol=1e-12)


def test_a_train_split_without_landmarks_is_a_data_error(tmp_path):
    subjects = [replace(subject, split="tuning") for subject in cohort(5)]
    with pytest.raises(DataError, match="no landmark"):
        fit_family("linear", prepared_of(tmp_path, subjects))


@pytest.mark.parametrize(
    ("threshold", "kept"),
    [(9.5, -np.inf), (10.5, 10.5), (19.5, 19.5), (20.5, np.inf), (500, np.inf)],
)
def test_a_split_needs_eleven_subjects_on_each_side(threshold, kept):
    values = np.array([*range(30), *[731.0] * 40])  # the last subject has 40 landmarks
    ends = np.array([inner_range(values, np.arange(31), 11)])
    first = np.zeros(1, np.int32)
    trees = Trees(first, first[None], np.array([[threshold]]), np.zeros((1, 2)), first, first)
    assert thresholds_within(trees, ends).thresholds.item() == kept
