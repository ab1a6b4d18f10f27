"""The command line. It uses the standard library alone, so that it starts on a bare GPU image."""

import gc
import os
import signal
import sys

from ehrpipe.cli.arguments import parser
from ehrpipe.cli.progress import showing_progress
from ehrpipe.cli.terminal import show
from ehrpipe.errors import EhrpipeError, explain, without_values

INTERRUPTED = 130


def main() -> None:
    options = vars(parser().parse_args())
    # By default Polars hands memory back after 0.5 s, and each stage must then fault it in again.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:3000")
    from ehrpipe.model.behrt.distributed import under_torchrun
    from ehrpipe.validation import gx_host

    # A rank that waits for its peers runs no Python, so torchrun could not stop it with a handler.
    if not under_torchrun():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    # OpenMP's threads spin while they wait. Where another process shares the cores, the default
    # spin makes training tens of times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # This process is ours. Its libraries make a million objects on import, and none is garbage.
    gc.set_threshold(100_000)
    # While one thread imports, each call that another makes into Polars would else wait 5 ms.
    sys.setswitchinterval(0.0002)
    try:
        with showing_progress(), gx_host.in_second_process():
            options.pop("action")(**options)
    except KeyboardInterrupt:
        show("Interrupted. The same command carries on from here.", error=True)
        os._exit(INTERRUPTED)  # stages still running in threads have committed nothing
    except Exception as error:
        safe = without_values(error, "ehrpipe")
        if not isinstance(safe, EhrpipeError | OSError):
            raise  # under EHRPIPE_DEBUG
        explanation = explain(safe)
        show(f"error: {explanation.message}", error=True)
        sys.exit(explanation.exit_code)
    gc.freeze()  # or the interpreter spends a second collecting on its way out
    sys.exit(0)
