"""A hidden work folder has one holder at a time, and does not outlive a command that was killed."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ehrpipe.errors import UsageError
from ehrpipe.store.folder import MARKER, hidden_folder

KILLED = """
import os, pathlib, sys
from ehrpipe.store.documents import replacing
from ehrpipe.store.folder import hidden_folder
to = pathlib.Path(sys.argv[1])
with hidden_folder(to, "predict") as work, replacing(to):
    (work.subfolder("store") / "rows").write_text("a patient")
    os._exit(0)
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_next_command_in_a_folder_removes_what_a_killed_one_left(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "[monday].csv"], check=True)
    assert len(names(tmp_path)) == 2
    with hidden_folder(tmp_path / "tuesday.csv", "predict"):
        assert names(tmp_path) == [".tuesday.csv.work"]
    assert names(tmp_path) == []


def test_the_folders_of_a_live_command_and_of_the_user_stay(tmp_path):
    (tmp_path / ".mine.work").mkdir()
    (tmp_path / ".out.work" / "runs").mkdir(parents=True)
    (tmp_path / ".out.work" / MARKER).touch()
    with hidden_folder(tmp_path / "a.csv", "predict"), hidden_folder(tmp_path / "b.csv", "predict"):
        assert (tmp_path / ".a.csv.work" / MARKER).exists()
        with pytest.raises(UsageError, match="in use"), hidden_folder(tmp_path / "a.csv", "other"):
            pass
    assert names(tmp_path) == [".mine.work", ".out.work"]


def test_commands_that_wait_for_one_name_take_turns(tmp_path):
    def hold(number):
        with hidden_folder(tmp_path / "s.csv", "predict", wait_seconds=60) as work:
            (work.subfolder("store") / str(number)).touch()
            time.sleep(0.02)
            return names(work.root / "store")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(hold, range(24))) == [[str(number)] for number in range(24)]
    assert names(tmp_path) == []
