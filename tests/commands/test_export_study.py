"""The files of a manuscript agree with the run, hide small counts and spare the user's files."""

import re
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

import ehrpipe
from ehrpipe.errors import UsageError
from tests.deliveries import LINEAR, deliver, run

pytestmark = pytest.mark.slow

SUBJECTS = 300
TASK = "task={outcomes: {death: death, rare: {codes: [RARE]}}, horizons_days: [365]}"
NAMES = "source.events.events.descriptions={file: names, code: code, text: text}"
FEW_OUTCOMES = "validation.thresholds={events_in_splits: {fail: 1}, outcome_found: {fail: 1}}"
HOSTILE = "=SUM(A1) <b>|"


def dies(n):
    return n % 10 < (1, 8)[n % 2]


def creatinine(n):
    """At the first visit. Every fifth subject has none."""
    return None if n % 5 == 0 else 1 + 3 * (n % 2) + n / 100


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    subjects, visits = ["id,birth,death"], ["id,visit,start,end"]
    events = ["id,visit,code,value,unit"]
    for n in range(SUBJECTS):
        subjects.append(f"MRN{n},{1940 + n % 30}-01-01,{'2020-06-01' if dies(n) else ''}")
        visits += [f"MRN{n},{n}-{m},2020-0{m}-01,2020-0{m}-02" for m in (1, 2)]
        events += [f"MRN{n},{n}-1,{('WELL', 'SICK')[n % 2]},,", f"MRN{n},{n}-2,CREA,99,mg/dL"]
        if creatinine(n):
            events.append(f"MRN{n},{n}-1,CREA,{creatinine(n)},mg/dL")
        if n < 7:
            events.append(f"MRN{n},{n}-1,SELDOM,,")
        if n < 3:
            events.append(f"MRN{n},{n}-2,RARE,,")
    names = ["code,text", f"SICK,{HOSTILE}"]
    tables = {"subjects": subjects, "visits": visits, "events": events, "names": names}
    data = deliver(root / "data", **{name: "\n".join(lines) for name, lines in tables.items()})
    run("run", data, root / "out", *LINEAR, TASK, NAMES, FEW_OUTCOMES, "execution.partitions=2")
    return root / "out"


@pytest.fixture(scope="module")
def study(out):
    return ehrpipe.export_study(out, out.with_name("study"))[-1].parent


def table(path):
    return pl.read_csv(path, infer_schema=False)


def test_table_1_describes_each_subject_at_their_first_landmark(study):
    rows = table(study / "table1_by_outcome_1_death.csv").filter(code="CREA")
    cases, controls = (
        np.array([creatinine(n) for n in range(SUBJECTS) if dies(n) == died and creatinine(n)])
        for died in (True, False)
    )
    spread, middle, missing = rows["with the outcome"]
    assert spread == f"{cases.mean():.2f} ({cases.std(ddof=1):.3f})"
    assert middle.startswith(f"{np.median(cases):.2f} (") and missing == "60 (40.0%)"
    apart = (cases.mean() - controls.mean()) / np.sqrt(
        (cases.var(ddof=1) + controls.var(ddof=1)) / 2
    )
    assert rows[0, -1] == f"{apart:.2f}" and rows[0, 0] == "CREA, mg/dL"


def test_the_counts_and_metrics_are_those_of_the_run(out, study):
    summary = ehrpipe.open_run(out).summary
    sizes = table(study / "table1_by_split.csv").row(0, named=True)
    assert all(int(sizes[name]) == split["subjects"] for name, split in summary["cohort"].items())
    auc = pl.read_csv(study / "metrics.csv").filter(of="model", group="all", metric="auc")
    assert auc["value"].item() == summary["metrics"]["horizons"]["365"]["auc"]["value"]
    terms = ehrpipe.open_run(out).coefficients().terms
    assert pl.read_csv(study / "coefficients.csv")["coefficient"].equals(terms["coefficient"])
    assert "it got no model" in (study / "study.md").read_text()


def test_every_figure_stands_alone_and_has_its_numbers(study):
    figures = list(study.glob("figures/*.svg"))
    expected = {"flow", "calibration_1_death_365d", "decision_curve_1_death_365d"}
    assert expected <= {path.stem for path in figures}
    for path in figures:
        root = ElementTree.parse(path).getroot()
        assert root.tag == "{http://www.w3.org/2000/svg}svg" and "class=" not in path.read_text()
        assert len(table(path.with_suffix(".csv")))
    drawn = table(study / "figures" / "calibration_1_death_365d.csv")["drawn_as"]
    assert set(drawn) == {"band, low", "band, high", "line", "point"}


def test_the_checklist_is_whole_and_leaves_open_what_a_run_cannot_know(study):
    answers = dict(table(study / "tripod_ai.csv")["item", "answer"].rows())
    assert len(answers) == 52 and answers["17"] is None and "365 days" in answers["8a"]
    named = re.findall(r"[\w/]+\.csv", " ".join(filter(None, answers.values())))
    assert named and all((study / name).exists() for name in named)


def test_text_from_the_data_stays_text_and_no_id_leaves(study):
    assert f"'{HOSTILE}" in table(study / "table1_by_split.csv")["characteristic"]
    assert r"&lt;b&gt;\|" in (study / "study.md").read_text()
    assert not any("MRN" in path.read_text() for path in study.rglob("*.*"))


def test_with_a_least_count_no_small_count_or_rare_code_is_given(out, study, tmp_path):
    files = ehrpipe.export_study(out, tmp_path / "shared", min_count=11)
    assert "SELDOM" in (study / "table1_by_split.csv").read_text()
    assert [path.name for path in files if "SELDOM" in path.read_text()] == []
    assert (study / "coefficients.csv").exists()  # where SELDOM is a term
    counts = []
    for path in (path for path in files if path.suffix == ".csv"):
        rows = table(path)
        if path.name.startswith("table1"):
            rows = rows.filter(pl.col("statistic").str.contains(r"\bn\b")).drop("^SMD.*$")[:, 3:]
        else:
            rows = rows.select("^(subjects|landmarks|events|available|Landmarks at risk).*$")
        counts += [cell.split()[0] for row in rows.rows() for cell in row if cell]
    assert len(counts) > 100 and "<11" in counts
    assert {int(count) % 11 for count in counts if count != "<11"} == {0}


def test_it_changes_only_files_that_it_wrote(out, tmp_path):
    to = tmp_path / "paper"
    to.mkdir()
    (to / "metrics.csv").write_text("mine")
    with pytest.raises(UsageError, match=r"metrics\.csv: is not as ehrpipe wrote it"):
        ehrpipe.export_study(out, to)
    assert [path.name for path in to.iterdir()] == ["metrics.csv"]

    (to / "metrics.csv").rename(to / "notes.csv")
    first = ehrpipe.export_study(out, to)
    fewer = ehrpipe.export_study(out, to, min_count=200)
    assert set(fewer) < set(first) and {path for path in first if path.exists()} == set(fewer)
    assert (to / "notes.csv").read_text() == "mine"

    (to / "tripod_ai.csv").write_text("my answers")
    with pytest.raises(UsageError, match=r"tripod_ai\.csv: is not as ehrpipe wrote it"):
        ehrpipe.export_study(out, to)
    assert (to / "tripod_ai.csv").read_text() == "my answers"


def test_an_evaluation_describes_only_the_subjects_that_it_judged(out, tmp_path):
    judged = ehrpipe.evaluate(out.with_name("data"), out, tmp_path / "evaluated")
    ehrpipe.export_study(tmp_path / "evaluated", tmp_path / "study")
    sizes = table(tmp_path / "study" / "table1_by_split.csv").row(0)[3:]
    assert sizes == (str(judged.summary["metrics"]["subjects"]),) and int(sizes[0]) < SUBJECTS


def test_a_calibration_band_is_clustered_by_subject_where_whole_sites_are_held_out(tmp_path):
    subjects, visits, events = ["id,birth,death,site"], ["id,visit,start,end"], ["id,visit,code"]
    for n in range(SUBJECTS):
        subjects.append(f"{n},{1940 + n % 30}-01-01,{'2020-06-01' if dies(n) else ''},{n // 100}")
        visits.append(f"{n},{n},2020-01-01,2020-01-02")
        events.append(f"{n},{n},{('WELL', 'SICK')[n % 2]}")
    tables = {"subjects": subjects, "visits": visits, "events": events}
    data = deliver(tmp_path / "data", **{name: "\n".join(own) for name, own in tables.items()})
    sites = "source.subjects.attributes=[site]", "splits={by: site, folds: 3, tuning: 0}"
    run("run", data, tmp_path / "out", *LINEAR, FEW_OUTCOMES, *sites)
    study = ehrpipe.export_study(tmp_path / "out", tmp_path / "study")[-1].parent
    rows = pl.read_csv(study / "figures/calibration_365d.csv")
    low, high = (rows.filter(drawn_as=f"band, {end}")["Observed risk"] for end in ("low", "high"))
    assert (high - low).min() > 0.05  # the three sites are so alike that they would give no width


def test_a_folder_with_no_model_is_refused(tmp_path):
    run("prepare", deliver(tmp_path / "data"), tmp_path / "out")
    with pytest.raises(UsageError, match="has no measured model"):
        ehrpipe.export_study(tmp_path / "out", tmp_path / "study")
    assert "<svg" in ehrpipe.open_run(tmp_path / "out").subject("a")._repr_html_()


def test_in_a_notebook_a_run_shows_its_verdicts_and_a_subject_its_timeline_and_risks(out):
    opened = ehrpipe.open_run(out)
    assert "The data passed validation" in opened._repr_html_() and "AUC" in opened._repr_html_()
    figures = ElementTree.fromstring(f"<p>{opened.subject('MRN11')._repr_html_()}</p>")
    timeline, death, _ = (" ".join(figure.itertext()) for figure in figures)
    assert HOSTILE in timeline and "2020-02-02 CREA 99 mg/dL" in timeline
    for risk in opened.predictions().filter(subject_id="MRN11", outcome="death")["risk_365d"]:
        assert f"{risk:.1%}" in death
