"""What each command can be asked. An option is declared here once, as a field of its request.

The command line makes its flags from these fields, and the flows make their parameters from them.
This file imports nothing heavy, since `--help` reads it.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, is_dataclass
from datetime import date, datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar, get_args, get_origin

from ehrpipe.durations import parse_days
from ehrpipe.errors import UsageError
from ehrpipe.locations import Data, as_data, is_broken_url, is_url

if TYPE_CHECKING:
    from ehrpipe.model.scoring import Scorer

Result = TypeVar("Result")

POSITIONAL = ""


@dataclass(frozen=True)
class Option:
    """Marks a field of a request, or a parameter of a command, as something that users give."""

    help: str
    shown: str | None = None  # what --help calls its value
    read: Callable[[Any], Any] | None = None  # turns what was given into the field's type
    least: int | None = None
    most: int | None = None
    name: str | None = None  # for users, where that is not the field's
    flag: str | None = None  # where that is not `--name`, or POSITIONAL


@dataclass(frozen=True)
class Declared:
    """An option, with what its field says of it."""

    name: str
    kind: Any
    default: Any  # `inspect.Parameter.empty` if it must be given
    option: Option

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}" if self.option.flag is None else self.option.flag

    def value(self, given: Any) -> Any:
        if not self.is_required and given in (None, ""):
            return self.default
        least, most = self.option.least, self.option.most
        if least is not None and (given < least or (most is not None and given > most)):
            limit = f"of {least} or more" if most is None else f"from {least} to {most}"
            raise UsageError(f"{self.flag}: give a number {limit}.")
        return self.option.read(given) if self.option.read else given


def _declared(parameter: inspect.Parameter) -> Declared | None:
    if get_origin(parameter.annotation) is not Annotated:
        return None
    kind, option = get_args(parameter.annotation)
    return Declared(option.name or parameter.name, kind, parameter.default, option)


def options_of(target: Callable[..., Any]) -> Iterator[Declared]:
    """Of a request, or of a function. A parameter that is a request stands for all of its own."""
    for parameter in inspect.signature(target).parameters.values():
        if declared := _declared(parameter):
            yield declared
        elif isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            yield from options_of(parameter.annotation)


def with_options(target: Callable[..., Result], given: Mapping[str, Any]) -> Result:
    """Makes the request, or calls the function, from values for `options_of(target)`."""
    arguments = {}
    for name, parameter in inspect.signature(target).parameters.items():
        if declared := _declared(parameter):
            if declared.name in given:
                arguments[name] = declared.value(given[declared.name])
        elif isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            arguments[name] = with_options(parameter.annotation, given)
    return target(**arguments)


def _time(flag: str, given: str | date) -> datetime:
    """On the data's own clock, as every time is."""
    try:
        moment = datetime.fromisoformat(str(given).strip())
    except ValueError:
        remedy = 'write 2024-03-01, which is YYYY-MM-DD, or "2024-03-01 08:00".'
        raise UsageError(f'{flag} "{given}": {remedy}') from None
    if moment.tzinfo or moment.year >= 9000:
        raise UsageError(f"{flag}: give a time on the data's own clock, with no offset.")
    return moment


def first_instant(given: str | date) -> datetime:
    return _time("--from", given)


def last_instant(given: str | date, flag: str = "--as-of") -> datetime:
    """A date means the close of that day."""
    moment, is_date = _time(flag, given), len(str(given).strip()) <= len("2024-03-01")
    return datetime.combine(moment, time.max) if is_date else moment


def length_in_days(given: str | float, flag: str = "--horizon") -> float:
    try:
        days = parse_days(str(given))
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
    if days < 0:
        raise UsageError(f"{flag}: a length of time cannot be negative.")
    return days


def as_destination(given: str | os.PathLike[str]) -> Path | str:
    """From here on, only a URL is a `str`. It may hold a password, so show it by `shown`."""
    if is_url(given):
        return str(given)
    if is_broken_url(Path(given)):
        raise UsageError(
            "--to is neither a path nor a URL. Write a URL as scheme://user@host/name, and in "
            "Python give it as a str."
        )
    return Path(given)


DATA_HELP = "A folder, zip, workbook or database file, or the URL of a database or bucket."
_PRESETS = "mimic-iv, mimic-iii, omop, synthea, meds, eicu or fhir. Detected if not given."
_TO = (
    "A .parquet or .csv file, or the URL of a table (postgresql://host/db?table=risks) or of an "
    "object (s3://bucket/risks.csv)."
)
_RARE = "Write the zip although parts of the model rest on fewer than 11 subjects."

Delivery = Annotated[Data, Option(DATA_HELP, "DATA", as_data, flag=POSITIONAL)]
Out = Annotated[Path, Option("The output folder.", "OUT", Path)]
ExistingOut = Annotated[Path, Option("An output folder.", "OUT", Path, flag=POSITIONAL)]
Preset = Annotated[str | None, Option(_PRESETS, "NAME")]
ConfigFile = Annotated[Path | None, Option("Default: DATA/ehrpipe.yaml.", "FILE", Path)]
TaskName = Annotated[
    str | None, Option("The task, where the folder has several.", "NAME", os.fspath)
]
Overrides = Annotated[
    tuple[str, ...],
    Option("Settings to change, each as key=value.", "KEY=VALUE", tuple, flag="--set"),
]
AllowRare = Annotated[bool, Option(_RARE)]
NoPrefect = Annotated[bool, Option("Run the same stages without Prefect.")]


@dataclass(frozen=True)
class Request:
    """A delivery, and the settings by which it is read."""

    command: ClassVar[str]  # its flow is named for this

    data: Delivery = field(repr=False)  # a URL may hold a password
    _: KW_ONLY
    preset: Preset = None
    config: ConfigFile = None
    task: Annotated[
        str | None, Option("mortality (the default), readmission or a task file.", read=os.fspath)
    ] = None
    overrides: Overrides = ()
    accept_drift: Annotated[bool, Option("Make this delivery the new baseline for drift.")] = False
    data_docs: Annotated[bool, Option("Also build Great Expectations' Data Docs.")] = False


@dataclass(frozen=True)
class ValidateRequest(Request):
    command = "validate"

    out: Out


class PrepareRequest(ValidateRequest):
    command = "prepare"


class RunRequest(ValidateRequest):
    command = "run"


class PretrainRequest(ValidateRequest):
    command = "pretrain"


@dataclass(frozen=True)
class TrainRequest:
    out: ExistingOut
    run: Annotated[str | None, Option("The prepared run. Default: the latest.", "ID", str)] = None
    overrides: Overrides = ()
    task: TaskName = None


@dataclass(frozen=True)
class ModelRequest(Request):
    """A delivery for a trained model, which brings its own task and most of the settings."""

    model: Annotated[Path, Option("A model's zip, or the output folder that holds it.", "M", Path)]
    _: KW_ONLY
    preset: Annotated[str | None, Option("Only if the layout is not the model's.", "NAME")] = None
    task: TaskName = None
    accept_drift: Annotated[bool, Option("Score data that is unlike the model's.")] = False
    data_docs: bool = False  # no option here
    opened: "Scorer | None" = field(default=None, repr=False)  # `model`, if the caller has it open


@dataclass(frozen=True)
class Worklist:
    """Whom `predict` lists, where it ranks the subjects who are still at risk."""

    as_of: Annotated[
        datetime | None, Option("Of the list. Default: the end of the data.", "TIME", last_instant)
    ] = None
    top: Annotated[int | None, Option("List only so many subjects.", least=1)] = None
    reasons: Annotated[int, Option("For each subject.", least=0)] = 3
    outcome: Annotated[str | None, Option("To rank by. Default: the first.", "NAME")] = None
    horizon_days: Annotated[
        float | None,
        Option(
            "To rank by, as 30 or 6h. Default: the longest.", "DAYS", length_in_days, name="horizon"
        ),
    ] = None
    max_age_days: float | None = None  # of the data, at `as_of` or on the day in the file's name
    named_day: date | None = None

    def if_wanted(self, is_wanted: bool) -> "Worklist | None":
        if not is_wanted and self != Worklist():
            raise UsageError("--as-of, --top, --reasons, --outcome and --horizon need --worklist.")
        return self if is_wanted else None


@dataclass(frozen=True)
class PredictRequest(ModelRequest):
    command = "score"

    to: Annotated[Path | str | None, Option(_TO, "PLACE", as_destination)] = field(
        default=None, repr=False
    )
    latest_only: Annotated[
        bool, Option("Score only each subject's latest landmark.", flag="--latest")
    ] = False
    embeddings: Annotated[bool, Option("Add the visit embeddings.")] = False
    worklist: Worklist | None = None
    # No option, since Prefect would store the ID among a flow's parameters.
    subject: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class LabelledRequest(ModelRequest):
    """A delivery whose outcomes are known, so that the model's risks can be held against them."""

    from_date: Annotated[
        datetime | None,
        Option("Leave out landmarks before this YYYY-MM-DD.", "DATE", first_instant, flag="--from"),
    ] = None


@dataclass(frozen=True)
class EvaluateRequest(LabelledRequest):
    command = "evaluate"

    out: Annotated[Path, Option("A folder for the evaluation.", "DIR", Path)]


@dataclass(frozen=True)
class MonitorRequest(EvaluateRequest):
    command = "monitor"

    model: Annotated[Path, Option("The output folder whose scores are judged.", "OUT", Path)]
    _: KW_ONLY
    from_date: Annotated[
        datetime | None,
        Option("Default: the first that can be judged.", "DATE", first_instant, flag="--from"),
    ] = None


@dataclass(frozen=True)
class Limits:
    """What the monitor accepts."""

    min_auc: Annotated[float, Option("The lowest AUC that is accepted.")] = 0.5
    max_auc_drop: Annotated[float, Option("From its AUC on held_out.")] = 0.05
    min_observed_expected: Annotated[float, Option("Lower limit of the ratio.")] = 0.75
    max_observed_expected: Annotated[float, Option("Upper limit of the ratio.")] = 1.33
    # Fewer would raise alarms by chance.
    min_events: Annotated[int, Option("Observed or expected, to judge by.", least=1)] = 50
    max_unjudged_days: Annotated[int, Option("Beyond the shortest horizon.")] = 90
    outcome_delay_days: Annotated[int, Option("How late outcomes reach the data.", least=0)] = 0


@dataclass(frozen=True)
class RecalibrateRequest(LabelledRequest):
    command = "recalibrate"

    to: Annotated[Path, Option("The new model to write.", "ZIP", Path)]
    allow_rare: AllowRare = False


@dataclass(frozen=True)
class ServeRequest:
    """Any of its URLs may hold a password."""

    data: Annotated[Data, Option(f"Where deliveries arrive. {DATA_HELP}", read=as_data)] = field(
        repr=False
    )
    out: Out
    config: ConfigFile = None
    to: Annotated[
        str | None,
        Option("A file, table or object for the scores. Default: OUT/scores.parquet.", "PLACE"),
    ] = field(default=None, repr=False)
    notify: Annotated[
        tuple[str, ...],
        Option("Is told of failed, late and missing runs. It may be repeated.", "URL", tuple),
    ] = field(default=(), repr=False)
    port: Annotated[int, Option("On 127.0.0.1. 0 is any free one.", least=0, most=65535)] = 4200
    deployments: Annotated[Path | None, Option("Your own copy of prefect.yaml.", "FILE", Path)] = (
        None
    )
