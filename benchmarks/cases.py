"""What commands.py times. To add a case, add a line to CASES.

Commands and Python statements can name these:

data        the case's input
simulated   the cohort that models learn from, at the same size
out         an output folder, which is empty or holds what the case's `before` made
to          a path for the result, without its ending
settings    those of --set, which every training is given
"""

from dataclasses import dataclass, replace

import inputs
from inputs import FEW, MIMIC, NEW, SIMULATED, Input

SUBJECT = "10000000"


@dataclass(frozen=True)
class Floor:
    name: str
    statement: str
    setup: str = ""  # with one, the statement alone is timed, and not its process


READ = Floor("Polars reads", "floors.read(data)")
FETCH = Floor("ADBC fetches", "floors.fetch(data)")
DIGEST = Floor("SHA-256 of the folder", "floors.digest(out)")
TENSORS = Floor("bare Polars", "floors.tensors(data, to)")
MEDS_ETL = Floor("meds-etl", "floors.meds_etl(data, peers)")
MATMUL = Floor("matmul", "floors.matmul(out)", "import numpy")
LIGHTGBM = Floor(
    "LightGBM", "floors.boost(rows)", "import lightgbm; rows = floors.boosting_data(out)"
)
FRAMES = f"frames = floors.one_subject(data, '{SUBJECT}')"
JOIN = Floor("Polars joins", "floors.in_order(frames)", FRAMES)


@dataclass(frozen=True)
class Case:
    name: str
    input: Input
    command: str = ""
    function: str = ""
    flow: str = ""
    before: tuple[str, ...] = ()  # commands, which are not timed
    setup: str = ""  # with one, the function alone is timed, in a warm process
    floors: tuple[Floor, ...] = (READ,)
    against: str = ""  # an earlier case that is its floor
    is_new: bool = False  # release 2 cannot do it
    in_postgres: bool = False
    exit_code: int = 0


def on_tables(name: str, data: Input, *floors: Floor, **more: object) -> Case:
    """The name starts with `validate`, `prepare` or `run`."""
    verb = name.partition("-")[0]
    command = verb + " {data} --out {out}"
    function = f"ehrpipe.{verb}(data, out, settings=settings)"
    flow = f"flows.{verb}(data, out, overrides=settings)"
    return Case(name, data, command, function, flow, floors=floors, **more)


def on_folder(command: str, function: str = "", **more: object) -> Case:
    usual = {"before": TRAINED, "floors": (DIGEST,)}
    return Case(command.split()[0], SIMULATED, command, function, **usual | more)


def scoring(name: str, command: str = "", function: str = "", flow: str = "", **more) -> Case:
    return Case(name, NEW, command, function, flow, **{"before": TRAINED} | more)


PREPARED = ("prepare {simulated} --out {out}",)
TRAINED = ("run {simulated} --out {out}",)
RETRAINED = (*TRAINED, "train {out} --set model.kind=boosted --set scoring.promotion=always")
THREE_TASKS = (
    *TRAINED,
    "run {simulated} --out {out} --task readmission",
    "run {simulated} --out {out} --set 'task={{name: third, outcome: {{codes: DX//ICD10//A419}}}}'",
)
ISSUED = (*TRAINED, "predict {data} --model {out} --to {out}/scores.parquet")
NIGHT = "flows.night(data, out)"

CASES = (
    on_tables("validate", FEW, READ),
    Case("validate-faults", inputs.FAULTY, "validate {data} --out {out}", exit_code=3),
    on_tables("prepare", MIMIC, TENSORS, MEDS_ETL),
    on_tables("prepare-again", MIMIC, DIGEST, before=("prepare {data} --out {out}",)),
    on_tables("prepare-many-files", inputs.MANY_FILES, READ),
    on_tables("prepare-parquet", inputs.OMOP, READ),
    on_tables("prepare-postgres", inputs.OMOP, FETCH, in_postgres=True),
    on_tables("run", SIMULATED, LIGHTGBM),
    on_tables("run-pbc", inputs.PBC, LIGHTGBM),
    on_tables("run-nafld", inputs.NAFLD, LIGHTGBM),
    on_tables("run-physionet", inputs.PHYSIONET, LIGHTGBM),
    on_tables("run-many-codes", inputs.MANY_CODES, LIGHTGBM),
    on_tables("run-long-stays", inputs.LONG_STAYS, LIGHTGBM),
    on_tables("run-many-outcomes", inputs.MANY_OUTCOMES, LIGHTGBM),
    on_folder(
        "pretrain {out}",
        "ehrpipe.pretrain(out, settings=settings)",
        flow="flows.pretrain(out, overrides=settings)",
        before=PREPARED,
        floors=(MATMUL,),
        is_new=True,
    ),
    on_folder(
        "train {out}",
        "ehrpipe.train(out, settings=settings)",
        flow="flows.train(out, overrides=settings)",
        before=PREPARED,
        floors=(LIGHTGBM,),
    ),
    Case(
        "batches",
        SIMULATED,
        function="for batch in run.batches('train', shuffle=True): pass",
        before=PREPARED,
        setup="import torch; run = ehrpipe.open_run(out)",
        floors=(replace(READ, setup="import polars"),),
    ),
    scoring(
        "predict",
        "predict {data} --model {out} --to {to}.parquet",
        "ehrpipe.predict(data, out)",
        "flows.score(data, out, to + '.parquet')",
    ),
    scoring(
        "worklist",
        "predict {data} --model {out} --to {to}.csv --worklist",
        "ehrpipe.predict(data, out, worklist=True)",
        "flows.worklist(data, out, to)",
    ),
    scoring(
        "subject",
        f"predict {{data}} --model {{out}} --to {{to}}.csv --subject {SUBJECT}",
        is_new=True,
    ),
    scoring(
        "one-patient",
        function="model.predict(frames)",
        setup=f"{FRAMES}; model = ehrpipe.load_model(out); model.predict(frames)",
        floors=(JOIN,),
    ),
    scoring("night-1", flow=NIGHT, is_new=True),
    scoring("night-3", flow=NIGHT, is_new=True, before=THREE_TASKS, against="night-1"),
    scoring(
        "monitor",
        "monitor {data} --model {out} --out {to}",
        "ehrpipe.monitor(data, out, to)",
        "flows.monitor(data, out, to)",
        before=ISSUED,
        is_new=True,
    ),
    scoring(
        "evaluate",
        "evaluate {data} --model {out} --out {to}",
        "ehrpipe.evaluate(data, out, to)",
        "flows.evaluate(data, out, to)",
    ),
    scoring(
        "recalibrate",
        "recalibrate {data} --model {out} --to {to}.zip",
        "ehrpipe.recalibrate(data, out, to + '.zip')",
        "flows.recalibrate(data, out, to + '.zip')",
    ),
    on_folder("models {out}", "ehrpipe.models(out)"),
    on_folder("promote {out} 1", "ehrpipe.promote(out, 1)", before=RETRAINED),
    on_folder("rollback {out}", "ehrpipe.rollback(out)", before=RETRAINED),
    on_folder("inspect {out} --subject " + SUBJECT),
    on_folder(
        "forget {out} --subject " + SUBJECT, f"ehrpipe.forget(out, '{SUBJECT}')", is_new=True
    ),
    on_folder("verify {out}"),
    on_folder("clean {out}", before=RETRAINED),
    on_folder("export-model {out} --to {to}.zip", "ehrpipe.export_model(out, to + '.zip')"),
    on_folder("export-study {out} --to {to}", "ehrpipe.export_study(out, to)", is_new=True),
    on_folder("export-meds {out} --to {to}"),
    Case("init", SIMULATED, "init {data} --config {to}.yaml"),
    Case("simulate", SIMULATED, "simulate {to} --subjects {subjects}"),
    Case("demo", FEW, "demo --out {out}", floors=()),
)
