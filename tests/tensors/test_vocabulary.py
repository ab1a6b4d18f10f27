import hashlib
import json

import pytest

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.tensors.hierarchy import Hierarchy, Rule
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Scale, SubjectCounts, Vocabulary

CODES = (*SPECIAL_CODES, "dx/250.00", "lab/µmol")


def test_a_saved_vocabulary_loads_with_the_same_digest(tmp_path):
    vocabulary = Vocabulary(
        CODES,
        {"lab/µmol": (0.1, 2, 1e-17)},
        {"lab/µmol": Scale((0.1, 2.0), (-1.0, 1.0))},
        {"lab/µmol": "µmol/l"},
        {"note": ("clear",)},
        ("height",),
        subjects=SubjectCounts(codes={"dx/250.00": 3}),
    )
    vocabulary.save(tmp_path)
    loaded = Vocabulary.load(tmp_path)
    assert (loaded, loaded.digest, len(loaded)) == (vocabulary, vocabulary.digest, 7)


def test_the_digest_follows_ids_and_bins_but_not_the_order_bins_were_fitted_in():
    bins = {"a": (1.0,), "b": (2.0,)}
    digest = Vocabulary(CODES, bins).digest
    assert Vocabulary(CODES, dict(reversed(bins.items()))).digest == digest
    assert Vocabulary(CODES, {**bins, "b": (2.5,)}).digest != digest
    assert Vocabulary((*SPECIAL_CODES, CODES[6], CODES[5]), bins).digest != digest


@pytest.mark.parametrize("codes", [CODES[1:], (*CODES, CODES[5])])
def test_special_codes_come_first_and_no_code_twice(codes):
    with pytest.raises(ValueError, match="a vocabulary"):
        Vocabulary(codes)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "vocabulary.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UsageError, match="Upgrade"):
        Vocabulary.load(tmp_path)


@pytest.mark.parametrize("text", ['{"format_version": 1, "co', "[]", '{"format_version": 1}'])
def test_a_damaged_file_is_reported_as_such(tmp_path, text):
    (tmp_path / "vocabulary.json").write_text(text)
    with pytest.raises(DamagedOutputError):
        Vocabulary.load(tmp_path)


def test_a_format_1_vocabulary_keeps_its_digest_and_has_bins_only(tmp_path):
    contents = {"codes": list(CODES), "bins": {"a": [1.0]}}
    (tmp_path / "vocabulary.json").write_text(json.dumps({"format_version": 1, **contents}))
    Vocabulary.load(tmp_path).save(tmp_path)
    loaded = Vocabulary.load(tmp_path)
    assert loaded.bins_only and loaded.count_rare(11) is None
    assert loaded.digest == hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def test_a_format_2_vocabulary_keeps_its_digest_and_ranks_all_units_as_one(tmp_path):
    contents = {"codes": list(CODES), "bins": {}, "scales": {}, "units": {"a": "g"}}
    contents |= {"free_text": {}, "traits": [], "visit_kinds": []}
    (tmp_path / "vocabulary.json").write_text(json.dumps({"format_version": 2, **contents}))
    Vocabulary.load(tmp_path).save(tmp_path)
    loaded = Vocabulary.load(tmp_path)
    assert (loaded.bins_only, loaded.ranked_units, loaded.count_rare(11)) == (False, {}, None)
    assert loaded.digest == hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def test_the_bins_of_a_code_share_a_base_and_a_code_that_only_looks_binned_does_not():
    vocabulary = Vocabulary((*SPECIAL_CODES, "a//Q2", "b//Q1", "a//Q1", "a"), {"a": (1.0,)})
    assert vocabulary.base_codes[5:] == ("a", "b//Q1")
    assert vocabulary.base_ids.tolist() == [0, 1, 2, 3, 4, 5, 6, 5, 5]


def heart_failure(stand_ins=()):
    """428 and the chapter are there only as ancestors."""
    ancestors = {
        "DX//4280": ("DX//428", "CHAPTER"),
        "DX//4281": ("DX//428", "CHAPTER"),
        "DX//401": ("CHAPTER",),
        "DX//428": ("CHAPTER",),
    }
    hierarchy = Hierarchy(
        (Rule("DX//", 1, "icd"),), ancestors, ("DX//428", "CHAPTER"), stand_ins=stand_ins
    )
    codes = (*SPECIAL_CODES, "LAB//x//Q1", "LAB//x//Q2", *ancestors, "CHAPTER")
    return Vocabulary(codes, {"LAB//x": (1.0,)}, hierarchy=hierarchy)


def test_a_lineage_is_the_code_then_its_ancestors_then_padding(tmp_path):
    heart_failure().save(tmp_path)
    loaded = Vocabulary.load(tmp_path)
    assert loaded == heart_failure()
    named = [[loaded.base_codes[index] for index in row] for row in loaded.lineage[5:7]]
    assert named == [["LAB//x", "[PAD]", "[PAD]"], ["DX//4280", "DX//428", "CHAPTER"]]
    assert loaded.digest != Vocabulary(loaded.codes, loaded.bins).digest


@pytest.mark.parametrize(
    ("codes", "prefixes", "stand_ins", "expected"),
    [
        ((), ["DX//428"], (), ["DX//428"]),
        ((), ["DX//428"], ("DX//428",), ["DX//428"]),
        (["DX//4280", "DX//4281"], (), (), ["DX//428"]),
        (["DX//4280", "DX//4281"], (), ("DX//428",), ["DX//4280", "DX//4281"]),
        (["DX//4280", "DX//I10"], ["DX//40"], (), ["DX//4280", "DX//401"]),
        ((), ["DX//4"], (), ["CHAPTER"]),
        ((), ["DX//4"], ("CHAPTER",), ["DX//401", "DX//428"]),
        (["LAB//x"], (), (), ["LAB//x"]),
        (["DX//401"], (), ("DX//401",), None),
        (["DX//428"], (), (), None),
        (["DX//4289"], ["["], (), None),
    ],
)
def test_a_set_of_codes_is_covered_by_the_fewest_entries_that_hold_nothing_else(
    codes, prefixes, stand_ins, expected
):
    vocabulary = heart_failure(stand_ins)
    found = vocabulary.covering(codes, prefixes)
    assert (found and [vocabulary.base_codes[index] for index in found]) == expected
