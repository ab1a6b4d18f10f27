"""Times every command, its Python function and its flow, beside release 2 and a floor.

    python benchmarks/commands.py --work DIR [--cases 'run*' predict] [--sizes small large]

cases.py lists the cases. A way is one of:

command    the command line, with --no-prefect
prefect    the command line, which starts a temporary Prefect server
function   a new Python process that calls the function
flow       a new Python process that calls the flow, on a server that is already running

Each row is printed and added to DIR/results.md as it is measured. DIR also keeps release 2, the
logs, and the trained folders that later cases start from.
"""

import argparse
import compileall
import hashlib
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import astuple, dataclass, field, replace
from fnmatch import fnmatch
from itertools import compress
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from cases import CASES, MEDS_ETL, Case, Floor  # noqa: E402
from inputs import SIMULATED, SIZES, in_postgres  # noqa: E402
from measuring import FailedError, Measure, measure  # noqa: E402

RELEASE_2 = "fda1192"
WAYS = ("command", "prefect", "function", "flow")
WITH_PREFECT = (
    "validate",
    "prepare",
    "run",
    "predict",
    "evaluate",
    "monitor",
    "recalibrate",
    "demo",
)
TRAININGS = ("run", "train", "pretrain", "demo")
IMPORTS = {
    "ehrpipe.": "import ehrpipe",
    "flows.": "import ehrpipe.flows.pipelines as flows",
    "floors.": "import floors",
}
HEADER = """\
| Case | Subjects | Way | Seconds, CPU, GB | Release 2 | Ratios | AUC, release 2's | Times the floor | Growth |
|---|---|---|---|---|---|---|---|---|"""  # noqa: E501

Result = Measure | FailedError | None  # None where there is nothing to run


@dataclass
class Bench:
    """Runs cases with one release."""

    name: str
    source: Path
    options: argparse.Namespace
    server: str | None  # for the flows
    made: set[Path] = field(default_factory=set)

    @property
    def out(self) -> Path:
        return self.options.work / self.name / "scratch" / "out"

    def start(self, program: list[str], log: str, *, on_server=False, exit_code=0) -> Measure:
        # Leaving out PREFECT_* keeps a configured server out of the timing.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        environment |= {"PYTHONPATH": str(self.source), **prefect_home(self.options)}
        if on_server:
            environment["PREFECT_API_URL"] = self.server
        path = self.options.work / "logs" / f"{log}-{self.name}.log"
        return measure([sys.executable, *program], environment, path, self.options.limit, exit_code)

    def command(self, line: str, variables: dict, *, prefect: bool = False) -> list[str]:
        words = [word.format(**variables) for word in shlex.split(line)]
        if words[0] in TRAININGS:  # first, so that a case's own settings prevail
            words[1:1] = [f"--set={setting}" for setting in self.options.set]
        if words[0] in WITH_PREFECT and not prefect:
            words.append("--no-prefect")
        return ["-m", "ehrpipe", *words]

    def variables(self, given: dict) -> dict:
        return given | {"out": str(self.out), "to": str(self.out.with_name("result"))}

    def kept(self, lines: tuple[str, ...], given: dict) -> Path:
        """Where the output folder of these commands is kept."""
        text = str([self.command(line, self.variables(given)) for line in lines])
        return self.options.work / self.name / hashlib.sha256(text.encode()).hexdigest()[:12]

    def made_by(self, lines: tuple[str, ...], given: dict) -> Path:
        """A first command runs again on the folder it left, and the store renews what is stale."""
        folder = self.kept(lines, given)
        if folder not in self.made:
            if len(lines) > 1:
                shutil.rmtree(folder, ignore_errors=True)
                shutil.copytree(self.made_by(lines[:-1], given), folder)
            self.start(self.command(lines[-1], given | {"out": folder}), f"before-{folder.name}")
            self.made.add(folder)
        return folder

    def call(self, statement: str, setup: str, given: dict, log: str, **how: bool) -> Measure:
        imports = "".join(
            f"{line}\n" for name, line in IMPORTS.items() if name in statement + setup
        )
        code = [statement, imports + setup] if setup else [imports + statement, ""]
        variables = self.variables(given)
        found = self.start([str(HERE / "calling.py"), *code, json.dumps(variables)], log, **how)
        if setup:
            timing = json.loads(Path(variables["to"]).with_suffix(".timing").read_text())
            return Measure(*timing, found.peak_bytes)
        return found

    def time(self, case: Case, way: str, given: dict) -> Measure:
        shutil.rmtree(self.out.parent, ignore_errors=True)
        self.out.parent.mkdir(parents=True)
        if case.before:
            shutil.copytree(self.made_by(case.before, given), self.out)
        log, verb = f"{case.name}-{given['subjects']}-{way}", case.command.partition(" ")[0]
        if way in ("function", "flow"):
            found = self.call(getattr(case, way), case.setup, given, log, on_server=way == "flow")
        else:
            program = self.command(case.command, self.variables(given), prefect=way == "prefect")
            found = self.start(program, log, exit_code=case.exit_code)
        if verb == "run" and (folder := self.kept((case.command,), given)) not in self.made:
            shutil.rmtree(folder, ignore_errors=True)
            self.made.add(shutil.copytree(self.out, folder))
        return replace(found, auc=held_out_auc(self.out)) if verb in TRAININGS else found

    def floor(self, floor: Floor, given: dict) -> Measure:
        """On the output folder as the case has left it."""
        return self.call(floor.statement, floor.setup, given, f"floor-{floor.name.split()[0]}")


def held_out_auc(out: Path) -> float | None:
    """The mean over the outcomes, each at its longest horizon."""
    metrics = json.loads((out / "summary.json").read_text()).get("metrics") or {}
    outcomes = metrics.get("outcomes", {}).values()
    aucs = [list(outcome["horizons"].values())[-1]["auc"] for outcome in outcomes]
    return statistics.mean(auc["value"] for auc in aucs if auc) if any(aucs) else None


def attempt(work: Callable[..., Measure], *arguments: object) -> Result:
    try:
        return work(*arguments)
    except FailedError as error:
        return error


def median(rounds: list[Result]) -> Result:
    failures = [result for result in rounds if not isinstance(result, Measure)]
    return failures[0] if failures else sorted(rounds, key=lambda r: r.seconds)[len(rounds) // 2]


def figures(result: Result) -> str:
    if not isinstance(result, Measure):
        return f"failed, {result}" if result else ""
    seconds = (f"{s:.3g}" if s < 100 else f"{s:.0f}" for s in (result.seconds, result.cpu_seconds))
    return f"{', '.join(seconds)}, {result.peak_bytes / 1e9:.2f}"


def cells(ours: Result, theirs: Result, floors: dict[str, Result], smaller: Result) -> list[str]:
    """From the fourth column on. Those that compare with a floor or a size are of wall time."""
    if not isinstance(ours, Measure):
        return [figures(ours), figures(theirs), "", "", "", ""]
    ratios, aucs = "", [ours.auc]
    if isinstance(theirs, Measure):
        pairs = zip(astuple(ours)[:3], astuple(theirs)[:3], strict=True)
        ratios = ", ".join(f"{a / b:.2f}" if b else "" for a, b in pairs)
        aucs.append(theirs.auc)
    beside = (
        f"{name} {ours.seconds / floor.seconds:.1f}"
        if isinstance(floor, Measure)
        else f"{name} {figures(floor)}"
        for name, floor in floors.items()
        if floor
    )
    growth = f"{ours.seconds / smaller.seconds:.1f}" if isinstance(smaller, Measure) else ""
    auc = ", ".join(f"{auc:.3f}" for auc in aucs if auc is not None)
    return [figures(ours), figures(theirs), ratios, auc, "; ".join(beside), growth]


def ways_of(case: Case, chosen: Sequence[str]) -> list[str]:
    """A case that has none of the chosen ways, as a night has no command, takes its first."""
    has_prefect = case.command.partition(" ")[0] in WITH_PREFECT
    ways = list(compress(WAYS, (case.command, has_prefect, case.function, case.flow)))
    return [way for way in ways if way in chosen] or ways[:1]


def rows(
    case: Case, size: str, now: Bench, old: Bench | None, seen: dict[tuple, Result]
) -> Iterator[list[str]]:
    """`seen` gathers this release's results, by case, subjects and way."""
    options, subjects = now.options, case.input.count(size)
    ways = [way for way in ways_of(case, options.ways) if (case.name, subjects, way) not in seen]
    folder = case.input.folder(options.inputs, size)
    given = {"subjects": subjects, "settings": options.set, "peers": str(options.peers)}
    given["simulated"] = str(SIMULATED.folder(options.inputs, size))
    if not (ways and options.rounds):
        return
    with in_postgres(folder) if case.in_postgres else nullcontext(str(folder)) as data:
        given["data"], floors = data, {}
        for way in ways:
            pairs = [
                (
                    attempt(old.time, case, way, given) if old and not case.is_new else None,
                    attempt(now.time, case, way, given),
                )
                for _ in range(options.rounds)
            ]
            theirs, ours = map(median, zip(*pairs, strict=True))
            seen[case.name, subjects, way] = ours
            for floor in case.floors if isinstance(ours, Measure) and options.floors else ():
                if floor.name not in floors and (options.peers or floor != MEDS_ETL):
                    floors[floor.name] = attempt(now.floor, floor, given)
            beside = floors | {case.against: seen.get((case.against, subjects, way))}
            smaller = seen.get((case.name, subjects // 10, way))
            yield [case.name, f"{subjects:,}", way, *cells(ours, theirs, beside, smaller)]


def release_2(work: Path) -> Path:
    """It shares this environment's libraries."""
    target = work / "release-2" / "installed"
    if not (target / "ehrpipe").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", target]
        source = f"git+{HERE.parent.as_uri()}@{RELEASE_2}"
        subprocess.run([*install, "--no-deps", "--no-build-isolation", source], check=True)
    return target


def prefect_home(options: argparse.Namespace) -> dict[str, str]:
    return {"PREFECT_HOME": str(options.work / "prefect")}


def parse_options() -> argparse.Namespace:
    def place(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--work", type=place, required=True, metavar="DIR")
    add("--inputs", type=place, metavar="DIR", help="where inputs are kept; default: in --work")
    add("--peers", type=place, metavar="DIR", help="holds meds-etl's environment, meds-etl/")
    add("--cases", nargs="+", default=["*"], metavar="NAME", help="* matches anything")
    add("--sizes", nargs="+", choices=SIZES, default=["small", "large"])
    add("--ways", nargs="+", choices=WAYS, default=WAYS)
    add("--rounds", type=int, default=1, help="the median is shown; 0 only makes the inputs")
    add("--limit", type=float, default=3600, help="the seconds after which a process is stopped")
    add("--set", action="append", default=[], metavar="K=V", help="a setting of every training")
    add("--no-release-2", action="store_false", dest="compares")
    add("--no-floors", action="store_false", dest="floors")
    options = parser.parse_args()
    options.inputs = options.inputs or options.work / "inputs"
    chosen = {name: [case for case in CASES if fnmatch(case.name, name)] for name in options.cases}
    if not all(chosen.values()):
        parser.error(f"the cases are: {' '.join(case.name for case in CASES)}")
    options.cases = [case for cases in chosen.values() for case in cases]
    return options


def main() -> None:
    options, seen = parse_options(), {}
    (options.work / "logs").mkdir(parents=True, exist_ok=True)
    for package in ("ehrpipe", "flows", "schemas"):  # as pip does for release 2
        compileall.compile_dir(HERE.parent / package, quiet=1)

    def report(line: str) -> None:
        print(line, flush=True)
        with (options.work / "results.md").open("a") as results:
            print(line, file=results)

    with ExitStack() as stack:
        url = None
        # Starting it also creates Prefect's database, which is then not timed.
        if any({"prefect", "flow"} & set(ways_of(case, options.ways)) for case in options.cases):
            from ehrpipe.flows.hosting import running_server

            server = stack.enter_context(
                running_server("temporary", settings=prefect_home(options))
            )
            server.wait_until_ready()
            url = server.api_url
        now = Bench("now", HERE.parent, options, url)
        old = (
            Bench("release-2", release_2(options.work), options, url) if options.compares else None
        )
        threads = os.environ.get("OMP_NUM_THREADS", "not set")
        report(f"\n{shlex.join(sys.argv[1:])}; {os.cpu_count()} cores; OMP_NUM_THREADS {threads}\n")
        report(HEADER)
        for case in options.cases:
            for size in options.sizes:
                try:
                    for row in rows(case, size, now, old, seen):
                        report(f"| {' | '.join(row)} |")
                except Exception as error:  # such as a public cohort or a server that is absent
                    seen[case.name, size] = FailedError()
                    report(f"| {case.name} | {size} | | failed, {error!r} | | | | | |")
    sys.exit(any(isinstance(result, FailedError) for result in seen.values()))


if __name__ == "__main__":
    main()
