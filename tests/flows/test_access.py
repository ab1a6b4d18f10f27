"""What a Prefect server is given depends on whether it is ehrpipe's own."""

import pickle

import pytest
from ehrpipe.flows import hosting, serve, tasks
from prefect.settings import temporary_settings

from ehrpipe.errors import DataError


@pytest.fixture(autouse=True)
def home(tmp_path):
    settings = {"home": tmp_path, "api.url": "http://127.0.0.1:4200/api", "api.auth_string": None}
    with temporary_settings(settings):
        yield


def test_the_password_is_kept_until_others_could_have_read_it():
    first = hosting.kept_password()
    assert hosting.kept_password() == first
    hosting.password_file().chmod(0o640)
    assert hosting.kept_password() != first
    assert hosting.password_file().stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("place", "is_sent"),
    [
        ("127.0.0.1:4200", True),
        ("localhost:4200", True),
        ("127.0.0.1:4201", False),
        ("scheduler.invalid:4200", False),
    ],
)
def test_the_password_goes_only_to_a_serve_that_is_running(place, is_sent):
    login = {"api.url": "http://127.0.0.1:4200/api", "api.auth_string": hosting.kept_password()}
    with temporary_settings({"api.url": f"http://{place}/api"}):
        with hosting.marked_as_own(4200):
            assert serve._login_to_serve() == (login if is_sent else {})
        assert serve._login_to_serve() == {}


@pytest.mark.parametrize(
    ("text", "sent"),
    [
        ("bad:labs2: 3 of 1,400 rows (0.2%).", "bad:labs2: # of # rows (#)."),
        ("Rows extracted from labs: 7", "Rows extracted from labs: #"),
        ("It has 2, and needs 10.", "It has #, and needs #."),
        ("labs.csv, line 12: see /data/7/report.html", None),
        ("At 30 days the AUC of run 000002 is 0.52, as of 2020-02-01 10:30", None),
    ],
)
def test_another_server_gets_no_count_in_a_message(text, sent):
    assert tasks.for_server(text) == (sent or text)
    with hosting.marked_as_own(4200):
        assert tasks.for_server(text) == text


def test_an_error_gets_its_counts_back_once_it_has_left_prefect():
    with pytest.raises(DataError, match=r"^# subjects$") as caught, tasks.errors_for_server():
        raise DataError("3 subjects")
    assert str(tasks.with_counts(pickle.loads(pickle.dumps(caught.value)))) == "3 subjects"
