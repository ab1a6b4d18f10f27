"""A model's zip gives the folder's risks, tells nothing of patients, and is trusted in nothing."""

import json
import shutil
import zipfile

import pytest

import ehrpipe
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.model import archive
from ehrpipe.registry.model_copy import take_model
from ehrpipe.tensors.vocabulary import SPECIAL_CODES
from tests.deliveries import MAPPING, deliver
from tests.sharing.conftest import LINEAR


def contents(path):
    with zipfile.ZipFile(path) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def repack(path, change, compression=zipfile.ZIP_DEFLATED):
    files = contents(path)
    with zipfile.ZipFile(path, "w", compression) as packed:
        for name, content in change(files).items():
            packed.writestr(name, content)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"weights.safetensors") + 24] ^= 1
    path.write_bytes(data)


def newer(files):
    manifest = json.loads(files[archive.MANIFEST]) | {"format_version": 99}
    return files | {archive.MANIFEST: json.dumps(manifest)}


def repacked(change, *compression):
    return lambda path: repack(path, change, *compression)


def with_file(name, content):
    return repacked(lambda files: files | {name: content})


@pytest.fixture
def tiny_zip(tmp_path):
    for name in ("model", "opened"):
        (tmp_path / name).mkdir()
    (tmp_path / "model" / "weights.safetensors").write_bytes(bytes(range(256)))
    archive.write_archive(tmp_path / "model", {"a": 1}, tmp_path / "m.zip", 0o600)
    return tmp_path / "m.zip"


@pytest.mark.parametrize(
    ("harm", "error", "words"),
    [
        (lambda path: path.write_bytes(b""), DamagedOutputError, "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), DamagedOutputError, "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[40:]), DamagedOutputError, "is damaged"),
        (flip_a_byte, DamagedOutputError, "is damaged"),
        (with_file("weights.safetensors", bytes(256)), DamagedOutputError, "is damaged"),
        (with_file("../outside.json", "{}"), DamagedOutputError, "is damaged"),
        (with_file(archive.MANIFEST, "[" * 100_000), DamagedOutputError, "is damaged"),
        (repacked(dict, zipfile.ZIP_BZIP2), DamagedOutputError, "is damaged"),
        (repacked(lambda files: {"visits.csv": "id"}), UsageError, "holds no model"),
        (repacked(newer), UsageError, "format 99.*Upgrade"),
        (with_file("large.safetensors", bytes(2**21)), UsageError, "too large"),
        (repacked(lambda _: {f"{n}.json": "" for n in range(1001)}), UsageError, "1,000 files"),
    ],
)
def test_a_damaged_oversized_or_newer_zip_is_refused(tiny_zip, monkeypatch, harm, error, words):
    monkeypatch.setattr(archive, "MAX_BYTES", 2**20)
    harm(tiny_zip)
    with pytest.raises(error, match=words):
        archive.unpack_archive(tiny_zip, tiny_zip.with_name("opened"))
    assert {path.name for path in tiny_zip.parent.iterdir()} == {"model", "opened", "m.zip"}


def test_a_listed_name_that_leads_out_of_the_folder_is_refused(tiny_zip, monkeypatch):
    folder, outside = tiny_zip.with_name("model"), tiny_zip.with_name("outside.json")
    outside.write_text("{}")
    monkeypatch.setattr(archive, "list_files", lambda _: {"../outside.json": ""})
    archive.write_archive(folder, {}, tiny_zip, 0o600)
    outside.unlink()
    with pytest.raises(DamagedOutputError):
        archive.unpack_archive(tiny_zip, tiny_zip.with_name("opened"))
    assert not outside.exists()


def test_only_a_models_zip_is_replaced(tiny_zip):
    archive.refuse_unwritable(tiny_zip)
    repack(tiny_zip, lambda _: {"thesis.txt": "mine"})
    with pytest.raises(UsageError, match="will not be replaced"):
        archive.refuse_unwritable(tiny_zip)


@pytest.mark.slow
def test_a_zip_gives_the_scores_of_its_folder(simulated, out, model_zip, tmp_path):
    copy = shutil.copy(model_zip, tmp_path)
    model = ehrpipe.load_model(copy)
    ehrpipe.export_model(out, copy)
    assert contents(copy) == contents(model_zip)
    (tmp_path / "model.zip").unlink()
    assert model.predict(simulated).equals(ehrpipe.predict(simulated, out))


@pytest.mark.slow
def test_a_zip_names_no_cluster_and_no_file_outside_the_delivery(model_zip, tmp_path):
    for name in ("theirs", "ours"):
        (tmp_path / name).mkdir()
    facts = archive.unpack_archive(model_zip, tmp_path / "theirs")
    setup = json.loads((tmp_path / "theirs" / "frozen.json").read_text())
    setup["settings"]["execution"] = {"dask_address": "tcp://127.0.0.1:1"}
    setup["settings"]["source"]["subjects"]["file"] = [str(tmp_path / "private.csv")]
    setup["settings"]["validation"]["expectations"] = [{"table": "subjects"}]
    (tmp_path / "theirs" / "frozen.json").write_text(json.dumps(setup))
    archive.write_archive(tmp_path / "theirs", facts, tmp_path / "m.zip", 0o600)
    settings = take_model(tmp_path / "m.zip", None, tmp_path / "ours").settings
    assert "execution" not in settings and settings["source"]["subjects"]["file"] == ["private.csv"]
    assert not settings["validation"]["expectations"]


def private_clinic(folder):
    """One subject has a rare code and the only result of a test. Others are filtered by ID."""
    ids = [f"MRN{n:05d}" for n in range(40)]
    mapping = MAPPING.replace("file: subjects,", "file: subjects, where: {ID: {not: MRN00039}},")
    mapping = mapping.replace("vocabulary: {min_subjects: 1}\n", "")
    mapping = mapping.replace("file: visits", f"file: '{folder / 'visits.csv'}'")
    query = "SELECT * FROM events WHERE id <> 'MRN00037'"
    mapping = mapping.replace("file: events", f'query: "{query}"')
    mapping += """  expectations:
    - {table: subjects, type: expect_column_values_to_not_be_in_set,
       kwargs: {column: sex, value_set: [MRN00038]}}
splits: {tuning: 0, held_out: 0}
"""
    tables = {
        "subjects": ["id,birth,death"]
        + [f"{id},1950-01-01,{'2020-06-01' * (n % 3 == 0)}" for n, id in enumerate(ids)],
        "visits": ["id,visit,start,end", *(f"{id},v{id},2020-01-01,2020-01-05" for id in ids)],
        "events": ["id,visit,code,value,unit", *(f"{id},v{id},COMMON,1,mg" for id in ids)]
        + [f"{ids[0]},v{ids[0]},{row}" for row in ("RARE,,", "LEAD,73.21,", "COMMON,1,smith")],
    }
    return deliver(folder, mapping, **{name: "\n".join(rows) for name, rows in tables.items()})


@pytest.mark.slow
def test_a_zip_holds_no_id_no_path_and_nothing_that_few_subjects_have(tmp_path, caplog):
    data, out, to = private_clinic(tmp_path / "data"), tmp_path / "out", tmp_path / "m.zip"
    ehrpipe.run(data, out, settings=LINEAR)
    model = ehrpipe.export_model(out, to)
    everything = b"".join(contents(to).values())
    private = (b"MRN0", tmp_path.name.encode(), b"smith", b"RARE", b"LEAD", b"73.21")
    assert [word for word in private if word in everything] == []
    assert json.loads(contents(to)["vocabulary.json"])["subjects"] is None
    assert "single someone out" not in caplog.text and "subjects.where lists" in caplog.text
    assert "39 to train, fewer than 11 to tune" in model.card

    scores = model.predict(data)
    assert scores.equals(ehrpipe.predict(data, out)) and "MRN00039" not in scores["subject_id"]
    (data / "ehrpipe.yaml").unlink()
    with pytest.raises(UsageError, match=r"source\.subjects\.where: this listed patients"):
        model.predict(data)


@pytest.mark.slow
def test_a_model_with_rare_entries_is_written_only_if_that_is_allowed(tmp_path, caplog):
    data, out, to = private_clinic(tmp_path / "data"), tmp_path / "out", tmp_path / "m.zip"
    ehrpipe.run(data, out, settings=LINEAR | {"vocabulary.min_subjects": 1})
    with pytest.raises(UsageError, match="--allow-rare"):
        ehrpipe.export_model(out, to)
    assert not to.exists()
    model = ehrpipe.export_model(out, to, allow_rare=True)
    rare = {"codes": 2, "traits": 0, "visit_kinds": 0, "bins": 2, "scales": 3}
    assert model.summary["privacy"]["rare"] == rare and "single someone out" in caplog.text
    for source in (out, to):
        with pytest.raises(UsageError, match="--allow-rare"):
            ehrpipe.recalibrate(data, source, tmp_path / "local.zip")


def test_a_handful_of_subjects_keep_their_codes(tmp_path):
    mapping = MAPPING.replace("vocabulary: {min_subjects: 1}", "splits: {tuning: 0, held_out: 0}")
    tokens = ehrpipe.validate(deliver(tmp_path / "data", mapping), tmp_path / "out").tokens()
    assert tokens.select("code", "code_id").rows() == [("X", len(SPECIAL_CODES))]
