"""The command line. It uses the standard library alone, so that it starts on a bare GPU image."""

import gc
import os
import signal
import sys
import threading
from argparse import SUPPRESS, ArgumentParser
from typing import Any, Literal, get_args, get_origin

from ehrpipe import __version__
from ehrpipe.cli.commands import COMMANDS
from ehrpipe.cli.terminal import show, showing_progress
from ehrpipe.engine.request import POSITIONAL, Declared, options_of, with_options
from ehrpipe.errors import EhrpipeError, explain, without_values
from ehrpipe.schemas.lean_import import in_own_process

INTERRUPTED = 130


def _add_flag(parser: ArgumentParser, declared: Declared) -> None:
    kind, option = declared.kind, declared.option
    how: dict[str, Any] = {"help": option.help, "metavar": option.shown}
    if kind is bool:
        how = {"help": option.help, "action": "store_true"}
    elif kind == int | None:
        how |= {"type": int, "metavar": "N"}
    elif kind in (int, float):
        how = {"type": kind, "metavar": "N", "help": f"{option.help} Default: {declared.default}."}
    elif get_origin(kind) is tuple:
        how["action"] = "append"
    elif get_origin(kind) is Literal:
        how["choices"] = get_args(kind)
    if declared.flag == POSITIONAL:
        parser.add_argument(declared.name, **how)
    else:
        how |= {"dest": declared.name, "required": declared.is_required, "default": SUPPRESS}
        parser.add_argument(declared.flag, **how)


def _parser() -> ArgumentParser:
    top = ArgumentParser(
        "ehrpipe",
        description="From raw hospital records to validated tensors and a BEHRT survival model.",
    )
    top.add_argument("--version", action="version", version=f"ehrpipe {__version__}")
    top.set_defaults(action=top.print_help)
    choices = top.add_subparsers(title="commands", metavar="COMMAND", prog="ehrpipe")
    for command in COMMANDS:
        name, text = command.__name__.replace("_", "-"), command.__doc__
        # An abbreviation would stop working once a later release adds a flag that starts alike.
        parser = choices.add_parser(name, help=text, description=text, allow_abbrev=False)
        parser.set_defaults(action=command)
        for declared in options_of(command):
            _add_flag(parser, declared)
    return top


def _options() -> dict[str, Any]:
    """A stray value is not quoted, since it may be a subject's ID or hold a password."""
    parser = _parser()
    options, stray = parser.parse_known_args()
    if stray:
        words = (word.partition("=")[0] if word.startswith("--") else "VALUE" for word in stray)
        parser.error(
            f"unrecognized arguments: {' '.join(words)}. Give each value its own flag, and quote "
            "one that holds spaces. `ehrpipe COMMAND --help` lists the flags."
        )
    return vars(options)


def _repeat_lost_signal(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops what a signal's handler raises while a destructor runs, so it is sent again."""
    # In a flow, Prefect's handler raises an exception of its own, which names the signal.
    if isinstance(lost.exc_value, KeyboardInterrupt) or hasattr(lost.exc_value, "signal"):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        sys.__unraisablehook__(lost)


def main() -> None:
    options = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _repeat_lost_signal
    # OpenMP's threads spin while they wait. Where another process shares the cores, the default
    # spin makes training tens of times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # This process is ours. Its libraries make a million objects on import, and none is garbage.
    gc.set_threshold(100_000)
    in_own_process.set()
    try:
        with showing_progress():
            with_options(options.pop("action"), options)
    except KeyboardInterrupt:
        show("Interrupted. The same command carries on from here.", error=True)
        os._exit(INTERRUPTED)  # stages still running in threads have committed nothing
    except Exception as error:
        safe = without_values(error, "ehrpipe")
        if not isinstance(safe, EhrpipeError | OSError):
            raise  # under EHRPIPE_DEBUG
        explanation = explain(safe)
        show(f"error: {explanation}", error=True)
        sys.exit(explanation.exit_code)
    gc.freeze()  # or the interpreter goes through all those objects on its way out
    sys.exit(0)
