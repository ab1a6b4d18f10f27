"""Times preparation, from raw tables to tensors, beside a bare Polars script and other tools.

    python benchmarks/prepare.py --subjects 50000 500000 --rounds 3 [--peers DIR]

Each contender runs as whole processes on an empty output folder. A round runs every contender on
every workload, and a ratio is the median over rounds of the ratio within a round.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl
import psutil
from isal import igzip

from ehrpipe.simulation.mimic import simulate

HERE = Path(__file__).resolve().parent
PEERS = HERE / "peers"
OURS = ("bare", "prefect", "no-prefect", "rerun")
THEIRS = ("meds", "pyhealth")
WARM_UP_SUBJECTS = 300
SAMPLE_SECONDS = 0.1
HUGE_VISITS, HUGE_CODES = 2_000, 500

Command = list[str | Path]


@dataclass(frozen=True)
class Measure:
    seconds: float
    peak_bytes: int
    samples_per_second: float | None = None


def commands(name: str, data: Path, out: Path, peers: Path) -> tuple[list[Command], Command | None]:
    """The steps to time, and the command that then times the loader."""
    ehrpipe: Command = [Path(sys.executable).with_name("ehrpipe"), "prepare", data, "--out", out]
    pyhealth: Command = [peers / "pyhealth/bin/python", PEERS / "run_pyhealth.py"]
    extract: Command = [
        peers / "meds-extract/bin/meds-extract-run",
        f"spec={PEERS / 'meds_extract.yaml'}",
        "do_download=false",
        f"input_dir={data}",
        f"output_dir={out / 'meds'}",
    ]
    tensorize: Command = [
        peers / "meds-torch-data/bin/MTD_preprocess",
        f"MEDS_dataset_dir={out / 'meds'}",
        f"output_dir={out / 'tensors'}",
    ]
    load_ours: Command = [sys.executable, HERE / "load_ehrpipe.py", out]
    load_meds: Command = [peers / "meds-torch-data/bin/python", PEERS / "load_meds.py"]
    return {
        "bare": ([[sys.executable, HERE / "bare_polars.py", data, out]], None),
        "prefect": ([ehrpipe], None),
        "no-prefect": ([[*ehrpipe, "--no-prefect"]], load_ours),
        "rerun": ([[*ehrpipe, "--no-prefect"]], None),
        "meds": ([extract, tensorize], [*load_meds, out / "tensors"]),
        "pyhealth": ([[*pyhealth, "prepare", data, out]], [*pyhealth, "load", data, out]),
    }[name]


def contend(name: str, data: Path, work: Path, peers: Path, *, load: bool) -> Measure:
    """`rerun` always follows `no-prefect`, and is alone in keeping the output folder."""
    out = work / "out"
    if name != "rerun":
        shutil.rmtree(out, ignore_errors=True)
    steps, loader = commands(name, data, out, peers)
    measures = [run(step, work) for step in steps]
    rate = None
    if load and loader:
        run(loader, work)
        rate = float(re.findall(r"(\d+) samples/s", (work / "log").read_text())[-1])
    return Measure(
        sum(measure.seconds for measure in measures),
        max(measure.peak_bytes for measure in measures),
        rate,
    )


def run(command: Command, work: Path) -> Measure:
    """Memory is the largest sampled sum of resident sizes, so shared pages count for each user."""
    # The peers start their own tools by name. A home of its own keeps every cache in `work`, and
    # leaving out PREFECT_* keeps a configured server out of the timing.
    environment = {
        **{key: value for key, value in os.environ.items() if not key.startswith("PREFECT_")},
        "PATH": f"{Path(command[0]).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(work),
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    sizes, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            sizes.append(resident_bytes(process.pid))

    with (work / "log").open("w") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=work)
        threading.Thread(target=sample, daemon=True).start()
        status = process.wait()
        seconds = time.perf_counter() - started
        done.set()
    if status:
        tail = (work / "log").read_text()[-3000:]
        sys.exit(f"{tail}\n{' '.join(map(str, command))} ended with {status}")
    return Measure(seconds, max(sizes))


def resident_bytes(pid: int) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total


def add_huge_subject(data: Path) -> None:
    """Adds a subject with a million prescriptions, none repeated within a visit."""

    def first_row(table: str) -> pl.DataFrame:
        with igzip.open(data / "hosp" / f"{table}.csv.gz") as file:
            return pl.read_csv(file.readline() + file.readline(), infer_schema=False)

    def times(hours: int) -> list[str]:
        first = datetime(2120, 1, 1, hours)
        return [str(first + timedelta(days=3 * index)) for index in range(HUGE_VISITS)]

    subject = pl.DataFrame({"subject_id": [9_999_999]})
    stays = pl.DataFrame({"hadm_id": range(1, HUGE_VISITS + 1)}).join(subject, how="cross")
    drugs = pl.DataFrame({"drug": [f"Drug {index}" for index in range(HUGE_CODES)]})
    empty = dict.fromkeys(("deathtime", "edregtime", "edouttime"))
    additions = {
        "patients": subject.with_columns(anchor_age=40, anchor_year=2120, dod=None),
        "admissions": stays.with_columns(
            admittime=pl.Series(times(6)), dischtime=pl.Series(times(20)), **empty
        ),
        "prescriptions": stays.with_columns(
            starttime=pl.Series(times(8)), stoptime=pl.Series(times(12))
        ).join(drugs, how="cross"),
    }
    for table, rows in additions.items():
        template = first_row(table)
        rows = rows.join(template.drop(rows.columns), how="cross").select(template.columns)
        path = data / "hosp" / f"{table}.csv.gz"
        longer = path.with_suffix(".longer")
        with igzip.open(path) as source, igzip.open(longer, "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target)
            target.write(rows.write_csv(include_header=False).encode())
        longer.replace(path)


def make_workloads(work: Path, sizes: list[int], huge_subject: bool) -> dict[str, Path]:
    workloads = {}
    for subjects in sizes:
        data = work / f"data-{subjects}"
        rows = sum(simulate(data, subjects, scenario="benchmark").values())
        label = f"{subjects:,} subjects, {rows:,} rows"
        if huge_subject:
            add_huge_subject(data)
            label += f", and one subject with {HUGE_VISITS * HUGE_CODES:,} events"
        workloads[label] = data
    return workloads


def report(results: dict[str, dict[str, list[Measure]]]) -> None:
    def ratio(ours: list[Measure], theirs: list[Measure] | None) -> str:
        if not theirs:
            return ""
        pairs = zip(ours, theirs, strict=True)
        return f"{statistics.median(a.seconds / b.seconds for a, b in pairs):.2f}"

    first = next(iter(results.values()))
    for label, by_name in results.items():
        print(f"\n{label}\n")
        print(
            "| Contender | Wall, s | Peak, GB | x bare | x prefect | x no-prefect "
            "| x first workload | Loader, samples/s |"
        )
        print("|---" * 8 + "|")
        for name, measures in by_name.items():
            rates = [each.samples_per_second for each in measures if each.samples_per_second]
            cells = [
                name,
                f"{statistics.median(each.seconds for each in measures):.1f}",
                f"{max(each.peak_bytes for each in measures) / 1e9:.2f}",
                *(ratio(measures, by_name.get(other)) for other in OURS[:3]),
                ratio(measures, first.get(name)),
                f"{statistics.median(rates):,.0f}" if rates else "",
            ]
            print(f"| {' | '.join(cells)} |")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--subjects", type=int, nargs="+", default=[50_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--huge-subject", action="store_true", help="add one subject with a million events"
    )
    parser.add_argument(
        "--peers", type=Path, help="the peers' environments; they run on the first size only"
    )
    parser.add_argument("--only", nargs="+", choices=OURS + THEIRS, help="default: all")
    parser.add_argument("--scratch", type=Path, help="where to make the temporary folder")
    options = parser.parse_args()
    chosen = set(options.only or OURS + (THEIRS if options.peers else ()))
    if chosen & set(THEIRS) and not options.peers:
        parser.error("the peers need --peers: see benchmarks/peers/README.md")
    if "rerun" in chosen:
        chosen.add("no-prefect")
    options.only = [name for name in OURS + THEIRS if name in chosen]
    return options


def main() -> None:
    options = parse_options()
    peers = (options.peers or Path()).resolve()
    results: dict[str, dict[str, list[Measure]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        work = Path(scratch).resolve()
        workloads = make_workloads(work, options.subjects, options.huge_subject)
        # Untimed: compiles byte code, fills the page cache and creates Prefect's database.
        simulate(work / "warm-up", WARM_UP_SUBJECTS, scenario="benchmark")
        for name in options.only:
            contend(name, work / "warm-up", work, peers, load=False)

        for round_number in range(1, options.rounds + 1):
            for index, (label, data) in enumerate(workloads.items()):
                for name in options.only:
                    if index == 0 or name in OURS:
                        measure = contend(name, data, work, peers, load=True)
                        results[label][name].append(measure)
                        progress = f"round {round_number}, {label}, {name}: {measure.seconds:.1f} s"
                        print(progress, file=sys.stderr)
    print(f"{os.cpu_count()} cores, {options.rounds} rounds. Times are medians; memory, the most.")
    report(results)


if __name__ == "__main__":
    main()
