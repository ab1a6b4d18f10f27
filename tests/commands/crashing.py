"""Runs the command line once for each named stage, and prints how each of those processes ended.

Each is killed while its stage has written but not committed. They are forked, so that the
libraries are imported only once.
"""

import os
import signal
import sys

import great_expectations  # noqa: F401
import pandera.polars  # noqa: F401
import torch._dynamo  # noqa: F401

import ehrpipe.commands.prepare  # noqa: F401
from ehrpipe.cli import main
from ehrpipe.engine.stage import Job
from ehrpipe.store import publish

fill = Job.fill


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def fatal(job, folder):
    facts = fill(job, folder)
    return die() if job.stage.name == stage else facts


Job.fill = fatal
for stage in sys.argv.pop(1).split(","):
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    if stage == "publish":
        publish.write_text = die
    sys.exit(main())
