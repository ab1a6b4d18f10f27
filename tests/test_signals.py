import subprocess
import sys

SIGNALLED_IN_A_DESTRUCTOR = """
import signal, sys, time
from ehrpipe import cli

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def wait():
    Garbage()
    time.sleep(60)

cli.COMMANDS, sys.argv = [wait], ["ehrpipe", "wait"]
cli.main()
"""


def test_a_signal_that_lands_in_a_destructor_still_ends_the_command():
    command = [sys.executable, "-c", SIGNALLED_IN_A_DESTRUCTOR]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False)
