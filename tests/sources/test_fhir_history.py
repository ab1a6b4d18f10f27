"""FHIR resources that change others: versions, deletions and merged patients."""

import json

import pytest

from ehrpipe.errors import DataError
from tests.deliveries import outcomes, run, visit_codes
from tests.sources.connected import query
from tests.sources.test_fhir import SNOMED, concept, export, resource, rows, stay

ICD = "http://hl7.org/fhir/sid/icd-10-cm"
MARCH, APRIL, MAY = (f"2021-0{month}-01T00:00:00Z" for month in (3, 4, 5))


def deletion(*urls, **fields):
    entries = [{"request": {"method": "DELETE", "url": url}} for url in urls]
    return {"resourceType": "Bundle", "type": "transaction", "entry": entries, **fields}


def patient(name, *links, **fields):
    links = [{"type": kind, "other": {"reference": f"Patient/{other}"}} for kind, other in links]
    return {"resourceType": "Patient", "id": name, "link": links, **fields}


def meta(version=None, updated=None):
    return {"meta": {"versionId": version, "lastUpdated": updated}}


VERSIONS = {  # the older, and the newer
    "by time": (meta("b", MARCH), meta("a", APRIL)),
    "by instant": (meta(None, "2021-03-01T10:00:00+02:00"), meta(None, "2021-03-01T09:00:00Z")),
    "by number": (meta("9"), meta("10")),
    "by number where a time is missing": (meta("1", MARCH), meta("2")),
    "an error is final": ({"status": "final"}, {"status": "entered-in-error"}),
    "a final result follows a preliminary": ({"status": "preliminary"}, {"status": "final"}),
}


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_every_line_of_a_resource_stands_for_its_newest_version(tmp_path, order):
    for name, age in zip("ab", order, strict=True):
        lines = (resource("Basic", id=rule, age=age, **two[age]) for rule, two in VERSIONS.items())
        (tmp_path / f"{name}.ndjson").write_text("\n".join(map(json.dumps, lines)))
    found = query(tmp_path, "SELECT resource->>'id' AS id, resource->>'age' AS age FROM Basic")
    assert sorted(found.rows()) == sorted([(rule, "1") for rule in VERSIONS] * 2)


def test_a_deletion_holds_unless_the_resource_is_known_to_be_newer(tmp_path):
    dated = {"older": MARCH, "made-again": MAY, "undated": None, "any": MAY, "other": MARCH}
    export(
        tmp_path,
        deletion("Basic/older", "Basic/made-again", "Basic/undated", timestamp=APRIL),
        deletion("https://h/r4/Basic/any/_history/2", "Device/other", "Basic/never-delivered"),
        *(resource("Basic", id=name, **meta(None, time)) for name, time in dated.items()),
    )
    found = query(tmp_path, "SELECT resource->>'id' AS id, resource->>'status' AS s FROM Basic")
    withdrawn = dict.fromkeys(["older", "undated", "any"], "entered-in-error")
    assert dict(found.rows()) == withdrawn | {"made-again": None, "other": None}


def test_a_deletion_by_a_search_is_refused(tmp_path):
    export(tmp_path, patient("a"), deletion("Patient?identifier=123"))
    with pytest.raises(DataError, match="line 2: a Bundle deletes by a search"):
        rows(tmp_path, "subjects", "patient")


def test_the_records_of_merged_patients_belong_to_the_last_in_their_chain(tmp_path):
    owners = {"a": "c", "b": "c", "c": "c", "gone": "c", "p": "p", "q": "p", "s": "s"}
    export(
        tmp_path,
        patient("a", ("replaced-by", "b"), birthDate="1951-01-01", deceasedDateTime="2021-06-01"),
        patient("b", ("replaced-by", "c")),
        patient("c", ("replaces", "gone"), birthDate="1950-01-01", deceasedDateTime=None),
        patient("p", ("replaced-by", "q")),
        patient("q", ("replaced-by", "p")),
        patient("s", ("seealso", "c")),
        *(
            {"resourceType": kind, field: {"reference": f"Patient/{name}"}, "status": name}
            for kind, field in {"Procedure": "subject", "Immunization": "patient"}.items()
            for name in owners
        ),
    )
    assert rows(tmp_path, "subjects", "patient", "birth", "death") == {
        ("c", "1950-01-01", "2021-06-01"),
        ("c", "1950-01-01", None),
        ("p", None, None),
        ("s", None, None),
    }
    for block in ("procedures", "immunizations"):
        assert rows(tmp_path, block, "status", "patient") == set(owners.items())


@pytest.mark.slow
def test_an_export_with_a_history_gives_its_present_labels_and_counts_every_line(tmp_path):
    def link(kind, name):
        return {"reference": f"{kind}/{name}"}

    def inpatient(name, who, start, end, **fields):
        fields |= {"subject": link("Patient", who), "class": {"code": "IMP"}}
        return stay(name, start, end, **fields)

    def coded(kind, name, **fields):
        return resource(kind, **{"id": name, "code": concept(SNOMED, name)} | fields)

    born = {"birthDate": "1950"}
    died = {"hospitalization": {"dischargeDisposition": concept("", "exp")}}
    twice = {"coding": [{"system": SNOMED, "code": "hf"}, {"system": ICD, "code": "I50.9"}]}
    data = export(
        tmp_path / "data",
        patient("a", ("replaced-by", "b"), **born),
        patient("b", deceasedDateTime="2021", **born),
        patient("dead", **born),
        patient("deleted", **born),
        inpatient("e", "a", "2021-01-01", "2021-01-05"),
        inpatient("endless", "b", "2021-02-01", None),
        inpatient("fatal", "dead", "2022-02-01", "2022-02-03", **died),
        inpatient("orphan", "deleted", "2021-01-01", "2021-01-05"),
        inpatient("deleted", "b", "2021-08-01", "2021-08-05"),
        *(coded("Condition", name) for name in ("deleted", "kept")),
        coded("Condition", "corrected", **meta("1")),
        coded("Condition", "corrected", code=concept(SNOMED, "right"), **meta("2")),
        coded("Condition", "guess", verificationStatus=concept("", "differential")),
        coded("Condition", "hf", code=twice, encounter=None, recordedDate="2021-03-06"),
        coded("Observation", "own", encounter=link("Encounter", "endless"), issued="2021-02-01"),
        coded("Observation", "late", effectiveDateTime="2021-01-05T20:00:00Z"),
        deletion("Condition/deleted", "Patient/deleted", "Encounter/deleted"),
    )
    result = run("prepare", data, tmp_path / "out", "task.outcome={prefixes: DX//ICD-10-CM//I50}")
    assert [sorted(codes) for codes in visit_codes(result)] == [
        ["DX//SNOMED//kept", "DX//SNOMED//right", "SUSPECTED//SNOMED//guess"],
        ["LAB//SNOMED//late"],
        ["LAB//SNOMED//own"],
        ["DX//SNOMED//hf"],
        ["[EMPTY]"],
    ]
    assert outcomes(result) == [("b", "2021-01-05", 60, 1)]
    assert result.summary["deaths"] == 2
    ledger = {name: (t["kept"], t["set_aside"]) for name, t in result.summary["ledger"].items()}
    assert ledger["subjects"] == (2, {"filtered": 1, "duplicate": 1})
    assert ledger["visits"] == (2, {"filtered": 2, "open_visit": 1})
    assert ledger["conditions"] == (5, {"filtered": 1, "duplicate": 1})
