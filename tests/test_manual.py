"""The manual's commands and snippets run, and its references are complete."""

import dataclasses
import re
import shlex
import shutil
import sys
from typing import get_type_hints

import pytest
from ehrpipe.schemas.reasons import NAMES

from ehrpipe.cli import main
from ehrpipe.config import mapping, task
from ehrpipe.config.settings import Config
from ehrpipe.validation.checks import catalogue
from tests.deliveries import CASES, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CHANGELOG.md"]
WITH_PREFECT = (
    *("validate", "prepare", "pretrain", "run"),
    *("predict", "evaluate", "recalibrate", "demo"),
)


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


@pytest.mark.slow
def test_the_commands_and_snippets_run_in_order(tmp_path, monkeypatch):
    """A `yaml` block that starts with a file's name is saved under it."""
    shutil.copytree(CASES / "clinic", tmp_path / "tests" / "cases" / "clinic")
    monkeypatch.chdir(tmp_path)
    commands = 0
    for path in PAGES:
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```", path.read_text(), re.S | re.M):
            if language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", block)):
                (tmp_path / named[1]).write_text(block)
            elif language == "python":
                exec(compile(block, path.name, "exec"), {})
            elif language == "sh":
                for line in block.splitlines():
                    words = shlex.split(line, comments=True)
                    assert words[0] == "ehrpipe", f"{path.name}: {line}"
                    words += ["--no-prefect"] * (words[1] in WITH_PREFECT)
                    monkeypatch.setattr(sys, "argv", words)
                    with pytest.raises(SystemExit) as end:
                        main()
                    assert end.value.code == 0, f"{path.name}: {line}"
                    commands += 1
    assert commands > 10


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def keys(section):
    return [f.name.rstrip("_") for f in dataclasses.fields(section) if "derived" not in f.metadata]


def test_every_setting_check_and_reason_is_documented():
    sections = {
        n: k for n, k in get_type_hints(Config).items() if n not in ("source", "task", "preset")
    }
    settings = [f"{name}.{key}" for name, kind in sections.items() for key in keys(kind)]
    assert [name for name in settings if f"`{name}`" not in page("config")] == []
    assert [name for name in catalogue() if f"`{name}" not in page("validation")] == []
    grammar = (
        mapping.Source,
        mapping.Events,
        mapping.Subjects,
        mapping.Visits,
        mapping.Time,
        task.Task,
        task.Eligibility,
        task.Outcome,
    )
    text = "".join(map(page, ("config", "data", "sources", "files", "rows", "tasks")))
    names = [*NAMES, *(key for kind in grammar for key in keys(kind))]
    assert [name for name in names if not re.search(rf"[`{{ .]{name}[`:]", text)] == []
