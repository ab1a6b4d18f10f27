"""A query or filter that lists patients stays at home, and is never dropped in silence."""

import pytest

from ehrpipe.config.layers import override_layer
from ehrpipe.errors import UsageError
from ehrpipe.registry.withheld_ids import query_lists_patients, restore, withheld_keys, withhold


@pytest.mark.parametrize(
    ("lists", "rest"),
    [
        (True, "WHERE who NOT IN ('a', 'b')"),
        (True, "WHERE kind = 'x' AND 7 <> CAST(t.\"Who\" AS INT)"),
        (True, "WHERE lower(who) IS DISTINCT FROM 'a'"),
        (True, "WHERE NOT list_contains(['a', 'b'], who)"),
        (True, "WHERE who NOT IN (SELECT 'a' UNION SELECT 'b')"),
        (True, "ANTI JOIN (VALUES ('a'), ('b')) AS gone(x) ON x = who"),
        (True, "ANTI JOIN (SELECT 'a' AS who) USING (who)"),
        (True, "ANTI JOIN (SELECT unnest([3, 4]) AS who) USING (who)"),
        (False, "JOIN (SELECT 'V' || who AS visit, substr(who, 1, 5) AS who FROM u) USING (who)"),
        (True, "WHERE mrn != 17"),
        (True, "WHERE fallnr NOT IN ('X123456')"),
        (True, "WHERE who IN (SELECT nr AS who FROM u WHERE nr <> 3)"),
        (True, "JOIN (SELECT CAST(pid AS TEXT) AS who FROM u WHERE pid <> 'p7') USING (who)"),
        (True, "JOIN (SELECT trim(pid) who FROM u WHERE pid NOT IN (12, 7)) USING (who)"),
        (True, "WHERE full_name <> 'Jo Doe'"),
        (True, "WHERE who NOT LIKE 'A123456%'"),
        (False, "WHERE kind IN ('inpatient', 'emergency') AND age >= 18"),
        (False, "WHERE test IN (50912, 50971) OR unit_concept_id = 8840123"),
        (False, "JOIN u ON t.who = u.who WHERE u.flag = 1"),
        (False, "WHERE who NOT IN (SELECT who FROM opted_out WHERE active = 1)"),
        (False, "WHERE who NOT LIKE 'TEST%' AND who <> '' AND seen = '2020-01-01'"),
        (False, "QUALIFY row_number() OVER (PARTITION BY who ORDER BY seen) = 1"),
    ],
)
def test_a_query_lists_patients_if_it_spells_out_ids(lists, rest):
    query = f"SELECT who, 'DX' AS kind, 1 AS n FROM t {rest}"
    assert query_lists_patients(query, {"who"}, {"test"}) == lists


def shared(**subjects):
    table = {"file": [], "query": None, "where": {}} | subjects
    settings = {"preset": None, "source": {"subject_id": ["Who"], "subjects": table}}
    withhold(settings)
    return settings


def test_a_harmless_query_travels_without_its_comments():
    settings = shared(query="SELECT '--' AS a /* not Smith */ FROM t -- nor 007")
    assert settings["source"]["subjects"]["query"].split() == [
        *("SELECT", "'--'", "AS", "a", "FROM", "t")
    ]
    assert list(withheld_keys(settings)) == []


@pytest.mark.parametrize("column", ["who", "MRN"])
def test_a_filter_on_ids_must_be_given_again_and_the_other_filters_stay(column):
    adults = {"is": ["adult"], "not": []}
    settings = shared(where={column: {"is": [], "not": ["007"]}, "group": adults})
    assert "007" not in str(settings)
    with pytest.raises(UsageError, match=r"source\.subjects\.where"):
        restore(settings, [override_layer(["source.encoding=utf-8"])])
    restore(settings, [override_layer(["source.subjects.where={}"])])
    assert settings["source"]["subjects"]["where"] == {"group": adults}


def test_a_file_can_stand_in_for_a_withheld_query():
    settings = shared(query="SELECT * FROM t WHERE who <> '007'")
    assert "007" not in str(settings)
    restore(settings, [override_layer(["source.subjects.file=people"])])
    assert settings["source"]["subjects"] == {"file": "people", "query": None, "where": {}}
