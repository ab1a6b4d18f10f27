"""The command line. It uses the standard library alone, so that it starts on a bare GPU image."""

import errno
import gc
import os
import signal
import sys

from ehrpipe.cli.arguments import parser
from ehrpipe.cli.terminal import show
from ehrpipe.errors import EhrpipeError, UsageError

INTERRUPTED = 130


def _explain(error: Exception) -> tuple[str, int]:
    from ehrpipe.errors import without_values

    safe = without_values(error, "ehrpipe")
    if isinstance(safe, EhrpipeError):
        return str(safe), safe.exit_code
    if not isinstance(safe, OSError):
        raise safe
    if safe.errno == errno.ENOSPC:
        problem = "The disk is full. Free some space (`ehrpipe clean` may help)"
    else:
        problem = f"{safe.filename or 'A file'}: {safe.strerror}. Correct that"
    return f"{problem} and run the same command again.", UsageError.exit_code


def main() -> None:
    options = vars(parser().parse_args())
    from ehrpipe.training.distributed import under_torchrun

    # A rank that waits for its peers runs no Python, so torchrun could not stop it with a handler.
    if not under_torchrun():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    # OpenMP's threads spin while they wait. Where another process shares the cores, the default
    # spin makes training tens of times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    try:
        options.pop("action")(**options)
    except KeyboardInterrupt:
        show("Interrupted. The same command carries on from here.", error=True)
        os._exit(INTERRUPTED)  # stages still running in threads have committed nothing
    except BrokenPipeError:
        os._exit(0)  # as in `ehrpipe inspect ... | head`
    except Exception as error:
        message, code = _explain(error)
        show(f"error: {message}", error=True)
        sys.exit(code)
    gc.freeze()  # or the interpreter spends a second collecting on its way out
    sys.exit(0)
