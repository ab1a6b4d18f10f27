"""Every setting is in the key of the first stage that reads it, and changes what that stage makes.

A stage can read only its arguments, and later stages are keyed by the contents of earlier ones. So
a folder that is used again ends up as a fresh one would, which a few whole runs confirm.
"""

import dataclasses
import random
import shutil
from datetime import datetime, timedelta
from pathlib import Path
from typing import get_type_hints

import pytest

from ehrpipe import open_run, train
from ehrpipe.config.settings import Config
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.errors import EhrpipeError
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from tests.deliveries import MAPPING, deliver, run
from tests.engine import chain
from tests.validation.tables import in_memory

BASE = (
    "source={encoding: cp1252, time_format: month_first, century_from: 1925}",
    "source.subjects.time_format='%m/%d/%y'",
    "source.follow_up_ends=2021-04-30",
    "source.subjects.attributes=[site]",
    "source.events.events.descriptions={file: names, code: code, text: name}",
    "splits.held_out=0.4",
    "model={kind: behrt, size: tiny, attention: visit_causal}",
    "training={epochs: 1, cross_validate: false}",
    "evaluation.baselines=false",
)

# Each setting, under the first stage that must run again when it is given.
OF_THE_DATA = {
    "read": [
        "source.subject_id=alias",
        "source.visit_id=null",
        "source.subjects.sex=null",
        "source.visits.kind=null",
        "source.deaths={file: later, time: day}",
        "source.splits={file: later}",
        "source.events.events.prefix_length=1",
        "source.encoding=cp1250",
        "source.time_format=day_first",
        "source.century_from=1940",
        "source.time_zone=Asia/Tokyo",
        "source.decimal=comma",
        "source.missing_values=[C11]",
        "execution.partitions=2",
    ],
    "ingest": [
        "source.follow_up_ends=2020-09-01",
        "source.deaths_after_follow_up=count",
        "source.observed_from=2019-01-01",
    ],
    "labels": [
        "task.name=other",
        "task.outcome=next_visit",
        "task={outcome: null, outcomes: {death: death, c1: {codes: [C1]}}}",
        "task.horizons_days=[100]",
        "task.gap_days=20",
        "task.eligibility.from_visit=2",
        "task.landmarks={after_visit_start: [24h]}",
        "splits.seed=1",
        "splits.tuning=0.3",
        "splits.held_out=0.3",
        "splits.held_out_from=2020-06-01",
        "splits.held_out_where={site: [h1]}",
        "splits.by=site",
        "splits.folds=3",
        "inputs.step_days=1",
    ],
    "vocabulary": [
        "vocabulary.from={base}",
        "inputs.exclude=[age, C1]",
        "vocabulary.min_count=15",
        "vocabulary.value_bins=2",
        "vocabulary.min_subjects=45",
    ],
    "gate": [
        "validation.max_age=60",
        "validation.value_ranges={C1: {max: 0.5}}",
        "model.max_length=4",
    ],
    "expect": [
        "validation.expectations=[{table: visits, type: expect_table_row_count_to_equal, "
        "kwargs: {value: 1}, severity: warn}]"
    ],
    "validate": ["validation.max_faulty_share=0", "validation.thresholds={duplicate: {warn: 1}}"],
    None: [
        "execution.workers=1",
        "output.shared_with_group=true",
        "output.wait_seconds=1",
        "output.keep_runs=100",
        "output.keep_issued=false",
        "output.keep_issued_days=30",
        "source.timeout_minutes=5",
        "source.max_extract_gb=1",
    ],
}
OF_THE_MODEL = {
    "train": [
        "model.size=small",
        "model.max_length=4",
        "model.attention=full",
        "model.attention=steps",
        "model.pooling=max",
        "model.dropout=0.5",
        "model.sex_embedding=false",
        "model.gap_embedding=false",
        "model.whole_record=false",
        "training.epochs=2",
        "training.patience=1",
        "training.learning_rate=0.1",
        "training.batch_tokens=64",
        "training.pretrained_from={base}",
        "training.seed=1",
        "training.device=cpu",
        "training.cross_validate=true",
    ],
    "corpus": [
        "training.pretraining_epochs=1",
        "training.pretraining_objective=masked_codes",
        "training={freeze_encoder: true, pretraining_epochs: 1}",
    ],
    "fit": ["model.kind=linear", "evaluation.baselines=true"],
    "evaluate": [
        "evaluation.thresholds=[0.3]",
        "evaluation.groups=[site]",
        "evaluation.compare=[site]",
        "evaluation.silence_days=6h",
    ],
    None: [
        "report.min_count=11",
        "scoring.model=1",
        "scoring.promotion=manual",
        "scoring.promotion_margin=0.1",
    ],
}
# These change a key, and on this data no row, check, risk or metric.
SAME_RESULTS = (
    "task.name=other",
    "source.observed_from=2019-01-01",  # the task has no washout
    "execution.partitions=2",
    "vocabulary.from={base}",
    "training.patience=1",
    "training.device=cpu",
    "evaluation.silence_days=6h",
)
# The first two need other processes, and tests/flows has them. The task sets the last.
NOT_CHANGED = ["execution.dask_address", "execution.gpus", "source.landmarks"]


def cases(by_stage):
    return [(name, setting) for name, settings in by_stage.items() for setting in settings]


def with_results(by_stage):
    return [setting for name, setting in cases(by_stage) if name and setting not in SAME_RESULTS]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    draw = random.Random(0)
    subjects, visits = ["id,alias,birth,death,sex,site"], ["id,alias,visit,start,end,kind"]
    events = ["id,alias,visit,code,time,value", "s0,a0,0-0,Cè,,"]
    for n in range(120):
        who, death = f"s{n},a{n}", "05/15/21" if n == 2 else "09/15/20" * (n % 2)
        subjects.append(f"{who},01/12/{30 + n % 50},{death},{'FM'[n % 3 == 0]},h{n % 5}")
        for k in range(2):
            start = datetime(2020, 1 + 5 * k, 1) + timedelta(days=draw.randrange(100))
            end = start + timedelta(days=3)
            visits.append(f"{who},{n}-{k},{start:%m/%d/%Y},{end:%m/%d/%Y},{draw.choice('ab')}")
            for code in draw.sample(range(12), 3):
                events.append(f"{who},{n}-{k},C{code},{start:%F} 10:00+01:00,{draw.random():.2f}")
    tables = {"subjects": subjects, "visits": visits, "events": events}
    texts = {name: "\n".join(lines).encode("cp1252") for name, lines in tables.items()}
    aids = {"names": "code,name\nC1,unnamed\nC2,two", "later": "id,day,split\ns0,2021-01-01,train"}
    return deliver(tmp_path_factory.mktemp("keys"), MAPPING, **texts, **aids)


@pytest.fixture(scope="module")
def base(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    run("prepare", data, folder / "prepared", *BASE)
    train(shutil.copytree(folder / "prepared", folder / "trained"))
    return folder


@pytest.fixture
def first_to_run(monkeypatch):
    """The stages whose entries a command is first to miss. It stops there, and runs none."""
    missed = set()

    def stop(runner, out, jobs, workers):
        missed.update(job.stage.name for job in jobs)
        raise EhrpipeError("stopped")

    def of(command):
        monkeypatch.setattr(Runner, "run", stop)
        try:
            command()
        except EhrpipeError as error:
            if not missed:
                raise AssertionError(f"the setting of this test was refused: {error}") from None
        return missed or {None}

    return of


@pytest.mark.slow
@pytest.mark.parametrize(("first", "setting"), cases(OF_THE_DATA))
def test_a_setting_of_the_data_is_in_a_key(data, base, tmp_path, first_to_run, first, setting):
    out = shutil.copytree(base / "prepared", tmp_path / "out")
    changed = setting.replace("{base}", str(base / "trained"))
    assert first in first_to_run(lambda: run("prepare", data, out, *BASE, changed))


@pytest.mark.slow
@pytest.mark.parametrize(("first", "setting"), cases(OF_THE_MODEL))
def test_a_setting_of_the_model_is_in_a_key(base, tmp_path, first_to_run, first, setting):
    out = shutil.copytree(base / "trained", tmp_path / "out")
    changed = setting.replace("{base}", str(base / "trained"))
    assert first in first_to_run(lambda: train(out, settings=[changed]))


def made_in_memory(data, *settings):
    steps = chain(data, *BASE, *settings)
    stages = (steps.ingested, steps.labels, steps.tokens)
    return [str(rows.rows()) for made in stages for rows in made.frames.values()]


@pytest.fixture(scope="module")
def unchanged(data):
    assert made_in_memory(data) == made_in_memory(data)
    return made_in_memory(data), in_memory(data, *BASE)[0]


@pytest.mark.parametrize("setting", with_results(OF_THE_DATA))
def test_no_setting_of_the_data_is_ignored(data, unchanged, setting):
    rows, checks = unchanged
    if setting.startswith(("validation", "model")):
        assert in_memory(data, *BASE, setting)[0] != checks
    else:
        assert made_in_memory(data, setting) != rows


@pytest.mark.slow
@pytest.mark.parametrize("setting", with_results(OF_THE_MODEL))
def test_no_setting_of_the_model_is_ignored(base, tmp_path, setting):
    out, before = shutil.copytree(base / "trained", tmp_path / "out"), open_run(base / "trained")
    after = train(out, settings=[setting.replace("{base}", str(base / "trained"))])
    if setting.startswith("evaluation"):
        assert after.summary["metrics"] != before.summary["metrics"]
    else:
        assert not after.predictions().equals(before.predictions())


def result_of(root):
    """Every stored file, and what the summary says but for when and how it ran."""
    out = Folder.open(root)
    record = records.latest(out)
    stages = record.summary["stages"].keys() - {"validate"}  # its files hold drift's results
    files = {label: record.entry(out, label).digest() for label in record.of(*stages)}
    summary = dict(record.summary, run=0, finished=0, stages=0, reruns=0, drift_accepted=0)
    summary["checks"] = [check for check in summary["checks"] if check["category"] != "drift"]
    summary["model"] = summary["model"] and summary["model"] | {"run": 0, "promotion": 0}
    return files, summary


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["source.missing_values=[unnamed]", "splits.seed=1"])
def test_a_changed_setting_prepares_what_a_fresh_folder_gets(data, base, tmp_path, setting):
    def prepared(out):
        run("prepare", data, out, *BASE, setting)
        return result_of(out)

    reused = shutil.copytree(base / "prepared", tmp_path / "reused")
    assert prepared(reused) == prepared(tmp_path / "fresh")


@pytest.mark.slow
def test_a_changed_setting_trains_what_a_fresh_folder_gets(base, tmp_path):
    def trained(name):
        out = shutil.copytree(base / name, tmp_path / name)
        train(out, settings=["training.seed=1"])
        return result_of(out)

    assert trained("trained") == trained("prepared")


def test_every_setting_is_among_those_that_are_changed():
    changed = " ".join([*(s for _, s in cases(OF_THE_DATA) + cases(OF_THE_MODEL)), *NOT_CHANGED])
    names = [
        (section, field.name.rstrip("_"))
        for section, kind in get_type_hints(Config).items()
        if dataclasses.is_dataclass(kind)
        for field in dataclasses.fields(kind)
    ]
    assert [n for n in names if ".".join(n) not in changed and f"{n[1]}: " not in changed] == []


def test_a_borrowed_vocabulary_that_changes_no_token_still_changes_the_summary(tmp_path):
    small, sizes = deliver(tmp_path / "small"), []
    large = deliver(tmp_path / "large", events="id,visit,code\na,v1,X\na,v1,Y")
    for data in (small, large):
        run("validate", data, data / "own", "splits={tuning: 0, held_out: 0}")
        result = run("validate", small, tmp_path / "out", f"vocabulary.from={data / 'own'}")
        sizes.append(result.summary["vocabulary"])
    assert sizes == [6, 7]


def test_a_stage_refuses_an_argument_that_says_nothing_of_its_contents():
    @stage(version=1)
    def copy(folder, source) -> None: ...

    with pytest.raises(TypeError, match="Wrap it in Digested"):
        assert copy(Path("model")).key
    assert copy(Digested("a", Path("here"))).key == copy(Digested("a", Path("there"))).key
    assert copy(Digested("a", Path("here"))).key != copy(Digested("b", Path("here"))).key
