"""The time-to-event objective against plain loops, and what it learns."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ehrpipe.config.task import Landmarks, Outcome, Task
from ehrpipe.errors import UsageError
from ehrpipe.model.behrt.borrowing import Source
from ehrpipe.model.behrt.devices import window_rule
from ehrpipe.model.pretrained.corpus import Followed, with_idle_steps
from ehrpipe.model.pretrained.heads import FIRST, REPEAT, STEPS_AHEAD, Pretrained, ValueHead
from ehrpipe.model.pretrained.targets import MOST_CODES, Futures, Targets, choose_targets
from ehrpipe.model.pretrained.task_heads import read_targets
from ehrpipe.model.scoring import Scorer
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.hierarchy import Hierarchy
from ehrpipe.tensors.loader import ShardGroups
from ehrpipe.tensors.vocabulary import EMPTY, IN_PROGRESS, SPECIAL_CODES, Vocabulary
from ehrpipe.tensors.windows import pad_windows, plan_windows
from tests.model.models import TINY, history_of, pretrained, random_pretrained, trained
from tests.tensors.cohorts import (
    Subject,
    Visit,
    prepare,
    random_subjects,
    shard_of,
    vocabulary_of,
    with_details,
)

ILL, WARNING = 7, 6


def followed_to_the_end(subjects):
    """With each visit's label the time to one death, or to one end of follow-up."""
    whole = []
    for number, subject in enumerate(subjects):
        days = np.cumsum([0, *(visit.gap_days for visit in subject.visits[1:])])
        labels = [(days[-1] - day + 0.5 + 90 * (number % 4), number % 2) for day in days]
        visits = [replace(v, label=own) for v, own in zip(subject.visits, labels, strict=True)]
        whole.append(replace(subject, visits=visits))
    return whole


def loss_by_loops(network, subjects, windows, vectors):
    edges, names = network.targets.edges_days, network.targets.names
    weights, total = network.weights().double(), 0.0
    owners = [(s, number) for s in subjects for number in range(len(s.visits))]

    def has(visit, name):
        kind = f"[VISIT]//{vocabulary_of().visit_kinds[visit.kind]}"
        return name == kind or name in (f"code {code}" for code in visit.codes)

    for window, first in enumerate(windows.first_visit):
        for step in range(windows.first_scored[window], windows.end_visit[window]):
            subject, number = owners[step]
            visits, (followed, dies) = subject.visits, subject.visits[number].label
            for target, name in enumerate(names):
                past = [has(v, name) and name.startswith("code") for v in visits[: number + 1]]
                count = sum(past[owners[first][1] :])
                if any(past) and not count:
                    continue
                later = np.cumsum([v.gap_days for v in visits[number + 1 :]])
                times = [
                    t for t, v in zip(later, visits[number + 1 :], strict=True) if has(v, name)
                ]
                time = followed if name == "[DEATH]" and dies else min(times, default=math.inf)
                head = REPEAT if count else FIRST
                score = vectors[window, step - first].double() @ weights[target, head]
                score += network.per_count[target] * math.log(max(count, 1))
                for k, (start, end) in enumerate(pairwise(edges)):
                    log_rate = (score + network.baseline[target, head, k]).item()
                    total += math.exp(log_rate) * max(min(time, followed, end) - start, 0)
                    total -= log_rate * (start < time <= end)
    return total


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@torch.no_grad()
def test_the_likelihood_is_that_of_plain_loops_also_across_windows(tmp_path, device):
    subjects = [replace(s, split="train") for s in with_details(random_subjects(8))]
    # With these gaps, no visit falls on the edge of a bin.
    subjects = [replace(s, visits=[replace(v, gap_days=45.3) for v in s.visits]) for s in subjects]
    subjects, settings = followed_to_the_end(subjects), replace(TINY, max_length=4)
    rule = window_rule(settings, torch.device(device))
    network, future = random_pretrained(settings, prepare(tmp_path, subjects), rule)
    assert future.before.any() and future.after_days.isfinite().any()
    vectors = network.encoder(future.inputs).visits
    expected, observed = network.likelihood(vectors, future)
    by_loops = loss_by_loops(network, subjects, plan_windows(shard_of(subjects), rule), vectors)
    assert (expected - observed).item() == pytest.approx(by_loops, rel=1e-4)


@torch.no_grad()
def test_the_loss_of_values_is_that_of_plain_loops():
    torch.manual_seed(0)
    head, vectors, measured = ValueHead(4, 3), torch.randn(2, 30, 4), torch.rand(2, 30, 3) < 0.2
    means, expected = torch.randn(2, 30, 3) * measured, torch.zeros(2, 30)
    weights = head.weight.normal_().view(3, -1, 4)
    for row, step, code in np.ndindex(2, 30, 3):
        ahead = [n for n in range(step + 1, 30) if measured[row, n, code]]
        spans = [ahead[:1], *([n for n in ahead if n <= step + most] for most in STEPS_AHEAD)]
        for weight, span in zip(weights[code], spans, strict=True):
            if span:
                expected[row, step] += (
                    weight @ vectors[row, step] - means[row, span, code].mean()
                ) ** 2 / 2
    torch.testing.assert_close(
        head(vectors, means, measured.float()), expected, atol=1e-4, rtol=1e-4
    )


def test_with_50_000_codes_no_tensor_outgrows_steps_times_targets(tmp_path):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            self.elements = max(self.elements, getattr(result, "numel", int)())
            return result

    random = np.random.default_rng(0)
    visits = [Visit(np.unique(codes)) for codes in random.integers(5, 50_000, (1000, 9))]
    common = [Subject([Visit(range(5, 5005))])] * 25
    subjects = followed_to_the_end(
        [Subject(visits[n : n + 10]) for n in range(0, 1000, 10)] + common
    )
    corpus, vocabulary = prepare(tmp_path, subjects, vocabulary_size=50_000), vocabulary_of(50_000)
    [group] = ShardGroups(corpus, "train", TINY.window)
    targets = replace(choose_targets([group], vocabulary), edges_days=tuple(range(0, 400, 40)))
    assert len(targets.codes) == MOST_CODES
    network, future = (
        Pretrained(TINY, vocabulary, targets),
        Futures(targets, vocabulary)(group, group.rows[:100]),
    )
    with Largest() as largest:
        network(future).backward()
    assert largest.elements == 1000 * len(targets.names)


def test_targets_are_what_25_subjects_of_train_have_with_their_ancestors(tmp_path):
    def having(code, count, split="train"):
        return [Subject([Visit([code], kind=3), Visit([code], kind=3)], split)] * count

    subjects = having(5, 25) + having(6, 24) + having(7, 1) + having(9, 50, "tuning")
    ancestors = {"code 6": ("code 8",), "code 7": ("code 8",)}
    vocabulary = replace(vocabulary_of(), hierarchy=Hierarchy(ancestors=ancestors))
    groups = ShardGroups(prepare(tmp_path, followed_to_the_end(subjects)), "train", TINY.window)
    assert choose_targets(groups, vocabulary) == Targets(
        ("code 5", "code 8"), ("elective",), True, (0, 30, 90, 180, 365)
    )


def test_idle_steps_lie_outside_stays_and_within_follow_up_and_move_no_visit():
    subjects = followed_to_the_end(with_details(random_subjects(200)))
    shard = shard_of(subjects)
    days, event = np.array([v.label for s in subjects for v in s.visits], np.float32).T
    found = with_idle_steps(Followed(shard, days, event), np.random.default_rng(0))
    is_idle = found.shard.codes[found.shard.visit_offsets[:-1]] == EMPTY
    assert is_idle.sum() / len(days) == pytest.approx(0.3, abs=0.06)
    assert (found.shard.visit_kinds[is_idle] == IN_PROGRESS).all()
    assert found.shard.codes[found.shard.codes != EMPTY].tolist() == shard.codes.tolist()
    clock = np.nancumsum(found.shard.gap_days, dtype=float)
    for first, end in zip(
        found.shard.subject_offsets, found.shard.subject_offsets[1:], strict=False
    ):
        assert np.ptp((clock + found.duration_days)[first:end]) < 0.01
    assert found.duration_days[~is_idle].tolist() == days.tolist()
    assert (found.duration_days[is_idle] > 0).all()
    follows = np.flatnonzero(is_idle[:-1]) + 1
    assert not (found.shard.gap_days[follows] < found.shard.stay_days[follows]).any()


def warned(count, seed, split="train"):
    """Monthly visits. After WARNING, a first ILL has a chance of 0.3 a visit, and else of 0.03."""
    random, subjects = np.random.default_rng(seed), []
    for _ in range(count):
        is_warned = random.random() < 0.5
        onset = random.geometric(0.3 if is_warned else 0.03)
        codes = [
            [WARNING] if is_warned else [5],
            *([ILL] if n == onset else [8] for n in range(1, 7)),
        ]
        subjects.append(
            Subject([Visit(own, label=(30.0 * (6 - n), 0)) for n, own in enumerate(codes)], split)
        )
    return subjects


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    folder, subjects = tmp_path_factory.mktemp("learnt"), warned(1500, 0) + warned(500, 1, "tuning")
    corpus = prepare(folder / "corpus", subjects)
    return pretrained(folder, corpus, pretraining_epochs=6, batch_tokens=700), subjects


def first_visits(subjects):
    """With the labels of a first ILL within 90 days."""

    def labelled(subject):
        onset = next((30.0 * n for n, v in enumerate(subject.visits) if ILL in v.codes), 999)
        return replace(
            subject, visits=[replace(subject.visits[0], label=(min(onset, 90), int(onset <= 90)))]
        )

    return list(map(labelled, subjects))


TRUE_RISKS = [1 - math.exp(-3 * chance) for chance in (0.3, 0.03)]  # as constant hazards have them
ASKED = shard_of([Subject([Visit([WARNING])]), Subject([Visit([5])])])


def test_the_heads_give_the_risk_of_a_code_with_no_task_and_the_report_says_so(learnt):
    network = Source.load(learnt[0]).pretrained
    inputs = Inputs.of(pad_windows(ASKED, plan_windows(ASKED, TINY.window), np.arange(2)))
    risks = network.first_risks(network.encoder(inputs).visits[:, 0], 90)
    assert risks[:, network.targets.names.index(f"code {ILL}")].tolist() == pytest.approx(
        TRUE_RISKS, abs=0.1
    )
    [skill] = [own for own in history_of(learnt[0])["groups"] if own["group"] == f"code {ILL}"]
    assert skill["auc"] > 0.75 > 0.65 > skill["prior_use_auc"]


@pytest.mark.parametrize("kind", ["pretrained", "behrt"])
def test_a_task_reads_its_outcome_from_the_heads(tmp_path, learnt, kind):
    task = Task("ill", Outcome(codes=(f"code {ILL}",)), (90,))
    prepared = prepare(tmp_path, first_visits(learnt[1]), horizons_days=(90,), causes=2)
    saved = trained(tmp_path, prepared, replace(TINY, kind=kind), learnt[0], task)
    assert Scorer(saved).risks(ASKED, [0, 1])[:, 0].tolist() == pytest.approx(TRUE_RISKS, abs=0.08)
    assert bool(history_of(saved)["epochs"]) == (kind == "behrt")
    assert (history_of(saved)["pretrained"], history_of(saved)["networks"]) == (True, 1)


@pytest.mark.parametrize(
    "outcome",
    [
        Outcome(event="death"),
        Outcome(codes=("code 30",)),
        Outcome(codes=("code 7",), above=1),
        Outcome(codes=("code 7",), at_least=2),
        Outcome(codes=("code 7",), block=("events",)),
    ],
)
def test_an_outcome_that_no_head_covers_is_refused_by_name(tmp_path, learnt, outcome):
    task, prepared = Task("rare", outcome, (90,)), prepare(tmp_path, first_visits(learnt[1][:9]))
    with pytest.raises(UsageError, match='no pretrained head covers "rare"'):
        trained(tmp_path, prepared, replace(TINY, kind="pretrained"), learnt[0], task)


@torch.no_grad()
def test_another_site_gets_each_code_by_name_and_a_new_one_as_its_ancestors(tmp_path):
    def vocabulary(ancestors, *codes):
        return Vocabulary((*SPECIAL_CODES, *codes), hierarchy=Hierarchy(ancestors=ancestors))

    def risks(network, code):
        shard = shard_of([Subject([Visit([network.vocabulary.codes.index(code)])])])
        inputs = Inputs.of(pad_windows(shard, plan_windows(shard, TINY.window), np.arange(1)))
        found = network.first_risks(network.encoder(inputs).visits[:, 0], 90)[0]
        return [found[network.targets.names.index(name)].item() for name in ("I50.1", "[DEATH]")]

    above = {"I50.1": ("I50", "heart"), "I50": ("heart",)}
    theirs = vocabulary(above, "I50.1", "other", "I50", "heart")
    ours = vocabulary({"I50.1": ("heart",), "428": ("heart",)}, "428", "heart", "I50.1")
    network = Pretrained(TINY, theirs, Targets(theirs.codes[5:], (), True, (0, 365))).eval()
    network.own_weight.normal_(std=0.1)
    network.baseline.fill_(-7)
    network.save(tmp_path)
    theirs.save(tmp_path)
    moved = Source.load(tmp_path).on(ours, TINY)
    assert moved.targets.codes == ("I50.1", "heart")
    assert risks(moved, "I50.1") == pytest.approx(risks(network, "I50.1"), rel=1e-4)
    assert risks(moved, "428") == pytest.approx(risks(network, "heart"), rel=1e-4)
    assert risks(moved, "428") != pytest.approx(risks(moved, "I50.1"), rel=1e-2)


@pytest.mark.parametrize(("landmarks", "heads"), [({}, 1), ({"every": "6h"}, 0)])
def test_inside_a_stay_the_next_visit_is_not_read_from_the_time_to_its_own_end(landmarks, heads):
    network = Pretrained(TINY, vocabulary_of(), Targets((), ("urgent",), False, (0, 30)))
    task = Task("again", Outcome(event="next_visit"), landmarks=Landmarks(**landmarks))
    assert len(read_targets(task, network)) == heads
