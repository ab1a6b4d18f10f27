"""Whatever setting changes, a folder that is used again ends up as a fresh one would."""

import dataclasses
import random
import shutil
from datetime import datetime, timedelta
from pathlib import Path
from typing import get_type_hints

import pytest

from ehrpipe import open_run, train
from ehrpipe.config.settings import Config
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.errors import EhrpipeError
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from tests.deliveries import MAPPING, deliver, run

BASE = (
    "source.subjects.attributes=[site]",
    "source.events.events.descriptions={file: names, code: code, text: name}",
    "model={kind: behrt, size: tiny}",
    "training={epochs: 1, cross_validate: false}",
    "evaluation.baselines=false",
)

OF_THE_DATA = [
    "source.subject_id=ID",
    "source.visit_id=null",
    "source.subjects.sex=null",
    "source.visits.kind=null",
    "source.deaths={file: later, time: day}",
    "source.splits={file: later}",
    "source.events.events.prefix_length=1",
    "source.follow_up_ends=2020-09-01",
    "source.deaths_after_follow_up=count",
    "source.encoding=cp1250",
    "source.time_format=day_first",
    "source.century_from=1930",
    "source.time_zone=Asia/Tokyo",
    "source.decimal=comma",
    "source.missing_values=[unnamed]",  # which only the dictionary holds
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
    "vocabulary.from={base}",
    "vocabulary.min_count=15",
    "vocabulary.value_bins=2",
    "vocabulary.min_subjects=15",
    "validation.max_faulty_share=0",
    "validation.max_age=60",
    "validation.value_ranges={C1: {max: 0.5}}",
    "validation.thresholds={duplicate: {warn: 1}}",
    "validation.expectations=[{table: visits, type: expect_table_row_count_to_equal, "
    "kwargs: {value: 1}, severity: warn}]",
    "model.max_length=4",
    "execution.partitions=2",
    "execution.workers=1",
    "output.shared_with_group=true",
    "output.wait_seconds=1",
    "output.keep_runs=100",
]
OF_THE_MODEL = [
    "model.size=small",
    "model.max_length=4",
    "model.attention=full",
    "model.pooling=max",
    "model.dropout=0.5",
    "model.sex_embedding=false",
    "model.gap_embedding=false",
    "model.whole_record=false",
    "model.kind=linear",
    "training.epochs=2",
    "training.patience=1",
    "training.learning_rate=0.1",
    "training.batch_tokens=64",
    "training.pretraining_epochs=1",
    "training.pretrained_from={base}",
    "training={freeze_encoder: true, pretraining_epochs: 1}",
    "training.seed=1",
    "training.device=cpu",
    "training.cross_validate=true",
    "evaluation.baselines=true",
    "evaluation.thresholds=[0.3]",
    "evaluation.groups=[site]",
    "evaluation.compare=[site]",
    "report.min_count=11",
    "scoring.model=1",
    "scoring.promotion=manual",
    "scoring.promotion_margin=0.1",
]
# The first two need other processes, and tests/flows has them. The task sets the last.
NOT_CHANGED = ["execution.dask_address", "execution.gpus", "source.landmarks"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("keys"), random.Random(0)
    subjects, visits = ["id,birth,death,sex,site"], ["id,visit,start,end,kind"]
    events = ["id,visit,code,time,value"]
    for n in range(120):
        death = "2020-11-01" * (n % 2)
        subjects.append(f"s{n},{1930 + n % 50}-01-01,{death},{'FM'[n % 3 == 0]},h{n % 5}")
        for k in range(2):
            start = datetime(2020, 1 + 5 * k, 1) + timedelta(days=draw.randrange(100))
            visits.append(f"s{n},{n}-{k},{start},{start + timedelta(days=3)},{draw.choice('ab')}")
            for code in draw.sample(range(12), 3):
                events.append(f"s{n},{n}-{k},C{code},{start}+01:00,{draw.random():.2f}")
    tables = {"subjects": subjects, "visits": visits, "events": events}
    texts = {name: "\n".join(lines) for name, lines in tables.items()}
    aids = {"names": "code,name\nC1,unnamed\nC2,two", "later": "id,day,split\ns0,2021-01-01,train"}
    deliver(folder / "data", MAPPING, **texts, **aids)
    run("prepare", folder / "data", folder / "prepared", *BASE)
    train(shutil.copytree(folder / "prepared", folder / "trained"))
    return folder


def result_of(command, root):
    """Every stored file, and what the summary says but for when and how it ran."""
    try:
        command()
    except EhrpipeError as error:
        if not (root / "summary.json").exists() or open_run(root).summary["status"] == "passed":
            raise AssertionError(f"the setting of this test was refused: {error}") from None
    out = Folder.open(root)
    record = records.latest(out)
    stages = record.summary["stages"].keys() - {"validate"}  # its files hold drift's results
    files = {label: record.entry(out, label).digest() for label in record.of(*stages)}
    summary = dict(record.summary, run=0, finished=0, stages=0, reruns=0, drift_accepted=0)
    summary["checks"] = [check for check in summary["checks"] if check["category"] != "drift"]
    summary["model"] = summary["model"] and summary["model"] | {"run": 0, "promotion": 0}
    return files, summary


@pytest.mark.slow
@pytest.mark.parametrize("setting", OF_THE_DATA)
def test_a_changed_setting_prepares_what_a_fresh_folder_gets(base, tmp_path, setting):
    def prepared(out):
        changed = setting.replace("{base}", str(base / "trained"))
        return result_of(
            lambda: run("prepare", base / "data", out, *BASE, changed, accept_drift=True), out
        )

    reused = shutil.copytree(base / "prepared", tmp_path / "reused")
    assert prepared(reused) == prepared(tmp_path / "fresh")


@pytest.mark.slow
@pytest.mark.parametrize("setting", OF_THE_MODEL)
def test_a_changed_setting_trains_what_a_fresh_folder_gets(base, tmp_path, setting):
    def trained(name):
        out = shutil.copytree(base / name, tmp_path / name)
        changed = setting.replace("{base}", str(base / "trained"))
        return result_of(lambda: train(out, settings=[changed]), out)

    assert trained("trained") == trained("prepared")


def test_every_setting_is_among_those_that_are_changed():
    changed = " ".join([*OF_THE_DATA, *OF_THE_MODEL, *NOT_CHANGED])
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
        copy(Path("model"))
    assert copy(Digested("a", Path("here"))).key == copy(Digested("a", Path("there"))).key
    assert copy(Digested("a", Path("here"))).key != copy(Digested("b", Path("here"))).key
