"""Runs the command line, and is killed while the named stage has written but not committed."""

import os
import signal
import sys

from ehrpipe.cli import main
from ehrpipe.engine.stage import Job
from ehrpipe.store import publish

stage = sys.argv.pop(1)
fill = Job.fill


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def fatal(job, folder):
    facts = fill(job, folder)
    return die() if job.stage.name == stage else facts


Job.fill = fatal
if stage == "publish":
    publish.write_text = die
main()
