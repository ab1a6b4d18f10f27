"""The FHIR preset, on resources as different servers write them."""

import gzip
import json

import pytest

from ehrpipe.errors import DataError, UsageError
from tests.deliveries import run
from tests.sources.connected import FHIR, query

LOINC, SNOMED = "http://loinc.org", "http://snomed.info/sct"
RXNORM = "http://www.nlm.nih.gov/research/umls/rxnorm"


def concept(system, code):
    return {"coding": [{"system": system, "code": code}]}


def resource(kind, **fields):
    links = {"subject": {"reference": "Patient/a"}, "encounter": {"reference": "Encounter/e"}}
    return {"resourceType": kind, "id": "x", **links, **fields}


def stay(name, start, end, status="finished", **fields):
    return resource(
        "Encounter", id=name, status=status, period={"start": start, "end": end}, **fields
    )


def export(folder, *resources):
    """All in one file, whose name says nothing, beside an exporter's log."""
    folder.mkdir(exist_ok=True)
    lines = "\r\n".join(map(json.dumps, resources)) + "\n\n"
    (folder / "1.ndjson.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    (folder / "log.ndjson").write_text('{"eventId": "kickoff"}\n')
    return folder


def rows(folder, block, *columns):
    return set(query(folder, FHIR.tables[block].query).select(columns).rows())


def test_a_reference_is_understood_in_every_spelling(tmp_path):
    spellings = ["Patient/a", "https://h/r4/Patient/a/_history/2", "urn:uuid:a", "Group/a"]
    export(tmp_path, *(resource("Procedure", subject={"reference": s}) for s in spellings))
    assert rows(tmp_path, "procedures", "patient") == {("a",), ("Group/a",)}


def test_which_coding_is_first_does_not_depend_on_their_order(tmp_path):
    codings = [{"system": "urn:oid:1.2", "code": "1"}, {"system": SNOMED, "code": "22298006"}]
    codes = [{"coding": codings}, {"coding": codings[::-1]}, {"text": "as Mr Doe said"}]
    export(tmp_path, *(resource("Condition", code=code) for code in codes))
    assert rows(tmp_path, "conditions", "system", "code", "is_further") == {
        ("SNOMED", "22298006", False),
        ("1.2", "1", True),
        (None, "uncoded", False),
    }


def test_a_condition_is_known_when_recorded_and_never_at_its_onset(tmp_path):
    dates = [{}, {"recordedDate": "2020-03-04"}, {"recordedDate": "2020-02"}]
    export(tmp_path, *(resource("Condition", onsetDateTime="2001-01-01", **date) for date in dates))
    assert rows(tmp_path, "conditions", "time") == {(None,), ("2020-03-04",), ("2020-02-29",)}


def test_a_drug_is_found_wherever_the_request_keeps_it(tmp_path):
    def request(reference, **fields):
        return resource("MedicationRequest", medicationReference={"reference": reference}, **fields)

    parts = [
        {"itemReference": {"reference": "Medication/m"}},
        {"itemCodeableConcept": concept(RXNORM, "4")},
    ]
    export(
        tmp_path,
        resource("MedicationRequest", id="own", medicationCodeableConcept=concept(RXNORM, "1")),
        request("#c", contained=[resource("Medication", id="c", code=concept(RXNORM, "2"))]),
        request("Medication/m"),
        request("Medication/mix"),
        request("Medication/absent"),
        *[resource("Medication", id="m", code=concept(RXNORM, "3"))] * 2,
        resource("Medication", id="mix", ingredient=parts),
    )
    codes = query(tmp_path, FHIR.events["medications"].query)["code"].sort().to_list()
    assert codes == ["1", "2", "3", "3", "4", "uncoded"]


def test_results_keep_their_bounds_categories_and_components(tmp_path):
    def result(code, **fields):
        return {"code": concept(LOINC, code), **fields}

    two = {"value": 2, "unit": "g"}
    pressure = [result("8480-6", valueQuantity={"value": 120, "code": "mm[Hg]", "unit": "mmHg"})]
    export(
        tmp_path,
        resource("Observation", **result("85354-9", component=pressure)),
        resource("Observation", **result("a", valueQuantity={"value": 0.5, "comparator": "<"})),
        resource("Observation", **result("b", valueCodeableConcept=concept(SNOMED, "10828004"))),
        resource("Observation", **result("c", valueBoolean=False)),
        resource("Observation", **result("d", valueRange={"low": two, "high": {"value": 5}})),
        resource("Observation", **result("e", valueRange={"low": two})),
        resource("Observation", **result("f", valueRange={"high": two})),
        resource("Observation", **result("g", valueString="None")),
        resource("Observation", **result("h", valueCodeableConcept={"text": "None"})),
    )
    assert rows(tmp_path, "observations", "code", "value", "comparator", "unit", "category") == {
        ("85354-9", None, None, None, None),
        ("8480-6", "120", None, "mm[Hg]", None),
        ("a", "0.5", "<", None, None),
        ("b", None, None, None, "10828004"),
        ("c", None, None, None, "false"),
        ("d", "3.5", None, "g", None),
        ("e", "2", ">=", "g", None),
        ("f", "2", "<=", "g", None),
        ("g", "none", None, None, None),
        ("h", None, None, None, "none"),
    }


def test_only_a_result_that_was_issued_or_seen_at_the_bedside_is_known_at_its_time(tmp_path):
    def result(code, category, **fields):
        fields |= {"code": concept(LOINC, code), "category": [concept("", category)]}
        return resource("Observation", effectiveDateTime="2020-03-04", **fields)

    issued = result("issued", "laboratory", issued="2020-03-06")
    export(tmp_path, issued, result("sampled", "laboratory"), result("pulse", "vital-signs"))
    assert rows(tmp_path, "observations", "code", "known") == {
        ("issued", "2020-03-06"),
        ("sampled", None),
        ("pulse", "2020-03-04"),
    }


def test_a_suspicion_is_no_diagnosis(tmp_path):
    statuses = ("confirmed", "differential", "provisional", "unconfirmed")
    export(
        tmp_path,
        *(
            resource("Condition", code=concept(SNOMED, s), verificationStatus=concept("", s))
            for s in statuses
        ),
    )
    expected = {("confirmed", None), *(("uncoded", status) for status in statuses[1:])}
    assert rows(tmp_path, "conditions", "code", "suspected") == expected


def test_r5_gives_the_rows_of_r4(tmp_path):
    period, drug = {"start": "2020-03-01", "end": "2020-03-05"}, concept(RXNORM, "1")
    visit = {
        "status": "completed",
        "class": [concept("http://terminology.hl7.org/CodeSystem/v3-ActCode", "IMP")],
        "actualPeriod": period,
        "admission": {"dischargeDisposition": concept("", "exp")},
        "diagnosis": [{"condition": [{"reference": {"reference": "Condition/x"}}]}],
    }
    export(
        tmp_path,
        resource("Encounter", id="r5", **visit),
        resource("Condition", encounter=None),
        resource("Procedure", occurrencePeriod=period),
        resource("Medication", id="m", ingredient=[{"item": {"concept": drug}}]),
        resource("MedicationRequest", medication={"concept": drug}),
        resource("MedicationRequest", medication={"reference": {"reference": "Medication/m"}}),
    )
    visits = rows(tmp_path, "visits", "class", "start", "end", "is_fatal")
    assert visits == {("IMP", "2020-03-01", "2020-03-05", True)}
    assert rows(tmp_path, "conditions", "encounter") == {("r5",)}
    assert rows(tmp_path, "procedures", "time") == {("2020-03-05",)}
    assert rows(tmp_path, "medications", "code") == {("1",)}


def test_an_indented_bundle_gives_its_resources_with_their_links(tmp_path):
    done = {"resourceType": "Procedure", "subject": {"reference": "urn:uuid:1"}}
    entries = [
        {"fullUrl": "urn:uuid:1", "resource": {"resourceType": "Patient", "id": "a"}},
        {"fullUrl": "urn:uuid:2", "resource": {"resourceType": "Patient"}},
        {"resource": done},
    ]
    bundle = {"entry": entries, "resourceType": "Bundle"}
    (tmp_path / "1.json").write_text(json.dumps(bundle, indent=2))
    assert rows(tmp_path, "subjects", "patient") == {("a",), ("2",)}
    assert rows(tmp_path, "procedures", "patient") == {("a",)}


def test_a_truncated_resource_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.ndjson").write_text('{"resourceType": "Patient"}\n{"resourceType": "Pat')
    with pytest.raises(DataError, match=r"a\.ndjson, line 2"):
        rows(tmp_path, "subjects", "patient")


@pytest.mark.slow
def test_what_was_withdrawn_or_is_part_of_a_stay_is_counted_as_filtered(tmp_path):
    def coded(kind, code, **fields):
        return resource(kind, code=concept(SNOMED, code), **fields)

    shot = {
        "patient": {"reference": "Patient/a"},
        "vaccineCode": concept("http://hl7.org/fhir/sid/cvx", "08"),
    }
    data = export(
        tmp_path / "data",
        resource("Patient", id="a", birthDate="1950-03", deceasedDateTime="2021-03-20"),
        stay("e", "2021-02-14T10:00:00+01:00", "2021-02-18T10:00:00+01:00"),
        stay("ward", "2021-02-15", "2021-02-16", partOf={"reference": "Encounter/e"}),
        stay("planned", "2021-06-01", "2021-06-02", "planned"),
        stay("open", "2021-03-01", "2021-03-05", "in-progress"),
        coded("Condition", "1", encounter={"reference": "Encounter/ward"}),
        coded("Condition", "2", verificationStatus=concept("", "entered-in-error")),
        coded("Procedure", "3", status="not-done"),
        coded("Observation", "4", status="cancelled"),
        resource("Immunization", status="completed", occurrenceDateTime="2021-02-15", **shot),
    )
    result = run("prepare", data, tmp_path / "out", "validation.thresholds.outcome_found.fail=1")
    assert result.tokens()["code"].to_list() == ["DX//SNOMED//1", "VACCINE//CVX//08"]
    assert result.labels()["event"].to_list() == [1]
    filtered = {
        name: t["set_aside"].get("filtered", 0) for name, t in result.summary["ledger"].items()
    }
    expected = {"visits": 2, "conditions": 1, "procedures": 1, "observations": 1}
    assert {name: count for name, count in filtered.items() if count} == expected


@pytest.mark.parametrize("name", ["Patient", "7f3a_Patient", "Patient.json", "1.Patient.jsonl"])
def test_resources_are_found_whatever_their_file_is_called(tmp_path, name):
    (tmp_path / name).write_text(json.dumps({"id": "a", "resourceType": "Patient"}))
    (tmp_path / "request.json").write_text('{\n  "url": "Patient"\n}')
    (tmp_path / "NOTES").write_bytes(b"caf\xe9")
    assert rows(tmp_path, "subjects", "patient") == {("a",)}


def test_a_blank_file_with_no_ending_is_no_export(tmp_path):
    (tmp_path / "DONE").write_text("\n")
    with pytest.raises(UsageError, match="holds no table"):
        rows(tmp_path, "subjects", "patient")


def test_a_procedure_under_way_is_not_known_sooner_than_it_will_be_once_done(tmp_path):
    begun = {"performedPeriod": {"start": "2020-03-04"}}
    export(
        tmp_path, *(resource("Procedure", status=s, **begun) for s in ("in-progress", "completed"))
    )
    expected = {("in-progress", None), ("completed", "2020-03-04")}
    assert rows(tmp_path, "procedures", "status", "time") == expected


@pytest.mark.slow
def test_unread_types_are_listed_and_only_a_stay_is_a_readmission(tmp_path):
    def visit(day, kind):
        return stay(day, f"2021-02-{day}", f"2021-02-{day}", **{"class": {"code": kind}})

    data = export(
        tmp_path / "data",
        resource("Claim"),
        resource("Patient", id="a", birthDate="1950-03-01"),
        *(visit("01", "IMP"), visit("05", "AMB"), visit("20", "IMP")),
        resource("Condition", code=concept(SNOMED, "1"), encounter={"reference": "Encounter/01"}),
    )
    (data / "2.ndjson").write_text(json.dumps(resource("Device")))
    result = run("prepare", data, tmp_path / "out", task="readmission")
    assert sorted(result.summary["unread_files"]) == [
        "1.ndjson.gz (claim)",
        "2.ndjson",
        "log.ndjson",
    ]
    assert result.labels().select("duration_days", "event").rows() == [(19, 1), (0, 0)]


@pytest.mark.slow
def test_the_mimic_demo_gives_the_landmarks_of_its_csv_files(public_data, tmp_path):
    data, out = public_data / "mimic-iv-demo-fhir", tmp_path / "out"
    only_stays = "source.visits.where.file={not: fhir/MimicEncounterED.ndjson.gz}"
    result = run("prepare", data, out, only_stays)
    ledger, labels = result.summary["ledger"], result.labels()
    assert (result.summary["subjects"], result.summary["deaths"]) == (100, 31)
    assert (ledger["visits"]["kept"], ledger["conditions"]["kept"]) == (275, 4506)
    assert all(t["read"] == t["kept"] + sum(t["set_aside"].values()) for t in ledger.values())
    assert (len(labels), labels["event"].sum()) == (260, 52)

    whole = run("prepare", data, out, task="readmission")
    events = whole.labels()["event"]
    assert whole.summary["ledger"]["visits"]["kept"] == 325
    assert (len(events), (events == 1).sum(), (events == 2).sum()) == (257, 50, 6)
