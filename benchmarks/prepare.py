"""Times preparation, from raw tables to tensors, beside a bare Polars script and other tools.

    python benchmarks/prepare.py --subjects 50000 --rounds 3 [--peers DIR] [--inputs DIR]

Each contender runs as whole processes on an empty output folder, but for `rerun` and `night`, which
follow `no-prefect` in its folder. A round runs every contender on every cohort, and a ratio is the
median over rounds of the ratio within a round.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from deliveries import Cohort
from ehrpipe.flows.hosting import running_server
from measuring import Command, Measure, run

HERE = Path(__file__).resolve().parent
PEERS = HERE / "peers"
# Each contender, in the order in which they run, and the delivery that it is given.
DELIVERIES = {
    "bare": Cohort.csv,
    "prefect": Cohort.in_folders,
    "prefect-server": Cohort.in_folders,
    "no-prefect": Cohort.in_folders,
    "rerun": Cohort.in_folders,
    "night": Cohort.next_night,
    "small-files": Cohort.small_files,
    "bare-parquet": Cohort.parquet,
    "parquet": Cohort.parquet,
    "meds-etl": Cohort.for_meds_etl,
    "meds": Cohort.csv,
    "pyhealth": Cohort.csv,
}
FOLLOWING = ("rerun", "night")
ENVIRONMENTS = {"meds-etl": "meds-etl", "meds": "meds-extract", "pyhealth": "pyhealth"}
WARM_UP_SUBJECTS = 300


def commands(name: str, data: Path, out: Path, peers: Path) -> tuple[list[Command], Command | None]:
    """The steps to time, and the command that then times the loader."""
    ehrpipe: Command = [sys.executable, "-m", "ehrpipe", "prepare", data, "--out", out]
    bare: Command = [sys.executable, HERE / "bare_polars.py", data, out]
    etl: Command = [peers / "meds-etl/bin/meds_etl_mimic", data, out, "--backend", "cpp"]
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
    known: dict[str, tuple[list[Command], Command | None]] = {
        "bare": ([bare], None),
        "bare-parquet": ([bare], None),
        "prefect": ([ehrpipe], None),
        "prefect-server": ([ehrpipe], None),
        "no-prefect": ([[*ehrpipe, "--no-prefect"]], load_ours),
        "meds-etl": ([[*etl, "--num_proc", str(os.cpu_count())]], None),
        "meds": ([extract, tensorize], [*load_meds, out / "tensors"]),
        "pyhealth": ([[*pyhealth, "prepare", data, out]], [*pyhealth, "load", data, out]),
    }
    return known.get(name, ([[*ehrpipe, "--no-prefect"]], None))


@contextmanager
def prefect_server(work: Path) -> Iterator[dict[str, str]]:
    """A server that is running before the clock starts, as a deployment's is."""
    with running_server("temporary", settings={"PREFECT_HOME": str(work / ".prefect")}) as server:
        server.wait_until_ready()
        yield {"PREFECT_API_URL": server.api_url}


def contend(name: str, cohort: Cohort, work: Path, peers: Path, *, load: bool) -> Measure:
    out = work / "out"
    if name not in FOLLOWING:
        shutil.rmtree(out, ignore_errors=True)
    steps, loader = commands(name, DELIVERIES[name](cohort), out, peers)
    with prefect_server(work) if name == "prefect-server" else nullcontext({}) as settings:
        measures = [run(step, work, settings) for step in steps]
    measure = Measure(
        sum(measure.seconds for measure in measures),
        max(measure.peak_bytes for measure in measures),
        sum(path.stat().st_size for path in out.rglob("*") if path.is_file()),
    )
    if (summary := out / "summary.json").exists():
        measure = replace(measure, rows=json.loads(summary.read_bytes())["rows"]["read"])
    if load and loader:
        run(loader, work)
        rate = float(re.findall(r"(\d+) samples/s", (work / "log").read_text())[-1])
        measure = replace(measure, samples_per_second=rate)
    return measure


def report(subjects: int, by_name: dict[str, list[Measure]]) -> None:
    def ratio(ours: list[Measure], theirs: list[Measure] | None) -> str:
        if not theirs:
            return ""
        pairs = zip(ours, theirs, strict=True)
        return f"{statistics.median(a.seconds / b.seconds for a, b in pairs):.2f}"

    rows = next((measures[0].rows for measures in by_name.values() if measures[0].rows), 0)
    print(f"\n{subjects:,} subjects" + (f", {rows:,} rows" if rows else "") + "\n")
    print(
        "| Contender | Seconds | Peak GB | Bytes of disk a row | Times the bare script "
        "| Times no-prefect | Loader, samples a second |"
    )
    print("|---" * 7 + "|")
    for name, measures in by_name.items():
        rates = [each.samples_per_second for each in measures if each.samples_per_second]
        cells = [
            name,
            f"{statistics.median(each.seconds for each in measures):.1f}",
            f"{max(each.peak_bytes for each in measures) / 1e9:.2f}",
            f"{measures[0].disk_bytes / rows:.1f}" if rows else "",
            ratio(measures, by_name.get("bare-parquet" if "parquet" in name else "bare")),
            ratio(measures, by_name.get("no-prefect")),
            f"{statistics.median(rates):,.0f}" if rates else "",
        ]
        print(f"| {' | '.join(cells)} |")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--subjects", type=int, nargs="+", default=[50_000])
    parser.add_argument("--rounds", type=int, default=3, help="0 only makes the inputs")
    parser.add_argument(
        "--huge-subject", action="store_true", help="add one subject with a million events"
    )
    parser.add_argument("--peers", type=Path, help="the peers' environments: see peers/README.md")
    parser.add_argument("--only", nargs="+", choices=list(DELIVERIES), help="default: all")
    parser.add_argument("--loaders", action="store_true", help="also time the loaders")
    parser.add_argument("--inputs", type=Path, help="keep the inputs here, and use those found")
    parser.add_argument("--scratch", type=Path, help="where to make the temporary folder")
    options = parser.parse_args()
    absent = {
        name
        for name, folder in ENVIRONMENTS.items()
        if not (options.peers and (options.peers / folder).is_dir())
    }
    chosen = set(options.only or DELIVERIES.keys() - absent)
    if chosen & absent:
        parser.error("a peer needs its environment in --peers: see benchmarks/peers/README.md")
    if chosen & set(FOLLOWING):
        chosen.add("no-prefect")
    options.only = [name for name in DELIVERIES if name in chosen]
    return options


def main() -> None:
    options = parse_options()
    peers = (options.peers or Path()).resolve()
    results: dict[int, dict[str, list[Measure]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        work = Path(scratch).resolve()
        inputs = (options.inputs or work).resolve()
        cohorts = [Cohort(inputs, subjects, options.huge_subject) for subjects in options.subjects]
        for cohort in cohorts:
            for name in options.only:
                DELIVERIES[name](cohort)
        # Untimed: compiles byte code, fills the page cache and creates Prefect's database.
        for name in options.only if options.rounds else ():
            if name in ("prefect", "no-prefect", *ENVIRONMENTS):
                contend(name, Cohort(inputs, WARM_UP_SUBJECTS), work, peers, load=False)

        for round_number in range(1, options.rounds + 1):
            for cohort in cohorts:
                for name in options.only:
                    measure = contend(name, cohort, work, peers, load=options.loaders)
                    results[cohort.subjects][name].append(measure)
                    step = f"round {round_number}, {cohort.subjects:,} subjects, {name}"
                    print(f"{step}: {measure.seconds:.1f} s", file=sys.stderr)
    print(f"{os.cpu_count()} cores, {options.rounds} rounds. Times are medians; memory, the most.")
    for subjects, by_name in results.items():
        report(subjects, by_name)


if __name__ == "__main__":
    main()
