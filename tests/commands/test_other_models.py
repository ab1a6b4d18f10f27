"""Our linear model worked out by hand, and other people's risks judged beside ours."""

import numpy as np
import polars as pl
import pytest

from ehrpipe import evaluate, models, train
from ehrpipe.errors import UsageError
from tests.deliveries import LINEAR, MAPPING, deliver, hospital, run

KEYS = ["subject_id", "prediction_time"]


@pytest.fixture(scope="module")
def linear(simulated, tmp_path_factory):
    """Death competes with readmission, and the subjects lie in two partitions."""
    settings = (*LINEAR, "task=readmission", "execution.partitions=2", "evaluation.baselines=true")
    return run("run", simulated, tmp_path_factory.mktemp("linear") / "out", *settings)


def by_hand(result, outcome, days):
    """The formula of docs/families.md."""
    model, features = result.coefficients(), result.features()
    column = {name: place for place, name in enumerate(features.names)}
    scores = {None: np.zeros(len(features.keys))}
    for (score,), terms in model.terms.group_by("score"):
        weights = dict(terms.select("term", "coefficient").rows())
        intercept, rows = weights.pop("intercept"), features.matrix[:, [column[t] for t in weights]]
        scores[score] = intercept + rows @ np.array([*weights.values()])
    risk, event_free = 0, 1
    bins = model.baseline.filter(pl.col("to_days") <= days, outcome=outcome)
    for _, causes in bins.group_by("to_days", maintain_order=True):
        hazards = {}
        for row in causes.iter_rows(named=True):
            h = np.exp((row["log_hazard"] + row["slope"] * scores[row["score"]]).clip(-30, 5))
            hazards[row["cause"]] = np.log1p(np.exp(row["offset"]) * np.expm1(h))
        total = sum(hazards.values())
        risk += event_free * -np.expm1(-total) * hazards["outcome"] / total
        event_free *= np.exp(-total)
    return features.keys.with_columns(by_hand=risk)


def test_risks_worked_out_from_the_coefficients_are_the_models(linear):
    assert set(linear.coefficients().baseline["cause"]) == {"outcome", "competing"}
    both = linear.predictions().join(by_hand(linear, "readmission", 30), KEYS)
    assert len(both) == len(linear.labels()) and both["risk_30d"].std() > 0.001
    np.testing.assert_allclose(both["by_hand"], both["risk_30d"], rtol=0, atol=1e-6)


def test_the_order_of_two_codes_is_a_term_and_a_hidden_age_is_none(tmp_path):
    subjects, visits, events = ["id,birth,death"], ["id,visit,start,end"], ["id,visit,code"]
    for n in range(600):
        subjects.append(f"s{n},1950-01-01,{'2020-06-01' * (n % 2 != (n % 7 == 0))}")
        for month, code in enumerate("C" + ("BA", "AB", "DB", "AD", "BA", "AB")[n % 6], 1):
            visits.append(f"s{n},{n}-{month},2020-0{month}-01,2020-0{month}-02")
            events.append(f"s{n},{n}-{month},{code}")
    tables = {"subjects": subjects, "visits": visits, "events": events}
    data = deliver(tmp_path, **{name: "\n".join(rows) for name, rows in tables.items()})
    settings = "task.eligibility.nth_visit=3", "inputs.exclude=[age]"
    result = run("run", data, tmp_path / "out", *LINEAR, *settings)
    terms = result.coefficients().terms["term"]
    assert terms.str.contains("before").any() and "age" not in terms
    both = result.predictions().join(by_hand(result, "mortality", 365), KEYS)
    np.testing.assert_allclose(both["by_hand"], both["risk_365d"], rtol=0, atol=1e-6)


def test_features_lie_row_for_row_with_the_labels(linear):
    features = linear.features()
    assert features.keys.rows() == linear.labels().select(*KEYS, "split").rows()
    assert features.matrix.shape == (len(features.keys), len(set(features.names)))


def test_batches_carry_the_keys_of_their_labels(linear):
    served = pl.concat(
        pl.DataFrame({key: getattr(moved, key) for key in KEYS} | {"served": moved.event.numpy()})
        for batch in linear.batches("held_out")
        if len((moved := batch.to("cpu")).event)
    )
    both = linear.labels().filter(split="held_out").join(served, KEYS, "full")
    assert both["event"].to_list() == both["served"].to_list() and both["event"].n_unique() > 1


def test_the_runs_own_risks_get_the_runs_metrics(linear):
    risks = linear.predictions().filter(split="held_out").drop("outcome").reverse()
    judged = linear.evaluate(risks.to_pandas(), name="a copy")
    for days, expected in linear.summary["metrics"]["horizons"].items():
        found = judged.metrics["horizons"][days]
        ours, *baselines = found["baselines"]
        assert found | {"baselines": baselines} == expected | {"members": []}
        assert ours["auc"] == expected["auc"] and ours["auc_difference"]["high"] == 0
    assert "a copy" in judged.report and "the model of run 000001" in judged.report


def test_outside_risks_are_judged_in_the_folder_of_an_evaluation_too(tmp_path):
    run("run", hospital(tmp_path / "data", 600), tmp_path / "out", *LINEAR)
    result = evaluate(hospital(tmp_path / "more"), tmp_path / "out", tmp_path / "evaluated")
    judged = result.evaluate(result.predictions()).metrics
    expected = result.summary["metrics"]
    assert judged["landmarks"] == expected["landmarks"] < len(result.labels())
    assert judged["horizons"]["365"]["brier"] == expected["horizons"]["365"]["brier"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[3:], r"3 of the [\d,]+ held-out landmarks .* have no risk"),
        (lambda rows: rows.with_columns(risk_30d=float("nan")), "have no risk"),
        (lambda rows: rows.with_columns(risk_30d=20), "risk_30d: .* lie outside 0 to 1"),
        (lambda rows: rows.with_columns(risk_30d=-0.1), "lie outside 0 to 1"),
        (lambda rows: rows.with_columns(risk_30d=pl.lit("high")), "risk_30d: cannot be read"),
        (lambda rows: rows.drop("risk_30d"), 'has no column "risk_30d"'),
        (lambda rows: pl.concat([rows, rows[:2]]), "2 rows repeat"),
        (lambda rows: rows.to_dicts(), "give a Polars or pandas frame"),
    ],
)
def test_risks_that_cannot_be_judged_are_refused(linear, change, message):
    with pytest.raises(UsageError, match=message):
        linear.evaluate(change(linear.predictions().filter(split="held_out")))


def test_models_are_listed_with_their_settings_and_their_gain_on_tuning(tmp_path):
    data, out = hospital(tmp_path / "data"), tmp_path / "out"
    run("run", data, out, *LINEAR)
    run("run", data, out, *LINEAR, "vocabulary.min_count=5000", "scoring.promotion=manual")
    boosted = train(out, run=1, settings=["model.kind=boosted", "scoring.promotion=manual"])
    current, blind, _ = models(out)
    assert (current.differs, current.tuning_gain) == ({}, None)
    assert blind.differs == {"vocabulary.min_count": 5000}
    assert blind.tuning_gain["high"] < -0.1
    with pytest.raises(UsageError, match="has no linear model"):
        boosted.coefficients()


def test_an_index_counts_only_the_diagnoses_known_at_the_landmark(tmp_path):
    events = """
        id,visit,code
        a,v1,DX//ICD9//25000
        a,v1,PR//ICD9//4280
        a,v2,DX//ICD9//250.40
        a,v2,DX//ICD10//I509
        a,v3,DX//ICD10//C780
        b,w1,DX//ICD9//3040
        b,w1,DX//SNOMED//42800
        b,w1,DX//SNOMED//84114007
        c,x1,LAB//410
    """
    stays = {"v1": "a", "v2": "a", "v3": "a", "w1": "b", "x1": "c"}
    visits = [f"{who},{v},2020-0{v[1]}-01,2020-0{v[1]}-05" for v, who in stays.items()]
    data = deliver(
        tmp_path,
        subjects="id,birth,death\na,1945-01-01,\nb,1990-01-01,\nc,1955-01-01,",
        visits="\n".join(["id,visit,start,end", *visits]),
        events=events,
    )
    run("prepare", data, tmp_path / "out", "evaluation.compare=[charlson]")
    [stored] = tmp_path.glob("out/store/comorbidity/*/indices.parquet")
    # For Charlson, diabetes is 1, or 2 with complications, heart failure 1 and metastasis 6.
    assert pl.read_parquet(stored).rows() == [
        (1, 4, 0),
        (3, 6, 7),
        (9, 12, 19),
        (0, 0, -7),
        (0, 2, 0),
    ]


def test_an_index_with_no_icd_code_is_refused(tmp_path):
    with pytest.raises(UsageError, match="needs ICD-9 or ICD-10 diagnoses"):
        run("prepare", deliver(tmp_path), tmp_path / "out", "evaluation.compare=[elixhauser]")


def test_an_index_is_ranked_and_an_existing_risk_is_also_calibrated(tmp_path):
    data = hospital(tmp_path / "data")
    events = pl.read_csv(data / "events.csv")
    is_sick = events["code"] == "SICK"
    codes = np.where(is_sick, "DX//ICD10//I509", "DX//ICD10//I340")  # van Walraven's 7 and -1
    events.with_columns(code=codes).write_csv(data / "events.csv")
    halved = np.where(is_sick, 0.35, 0.05) + np.arange(len(events)) % 3 / 1000
    pl.read_csv(data / "subjects.csv").with_columns(old=halved).write_csv(data / "subjects.csv")
    (data / "ehrpipe.yaml").write_text(MAPPING.replace('"sex?"', '"sex?", attributes: [old]'))
    run("prepare", data, tmp_path / "out", *LINEAR)
    result = train(tmp_path / "out", settings=["evaluation.compare=[elixhauser, old]"])
    horizon = result.summary["metrics"]["horizons"]["365"]
    index, risk = horizon["scores"]
    assert index["missing"] == 0 and "calibration" not in index
    assert index["auc"]["value"] == pytest.approx(horizon["auc"]["value"])
    assert risk["observed_expected"]["value"] == pytest.approx(2, abs=0.25)
    assert risk["model_decision_curve"] == horizon["decision_curve"]
    assert risk["decision_curve"][-1]["alerts"] == 0 < len(risk["calibration"])
