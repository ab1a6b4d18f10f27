"""Runs the command line, and is killed while the named stage has written but not committed."""

import os
import signal
import sys

from ehrpipe.cli import main
from ehrpipe.stages import builder, publishing
from ehrpipe.store.entries import Job

stage = sys.argv.pop(1)
build_entry = builder.build_entry


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def fatal(out, job):
    if job.stage == stage:
        job = Job(
            job.stage, job.part, job.inputs, lambda folder, build=job.build: die(build(folder))
        )
    return build_entry(out, job)


builder.build_entry = fatal
if stage == "publish":
    publishing.write_text = die
main()
