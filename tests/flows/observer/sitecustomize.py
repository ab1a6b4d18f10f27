"""On PYTHONPATH, makes every Python process write down whom it tries to reach or look up."""

import json
import os
import sys

_LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_log = os.open(os.environ["OBSERVER_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _write(**entry):
    os.write(_log, f"{json.dumps(entry, default=bytes.decode)}\n".encode())


def _observe(event, arguments):
    if event in _LOOKUPS:
        _write(host=arguments[0], port=None)
    elif event in _SENDS and isinstance(arguments[1], tuple):
        _write(host=arguments[1][0], port=arguments[1][1])


_write(process=" ".join(sys.orig_argv))
sys.addaudithook(_observe)
