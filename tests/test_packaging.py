"""The package as users get it: from a wheel, an sdist or a git URL, and outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile

import polars as pl
import pytest

from tests.deliveries import ROOT

pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The working tree as a repository of its own, with a user's table lying in data/."""
    folder = tmp_path_factory.mktemp("project")
    for name in call(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    (folder / "data" / "patients.csv").write_text("private")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "--message", "snapshot"]):
        call(*git, *arguments, cwd=folder)
    call(sys.executable, "-m", "build", "--no-isolation", cwd=folder)
    return folder


def test_the_wheel_has_every_source_file_under_ehrpipe_and_no_data(project):
    shipped = set(zipfile.ZipFile(next(project.glob("dist/*.whl"))).namelist())
    tracked = call("git", "ls-files", "ehrpipe", "flows", "schemas", cwd=project).splitlines()
    assert {f"ehrpipe/{name.removeprefix('ehrpipe/')}" for name in tracked} <= shipped
    assert "ehrpipe/example/demo.yaml" in shipped
    assert {name.split("/")[0].split("-")[0] for name in shipped} == {"ehrpipe"}
    with tarfile.open(next(project.glob("dist/*.tar.gz"))) as sdist:
        assert not [name for name in (*sdist.getnames(), *shipped) if name.endswith("patients.csv")]


@pytest.mark.parametrize(
    ("route", "flags"),
    [
        ("wheel", ["--set=training.epochs=1"]),
        (
            "git",
            ["--no-prefect", "--set=model.kind=pretrained", "--set=evaluation.baselines=false"],
        ),
    ],
)
def test_the_demo_runs_when_installed_outside_the_checkout(
    project, tmp_path, monkeypatch, route, flags
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    environment = tmp_path / "venv"
    venv.create(environment)
    # Borrows the libraries, which are large, but not this environment's link to the checkout.
    site = next(environment.glob("lib/python*/site-packages"))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    source = next(project.glob("dist/*.whl")) if route == "wheel" else f"git+{project.as_uri()}"
    python = environment / "bin" / "python"
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    call(python, "-m", "pip", "install", *offline, source, cwd=tmp_path)
    where = call(python, "-c", "import ehrpipe.schemas as s; print(s.__file__)", cwd=tmp_path)
    assert where.startswith(str(site))
    printed = call(
        environment / "bin" / "ehrpipe",
        *("demo", "--set=training.pretraining_epochs=1", *flags),
        cwd=tmp_path,
    )
    assert "was pretrained" in printed
    for outcome in ("death", "kidney_failure", "pneumonia"):
        assert f"Held out, 365 days ({outcome}): concordance" in printed
    assert len(pl.read_csv(tmp_path / "ehrpipe-demo" / "worklist.csv")) == 10
    assert (tmp_path / "ehrpipe-demo" / "report.html").is_file()
