"""In a new network namespace: `isolated.py COUNTS COMMAND...` raises loopback and runs a command.

COUNTS gets the kernel's counts of sends that found no route, which cover native code as well.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    code = subprocess.call(sys.argv[2:])
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    counts = dict(zip(names, values, strict=True))
    if (version_6 := Path("/proc/net/snmp6")).exists():
        counts |= dict(line.split() for line in version_6.read_text().splitlines())
    unrouted = {name: int(count) for name, count in counts.items() if name.endswith("OutNoRoutes")}
    Path(sys.argv[1]).write_text(json.dumps(unrouted))
    sys.exit(code)
