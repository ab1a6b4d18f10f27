import json

import pytest

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary

CODES = (*SPECIAL_CODES, "dx/250.00", "lab/µmol")


def test_a_saved_vocabulary_loads_with_the_same_digest(tmp_path):
    vocabulary = Vocabulary(CODES, {"lab/µmol": (0.1, 2, 1e-17)})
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
