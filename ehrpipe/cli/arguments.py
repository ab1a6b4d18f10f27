"""The commands' arguments. Each becomes a keyword of the function in `commands`."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ehrpipe import __version__, api
from ehrpipe.cli import commands
from ehrpipe.locations import Data, as_data

_PROCESSING = {
    "validate": "Check a delivery and write the report.",
    "prepare": "Validate, then write shards and labels.",
    "run": "Validate, prepare, train and evaluate.",
}
_DATA = "a folder, zip, workbook or database file, or the URL of a database or bucket"
_ALLOW_RARE = "write the zip although parts of the model rest on fewer than 11 subjects"
_MODEL = "a model's zip, or the output folder that holds the model"
_PRESETS = "mimic-iv, mimic-iii, omop, synthea, meds, eicu or fhir; detected if not given"


def _whole(least: int, most: int | None = None) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least or (most and int(text) > most):
            limit = f"from {least} to {most}" if most else f"of {least} or more"
            raise ArgumentTypeError(f"give a whole number {limit}")
        return int(text)

    return convert


class _Command:
    def __init__(self, arguments: ArgumentParser) -> None:
        self.add = arguments.add_argument

    def data(self, name: str, text: str) -> None:
        self.path(name, "DATA", text, as_data)

    def path(self, name: str, shown: str, text: str, kind: Callable[[str], Data] = Path) -> None:
        needed = {"required": True} if name.startswith("--") else {}
        self.add(name, type=kind, metavar=shown, help=text, **needed)  # type: ignore[arg-type]

    def switch(self, name: str, text: str) -> None:
        self.add(name, action="store_true", help=text)

    def config(self, text: str = "default: DATA/ehrpipe.yaml") -> None:
        self.add("--config", type=Path, metavar="FILE", help=text)

    def settings(self, no_prefect: str = "run the same stages without Prefect") -> None:
        text = "change a setting; repeatable"
        self.add(
            "--set", dest="settings", action="append", default=[], metavar="KEY=VALUE", help=text
        )
        self.switch("--no-prefect", no_prefect)

    def scoring(self) -> None:
        """The options of every command that gives a delivery to a trained model."""
        self.add("--preset", help="only if the layout is not the model's")
        self.config()
        self.add("--task", help=SUPPRESS)
        self.settings()
        self.switch("--accept-drift", "score a delivery that is unlike the model's training data")


def parser() -> ArgumentParser:
    top = ArgumentParser(
        "ehrpipe",
        description="From raw hospital records to validated tensors and a BEHRT survival model.",
    )
    top.add_argument("--version", action="version", version=f"ehrpipe {__version__}")
    top.set_defaults(action=top.print_help)
    choices = top.add_subparsers(title="commands", metavar="COMMAND", prog="ehrpipe")

    def command(name: str, action: Callable[..., None], text: str | None = None) -> _Command:
        text = text or action.__doc__
        # An abbreviation would stop working once a later release adds a flag that starts alike.
        arguments = choices.add_parser(name, help=text, description=text, allow_abbrev=False)
        arguments.set_defaults(action=action)
        return _Command(arguments)

    demo = command("demo", commands.demo)
    demo.add("--out", type=Path, default=Path("ehrpipe-demo"), help="default: %(default)s")
    demo.settings()

    init = command("init", commands.init)
    init.data("data", _DATA)
    init.add("--preset", help=_PRESETS)
    init.config("where to write; default: DATA/ehrpipe.yaml")

    for name, text in _PROCESSING.items():
        delivery = command(name, partial(commands.on_delivery, getattr(api, name)), text)
        delivery.data("data", _DATA)
        delivery.path("--out", "OUT", "the output folder")
        delivery.add("--preset", help=_PRESETS)
        delivery.config()
        delivery.add("--task", help="mortality (the default), readmission or a task file")
        delivery.settings()
        delivery.switch("--accept-drift", "make this delivery the new baseline for drift")
        delivery.switch("--data-docs", "also build Great Expectations' Data Docs")

    train = command("train", commands.train)
    train.path("out", "OUT", "a prepared output folder")
    train.add("--run", metavar="ID", help="the prepared run to use; default: the latest")
    train.settings(no_prefect=SUPPRESS)

    predict = command("predict", commands.predict)
    predict.data("data", _DATA)
    predict.path("--model", "M", _MODEL)
    predict.path("--to", "FILE", "the .parquet or .csv file to write")
    predict.switch("--latest", "score only each subject's latest landmark")
    predict.switch("--embeddings", "add the visit embeddings")
    predict.switch("--worklist", "rank the living who are still at risk, with reasons")
    predict.add("--as-of", metavar="TIME", help="of the worklist; default: the end of the data")
    predict.add("--top", type=_whole(1), metavar="N", help="list only so many subjects")
    predict.add("--reasons", type=_whole(0), metavar="N", help="for each subject; default: 3")
    predict.add("--outcome", metavar="NAME", help="to rank by; default: the first")
    predict.add("--horizon", type=_whole(1), metavar="DAYS", help="to rank by; default: longest")
    predict.scoring()

    for name, action, target in (
        ("evaluate", commands.evaluate, ("--out", "DIR", "a folder for the evaluation")),
        ("recalibrate", commands.recalibrate, ("--to", "ZIP", "the new model to write")),
    ):
        labelled = command(name, action)
        labelled.data("data", _DATA)
        labelled.path("--model", "M", _MODEL)
        labelled.path(*target)
        labelled.add("--from", dest="since", metavar="DATE", help="leave out earlier landmarks")
        labelled.scoring()
        if name == "recalibrate":
            labelled.switch("--allow-rare", _ALLOW_RARE)

    share = command("export-model", commands.export_model)
    share.path("out", "OUT", "an output folder")
    share.path("--to", "ZIP", "the file to write")
    share.add("--run", metavar="ID", help="the run whose model it is; default: the current model")
    share.switch("--allow-rare", _ALLOW_RARE)

    command("models", commands.models).path("out", "OUT", "an output folder")
    promote = command("promote", commands.promote)
    promote.path("out", "OUT", "an output folder")
    promote.add("run", metavar="RUN", help="the run's ID, as `ehrpipe models` lists it")
    command("rollback", commands.rollback).path("out", "OUT", "an output folder")

    inspect = command("inspect", commands.inspect)
    inspect.path("out", "OUT", "an output folder")
    inspect.add("--subject", required=True, metavar="ID", help="as it is spelled in the source")
    inspect.add("--all", dest="everything", action="store_true", help="show long tables whole")

    command("verify", commands.verify).path("out", "OUT", "an output folder")

    clean = command("clean", commands.clean)
    clean.path("out", "OUT", "an output folder")
    clean.add("--keep", type=_whole(1), default=1, metavar="N", help="newest runs; default: 1")

    simulate = command("simulate", commands.simulate)
    simulate.path("folder", "DIR", "where to write the tables")
    simulate.add("--subjects", type=_whole(1), default=commands.SIMULATED_SUBJECTS, metavar="N")
    simulate.add("--seed", type=_whole(0), default=0, help="the same seed gives the same bytes")
    simulate.add(
        "--scenario",
        choices=["signal", "noise", "benchmark"],
        default="signal",
        help="a hazard to learn (the default), none at all, or a hospital's volume of codes",
    )

    export = command("export-meds", commands.export_meds)
    export.path("out", "OUT", "an output folder")
    export.path("--to", "DIR", "the folder to write")

    serve = command("serve", commands.serve)
    serve.data("--data", "where deliveries arrive: " + _DATA)
    serve.path("--out", "OUT", "the output folder")
    serve.config()
    serve.add("--port", type=_whole(0, 65535), default=4200, help="on 127.0.0.1; 0 is any free one")
    serve.add("--deployments", type=Path, metavar="FILE", help="your own copy of prefect.yaml")
    return top
