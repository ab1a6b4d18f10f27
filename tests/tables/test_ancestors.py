"""Codes have ancestors, and a rare or unseen code counts as the nearest that is known."""

import json
import shutil
import zipfile
from datetime import datetime

import polars as pl
import pytest

import ehrpipe
from ehrpipe.errors import UsageError
from ehrpipe.tables.ancestors import ancestors_by_rule, code_ids
from ehrpipe.tables.icd import GROUP, icd_ancestors
from ehrpipe.tensors.hierarchy import MAX_ANCESTORS, Rule
from ehrpipe.tensors.vocabulary import Vocabulary
from tests.deliveries import LINEAR, deliver, hospital
from tests.engine import Study, planned

ICD = "source.events.events.ancestors=icd"
TABLE = "source.events.events.ancestors={file: tree, code: child, ancestor: parent}"
FAMILY = 'source.events.events.code="DX//{code}"'


def study(folder, holders, *overrides, held_out=(), **tables):
    """`holders` gives the number of subjects in train with each code."""
    codes = [code for code, count in holders.items() for _ in range(count)]
    splits = ["train"] * len(codes) + ["held_out"] * len(held_out)
    rows = pl.DataFrame({"code": [*codes, *held_out], "split": splits}).with_row_index("id")
    rows = rows.with_columns(
        visit="id", birth=pl.lit("1950-01-01"), death=None, end=pl.lit("2020-01-05")
    ).with_columns(start="end")
    texts = dict.fromkeys(["subjects", "visits", "events", "splits"], rows.write_csv())
    fixed = ("vocabulary.min_subjects=11", "source.splits.file=splits", FAMILY)
    return Study(deliver(folder, **texts, **tables), *fixed, *overrides)


def entries(vocabulary, *codes):
    return [vocabulary.codes[i] for i in code_ids(pl.Series(codes), vocabulary)]


def lineage(vocabulary, code):
    row = vocabulary.lineage[vocabulary.base_codes.index(code)]
    return [vocabulary.base_codes[index] for index in row[1:] if index]


def groups(family, code):
    return [name.removeprefix(GROUP) for name in icd_ancestors(family, code) if GROUP in name]


@pytest.mark.parametrize(
    ("family", "code", "expected"),
    [
        ("DX//", "I50.33", ["42833", "4283", "428"]),
        ("DX//", "428.33", ["42833", "4283", "428"]),
        ("DX//ICD-10-CM//", "i5033", ["42833", "4283", "428"]),
        ("ICD10CM//", "E11", ["250"]),  # a category alone
        ("ICD10CM//", "F32", ["311"]),  # by its unspecified form, though most forms are 296
        ("DX//", "M54.50", ["7242", "724"]),  # newer than the GEMs
        ("DX//ICD9//", "E8801", ["E8801", "E880"]),  # a fall
        ("DX//ICD10//", "E8801", ["2734", "273"]),  # a deficiency
        ("DX//", "E8801", []),  # either
        ("DX//", "E88.01", ["2734", "273"]),
        ("DX//", "V5861", ["V5861", "V586", "V58"]),
        ("PR//ICD9//", "3521", []),
        ("DX//", "35.21", []),  # only a procedure has its dot there
        ("DX//", "44054006", []),
    ],
)
def test_an_icd_code_joins_the_groups_of_its_icd9_equivalent(family, code, expected):
    assert groups(family, code) == expected


@pytest.mark.parametrize(
    ("rule", "name", "expected"),
    [
        (Rule("RX//", 1, "atc"), "RX//A10BA02", ["RX//A10BA", "RX//A10B", "RX//A10", "RX//A"]),
        (Rule("RX//", 1, "atc"), "RX//aspirin", []),
        (Rule("P//", 1, "icd_procedures"), "P//35.21", ["P//35.2", "P//35"]),
        (Rule("P//", 1, "icd_procedures"), "P//0QBN0ZZ", ["P//0QBN", "P//0QB", "P//0Q"]),
        (Rule("", 0, "icd"), "LAB//50912", []),  # it only looks like 509.12
        (Rule("X_", 0, None, (1, 3, 9)), "X_abcd", ["X_abc", "X_a"]),
        (Rule("X//", 1, None, (3,)), "X//abcd//positive", []),
    ],
)
def test_a_rule_shortens_the_code_proper(rule, name, expected):
    assert ancestors_by_rule(name, rule) == expected


def test_an_ancestor_is_an_entry_if_eleven_subjects_of_train_have_its_descendants(tmp_path):
    holders = {"AA1": 11, "BB1": 6, "BB2": 5, "CC1": 5, "CC2": 5}
    rule = "source.events.events.ancestors.prefix_lengths=[2]"
    found = study(tmp_path, holders, rule, held_out=["CC3"] * 20)
    vocabulary = found.chain.vocabulary
    assert vocabulary.codes[5:] == ("DX//AA1", "DX//AA", "DX//BB")
    assert lineage(vocabulary, "DX//AA1") == ["DX//AA"]
    assert entries(vocabulary, "DX//AA9", "DX//BB1", "DX//CC1") == ["DX//AA", "DX//BB", "[UNK]"]
    assert vocabulary.rare_share == round(10 / 32, 2)
    assert found.checks["vocabulary_from_train"] == ("pass", 0, 3)
    assert found.checks["unknown_codes"][0] == "warn"


def test_a_subject_with_many_descendants_counts_once(tmp_path):
    events = "id,visit,code\n" + "\n".join(f"0,0,BB{n}" for n in range(30))
    data = study(tmp_path, {"AA1": 11}).chain.plan.request.data
    (data / "more.csv").write_text(events)
    block = "source.events.more={file: more, code: code, ancestors: {prefix_lengths: 2}}"
    assert study(tmp_path, {"AA1": 11}, block).chain.vocabulary.codes[5:] == ("DX//AA1",)


def test_the_other_revisions_code_gets_the_entry_that_training_had_for_it(tmp_path):
    holders = {"428.33": 11, "428.0": 11, "4019": 11}
    found = study(tmp_path / "9", holders, ICD, held_out=["I50.33"] * 9)
    nine = found.chain.vocabulary
    placed = entries(nine, "DX//I50.33", "DX//I10", "DX//I50.1", "DX//42833", "DX//K21.9")
    assert placed == ["DX//428.33", "DX//4019", "DX//428", "DX//428.33", "[UNK]"]
    assert found.checks["codes_by_ancestor"] == ("warn", 9, 42)
    assert nine.covering((), ["DX//428"]) == (nine.base_codes.index("DX//428"),)
    ten = study(tmp_path / "10", {"I50.33": 11, "I10": 11}, ICD).chain.vocabulary
    assert entries(ten, "DX//4019", "DX//428.33") == ["DX//I10", "DX//I50.33"]


def test_where_train_has_both_revisions_they_share_a_group(tmp_path):
    vocabulary = study(tmp_path, {"4019": 11, "I10": 11}, ICD).chain.vocabulary
    assert lineage(vocabulary, "DX//I10")[0] == lineage(vocabulary, "DX//4019")[0] == GROUP + "4019"
    both = vocabulary.covering(["DX//4019", "DX//I10"])
    assert len(both) == 1 and both != vocabulary.covering(["DX//I10"])


def test_ancestors_change_no_label_and_without_them_no_digest_changes(tmp_path):
    plain, rolled = (study(tmp_path, {"4019": 11, "4011": 1}, *rule) for rule in ((), [ICD]))
    assert plain.labels.equals(rolled.labels)
    assert plain.chain.vocabulary.hierarchy is None
    assert plain.chain.vocabulary.digest != rolled.chain.vocabulary.digest


PARENTS = "child,parent\na1,a\na2,a\na21,a2\nb1,b\na,top\nb,top\ntop,\nc1,c\nc,top"
CLOSURE = PARENTS + "\na1,top\na2,top\na21,a\na21,top\nb1,top\nc1,top\na,a"


@pytest.mark.parametrize("tree", [PARENTS, CLOSURE, PARENTS.replace("\n", "\nDX//")])
def test_a_table_may_list_parents_or_all_ancestors_and_places_codes_that_no_one_had(tmp_path, tree):
    if "DX//" in tree:
        tree = tree.replace(",a", ",DX//a").replace(",b", ",DX//b").replace(",t", ",DX//t")
        tree = tree.replace(",c", ",DX//c")
    study(tmp_path, {"a1": 11, "b1": 3}, TABLE, tree=tree).chain.vocabulary.save(tmp_path)
    vocabulary = Vocabulary.load(tmp_path)
    assert lineage(vocabulary, "DX//a1") == ["DX//a", "DX//top"]
    placed = entries(vocabulary, "DX//a21", "DX//b1", "DX//c1", "DX//d", "RX//a21")
    assert placed == ["DX//a", "DX//top", "DX//top", "[UNK]", "[UNK]"]


def test_a_long_or_circular_table_gives_a_short_lineage(tmp_path):
    chain = "\n".join(f"c{n},c{n + 1}" for n in range(20))
    found = study(tmp_path, {"c0": 11, "x": 11}, TABLE, tree=f"child,parent\n{chain}\nx,y\ny,x")
    assert lineage(found.chain.vocabulary, "DX//c0") == [f"DX//c{n + 1}" for n in range(8)]
    assert found.chain.vocabulary.lineage.shape[1] == 1 + MAX_ANCESTORS
    assert found.checks["vocabulary_from_train"][0] == "pass"


@pytest.mark.parametrize(
    ("tables", "setting", "message"),
    [
        ({}, TABLE, 'ancestors: the data holds no table "tree"'),
        ({"tree": "child,above\na1,a"}, TABLE, 'has no column "parent"'),
        ({"tree": "parent,child\na1,a"}, TABLE, "ancestor for none of this block's codes"),
        ({"tree": b""}, TABLE, "ancestor for none of this block's codes"),
        ({"tree": "child,parent\na1,a\nb,c,d"}, TABLE, "tree.csv, line 3: a cell is missing"),
        ({}, "source.events.events.ancestors=snomed", "is not one of: icd"),
        ({}, "source.events.events.ancestors={}", "give icd, atc"),
    ],
)
def test_ancestors_that_cannot_be_used_are_refused(tmp_path, tables, setting, message):
    with pytest.raises(UsageError, match=message):
        assert study(tmp_path, {"a1": 11}, setting, **tables).chain.vocabulary


def test_omops_concept_ancestor_gives_the_nearest_ancestor_first(tmp_path):
    tables = {
        "person": "person_id,year_of_birth,gender_concept_id\n1,1950,8507",
        "visit_occurrence": "person_id,visit_occurrence_id,visit_concept_id,visit_start_date,"
        "visit_end_date\n1,11,9201,2021-01-10,2021-01-15",
        "condition_occurrence": "person_id,condition_concept_id,condition_start_date\n"
        "1,3,2021-01-12",
        "CONCEPT_ANCESTOR": "ancestor_concept_id\tdescendant_concept_id\n1\t3\n2\t3\n3\t3\n1\t2"
        "\n1\t4\n2\t4",
    }
    for name, text in tables.items():
        (tmp_path / f"{name}.csv").write_text(text)
    settings = "preset=omop", "task=readmission", "splits={held_out: 0, tuning: 0}"
    vocabulary = Study(tmp_path, *settings).chain.vocabulary
    assert lineage(vocabulary, "DX//3") == ["DX//2", "DX//1"]
    assert entries(vocabulary, "DX//4", "RX//4") == ["DX//2", "[UNK]"]


def test_meds_parents_place_rare_codes_but_no_saved_vocabulary_names_those(tmp_path):
    codes = ["LAB//1"] * 60 + ["LAB//rare"]
    born = pl.DataFrame({"code": "MEDS_BIRTH", "time": [datetime(1950, 1, 1)] * 61})
    tested = pl.DataFrame({"code": codes, "time": datetime(2020, 1, 1)})
    parents = {"code": ["LAB//1", "LAB//rare", "X"], "parent_codes": [["L/1", None], ["L/1"], None]}
    for name, rows in {
        "data/train/0": pl.concat(rows.with_row_index("subject_id") for rows in (born, tested)),
        "metadata/codes": pl.DataFrame(parents),
    }.items():
        rows.write_parquet(tmp_path / f"{name}.parquet", mkdir=True)
    assert planned(tmp_path, "preset=meds").binding.unread == []
    vocabulary = Study(tmp_path, "preset=meds").chain.vocabulary
    assert entries(vocabulary, "LAB//rare") == lineage(vocabulary, "LAB//1") == ["L/1"]
    vocabulary.save(tmp_path)
    assert "rare" not in json.dumps(Vocabulary.load(tmp_path).hierarchy.document())
    assert not Vocabulary.load(tmp_path).delivered


@pytest.mark.slow
def test_a_zip_scores_codes_of_the_other_revision_and_of_its_table_as_their_kin(tmp_path):
    data, new = hospital(tmp_path / "data", subjects=400), tmp_path / "new"
    events = (data / "events.csv").read_text().replace("s0,SICK", "s0,428.99")
    events = events.replace("s0,WELL", "s0,428.99")
    (data / "events.csv").write_text(events.replace("SICK", "428.0").replace("WELL", "well"))
    shutil.copytree(data, new)
    (new / "events.csv").write_text(events.replace("SICK", "I50.9").replace("WELL", "fine"))
    (data / "tree.csv").write_text("code,ancestor\nfine,well\nwell,any")
    both = "source.events.events.ancestors={system: icd, file: tree}"
    ehrpipe.run(data, tmp_path / "out", settings=[*LINEAR, both, "vocabulary.min_subjects=11"])
    ehrpipe.export_model(tmp_path / "out", tmp_path / "model.zip")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert not any(b"428.99" in archive.read(name) for name in archive.namelist())
    before, after = (ehrpipe.predict(rows, tmp_path / "model.zip") for rows in (data, new))
    assert after["risk_365d"].to_list() == before["risk_365d"].to_list()
    assert after["risk_365d"].max() > 2 * after["risk_365d"].min()
