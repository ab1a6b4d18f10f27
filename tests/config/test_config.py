import pytest

from ehrpipe.config.convert import from_tree, to_tree
from ehrpipe.config.layers import (
    PRESETS,
    Layer,
    combine,
    file_layer,
    override_layer,
    preset_layer,
    task_layer,
)
from ehrpipe.config.settings import Config
from ehrpipe.config.yamltext import parse_config
from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request
from ehrpipe.errors import UsageError
from tests.deliveries import MAPPING, deliver
from tests.engine import planned

ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 25)
)


def test_scalars_stay_as_written():
    assert parse_config(b"a: [0010, 250.00, NO, 2020-01-01, 'null', null]", "f") == {
        "a": ["0010", "250.00", "NO", "2020-01-01", "null", None]
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: 1\na: 2", 'f, line 2: "a" is given twice'),
        ("a: [1\nb: 2", "f, line 2: not valid YAML"),
        ("- a", "expected `key: value` lines"),
        ("a: " + "[" * 5000, "limit of 32 levels"),
        ("a: &a [*a]", "limit of 32 levels"),
        (ALIASES, "limit of 200,000 values"),
        ("a: " + "x" * 10**6, "limit of 1,000,000 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_faulty_yaml_is_refused_by_place(text, expected):
    with pytest.raises(UsageError, match=expected):
        parse_config(text.encode(), "f")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("training.epoch=3", '--set, training.epoch: unknown key. Did you mean "epochs"'),
        ("training.epochs=many", 'training.epochs: expected a whole number, not "many"'),
        ("training.epochs=0", "--set, training.epochs: must be at least 1"),
        ("training.epochs", "write key=value"),
        ("model.pooling=sum", "is not one of: mean"),
        ("model=3", "model: expected `key: value` pairs"),
        ("validation.max_faulty_share=nan", "expected a number"),
        ("validation.thresholds.paddin.warn=1", 'no such check. Did you mean "padding"'),
        ("validation.thresholds.mask_sum.fail=1", "no threshold to change"),
        ("source.follow_up_ends=31.12.2020", "Write it as YYYY-MM-DD"),
        ("source.events.visits={file: x, code: y}", "cannot name a block"),
        ("source.time_format=DD/MM/YYYY", "is no format"),
        ("source.timeout_minutes=0", "source.timeout_minutes: must be above 0"),
        ("output.keep_issued_days=0", "output.keep_issued_days: must be above 0"),
        ("preset=mimic4", 'Did you mean "mimic-iv"'),
        ("task=readmision", 'Did you mean "readmission"'),
    ],
)
def test_a_faulty_setting_is_refused_with_its_place_and_remedy(tmp_path, override, expected):
    with pytest.raises(UsageError, match=expected):
        planned(deliver(tmp_path), override)


def test_a_gap_that_outlasts_follow_up_is_refused(tmp_path):
    short = "source.follow_up_ends={days_after_landmark: 10}"
    with pytest.raises(UsageError, match="gap_days: covers all the 10 days"):
        planned(deliver(tmp_path), short, "task.gap_days=20")


def test_the_limits_of_a_read_are_not_stored(tmp_path):
    source = planned(deliver(tmp_path), "source.timeout_minutes=5").config.source
    assert source.timeout_minutes == 5
    assert to_tree(source) == to_tree(planned(tmp_path).config.source)


def test_an_error_names_the_file_that_gave_the_key(tmp_path):
    with pytest.raises(UsageError, match=r'ehrpipe.yaml, modle: unknown key. Did you mean "model"'):
        planned(deliver(tmp_path, MAPPING + "modle: {}"), "training.epochs=1")


@pytest.mark.parametrize("preset", PRESETS)
def test_a_stored_config_reads_back_the_same(preset):
    config = combine([preset_layer(preset), task_layer("readmission")])
    assert from_tree(Config, to_tree(config), str) == config


@pytest.mark.parametrize("length", [20_000, 1_000_000, 1_000_000_000])
def test_a_window_has_a_limit(simulated, length):
    with pytest.raises(UsageError, match=r"--set, model\.max_length: .* 16,384"):
        make_plan(Request(simulated, overrides=(f"model.max_length={length}",)))


def test_a_stored_config_with_a_longer_window_still_opens():
    stored = Layer("run 000001", {"model": {"max_length": 20_000}})
    assert (
        combine([preset_layer("omop"), task_layer("mortality"), stored]).model.max_length == 20_000
    )


def test_a_config_adjusts_a_detected_preset(simulated, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "source: {events: {procedures: null}, follow_up_ends: 2300-01-01}"
    )
    config = make_plan(Request(simulated, config=tmp_path / "c.yaml")).config
    assert config.preset == "mimic-iv"
    assert list(config.source.events)[:3] == ["diagnoses", "prescriptions", "labs"]
    assert config.source.follow_up_ends.rule == "date"


def test_a_named_task_replaces_the_configs_and_set_adjusts_it(tmp_path):
    deliver(tmp_path, MAPPING + "task: {outcome: {codes: X}, gap_days: 3}")
    assert planned(tmp_path).config.task.name == "custom"
    request = Request(tmp_path, task="readmission", overrides=("task.horizons_days=[7, 14]",))
    task = make_plan(request).config.task
    assert (task.outcome.event, task.gap_days, task.horizons_days) == ("next_visit", 0, (7, 14))


@pytest.mark.parametrize("name", ["death", "time", "outcome", "first", "query", "events", "where"])
def test_a_block_that_is_named_like_a_setting_is_adjusted_like_any_other(tmp_path, name):
    deliver(
        tmp_path, MAPPING.replace("    events: {", f"    at: {{file: a, code: A}}\n    {name}: {{")
    )
    override = override_layer([f"source.events.{name}.query=SELECT 1"])
    layers = [file_layer(tmp_path / "ehrpipe.yaml"), task_layer("mortality"), override]
    events = combine(layers).source.events
    assert list(events) == ["at", name]
    assert (events[name].query, events[name].file, events[name].code) == ("SELECT 1", (), ("code",))
