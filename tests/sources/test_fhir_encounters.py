"""When a FHIR encounter ends, what it holds, and whether it ends in death."""

from tests.sources.test_fhir import SNOMED, concept, export, resource, rows, stay


def of_class(code):
    return {"class": {"code": code}}


def test_a_finished_encounter_ends_when_the_data_says(tmp_path):
    ten, three_days = "2020-03-01T10:00:00Z", {"length": {"value": 3, "code": "d"}}
    export(
        tmp_path,
        stay("months", "2020-03", "2020-04"),
        stay("years", "2019", "2020"),
        stay("emergency", ten, None, **of_class("EMER")),
        stay("some day", "2020-02", None, **of_class("AMB")),
        stay("measured", ten, None, **of_class("IMP"), **three_days),
        stay("unknown", ten, None, **of_class("IMP")),
    )
    assert rows(tmp_path, "visits", "encounter", "start", "end") == {
        ("months", "2020-03-01", "2020-04-30"),
        ("years", "2019-01-01", "2020-12-31"),
        ("emergency", ten, "2020-03-01"),
        ("some day", "2020-02-01", "2020-02-29"),
        ("measured", ten, "2020-03-04"),
        ("unknown", ten, None),
    }


def test_a_part_joins_its_whole_only_if_it_ends_during_it(tmp_path):
    def part(name, start, end, whole="stay", **fields):
        return stay(name, start, end, partOf={"reference": f"Encounter/{whole}"}, **fields)

    joined = [
        part("ward", "2020-03-11", "2020-03-15"),
        part("bed", "2020-03-12", "2020-03-13", whole="ward"),
        part("arrival", "2020-03-09", "2020-03-10"),
        part("last day", "2020-03-19", "2020-03-20"),
        part("other clock", "2020-03-19", "2020-03-20T13:00:00+02:00"),
        part("undated", None, None),
    ]
    apart = [
        part("an hour later", "2020-03-19", "2020-03-20T13:00:00Z"),
        part("under way", "2020-03-19", "2020-03-20", status="in-progress"),
        part("long before", "2020-01-01", "2020-01-02"),
        part("admission", "2020-05-01", "2020-05-09", whole="series", **of_class("IMP")),
        part("own part", "2020-05-01", "2020-05-09", whole="own part"),
    ]
    wholes = [
        stay("stay", "2020-03-10", "2020-03-20T12:00:00Z"),
        stay("series", "2020-01-01", "2020-12-31", **of_class("AMB")),
    ]
    export(tmp_path, *joined, *apart, *wholes)
    found = rows(tmp_path, "visits", "encounter", "is_part")
    assert {name for name, is_part in found if is_part} == {one["id"] for one in joined}


def test_a_disposition_tells_of_a_death_in_any_usual_coding(tmp_path):
    nubc = "https://www.nubc.org/CodeSystem/PatDischargeStatus"
    fatal = [
        concept("http://terminology.hl7.org/CodeSystem/discharge-disposition", "exp"),
        concept(nubc, "20"),
        concept(SNOMED, "371828006"),
        concept("local", "DIED"),
        {"coding": [{"code": "7", "display": "Expired in a medical facility"}]},
        {"text": "Deceased"},
    ]
    others = [concept("local", "20"), concept(nubc, "01"), concept("local", "expert"), None]

    def ended(name, disposition, status="finished"):
        return stay(name, None, None, status, hospitalization={"dischargeDisposition": disposition})

    export(
        tmp_path,
        *(ended(str(number), one) for number, one in enumerate(fatal + others)),
        ended("mistake", fatal[0], "entered-in-error"),
    )
    found = rows(tmp_path, "visits", "encounter", "is_fatal")
    assert {name for name, is_fatal in found if is_fatal} == set(map(str, range(len(fatal))))


def test_an_encounter_has_the_diagnoses_that_it_names_once_they_are_recorded(tmp_path):
    def coded(kind, name, **fields):
        return resource(kind, id=name, code=concept(SNOMED, name), **{"encounter": None} | fields)

    names = [f"Condition/{name}" for name in ("bare", "march", "of may")] + ["Procedure/bare"]
    naming = {"diagnosis": [{"condition": {"reference": name}} for name in names]}
    export(
        tmp_path,
        stay("january", "2020-01-01", "2020-01-05", **naming),
        stay("may", "2020-05-01", "2020-05-05", contained=[coded("Condition", "held")], **naming),
        stay("another's", "2020-06-01", "2020-06-05", subject={"reference": "Patient/b"}, **naming),
        coded("Condition", "bare"),
        coded("Condition", "march", recordedDate="2020-03-01"),
        coded("Condition", "of may", encounter={"reference": "Encounter/may"}),
        coded("Condition", "unnamed"),
        coded("Procedure", "bare"),
    )
    assert rows(tmp_path, "conditions", "code", "encounter", "time") == {
        ("bare", "january", None),
        ("bare", "may", None),
        ("march", None, "2020-03-01"),
        ("march", "may", None),
        ("of may", "may", None),
        ("held", "may", None),
        ("unnamed", None, None),
    }
    assert rows(tmp_path, "procedures", "encounter") == {("january",)}
