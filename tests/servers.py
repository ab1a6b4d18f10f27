"""Real PostgreSQL and S3 servers on 127.0.0.1, for the tests and the benchmark."""

import json
import os
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
PASSWORD = "s3cret-Pa55"
S3_KEY, S3_SECRET = "ehrpipe-test-key", "ehrpipe/test+secret"


def program(name):
    """From .ci/run's folder, Debian's PostgreSQL or the PATH. None if it is absent."""
    own = Path(os.environ.get("EHRPIPE_TEST_SERVERS", ROOT / "build" / "servers")) / "bin"
    folders = [own, *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)]
    return shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


@contextmanager
def _running(command, log, is_ready, stop, **options):
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        deadline = time.monotonic() + 120
        while not is_ready():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.2)
        yield
    finally:
        server.send_signal(stop)
        server.wait()


@contextmanager
def failing_link(port, after_bytes):
    """Yields a port that leads to a server's, until so many bytes have come back through it."""
    left = after_bytes

    def passes(size, is_answer):
        nonlocal left
        was_open, left = left > 0, left - size * is_answer
        return was_open

    with _link(port, passes) as link:
        yield link


@contextmanager
def stalling_link(port, after_bytes):
    """The same, but it hangs once so many bytes were sent. Also yields an event for that."""
    left, stalled, ended = after_bytes, threading.Event(), threading.Event()

    def passes(size, is_answer):
        nonlocal left
        if (left := left - size * (not is_answer)) < 0:
            stalled.set()
            ended.wait()
        return left >= 0

    with _link(port, passes) as link:
        try:
            yield link, stalled
        finally:
            ended.set()


@contextmanager
def _link(port, passes):
    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
                while True:
                    for end in select.select([self.request, server], [], [])[0]:
                        if not ((chunk := end.recv(2**16)) and passes(len(chunk), end is server)):
                            return
                        (self.request if end is server else server).sendall(chunk)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as link:
        link.daemon_threads = True
        threading.Thread(target=link.serve_forever).start()
        try:
            yield link.server_address[1]
        finally:
            link.shutdown()


@contextmanager
def postgres_server():
    """Yields the URL of its superuser, without a database's name."""
    with restartable_postgres() as (url, _):
        yield url


@contextmanager
def restartable_postgres():
    """Also yields a function that stops the server, and starts it again so many seconds later."""
    import psycopg

    (port,) = free_ports(1)
    url = f"postgresql://postgres:{PASSWORD}@127.0.0.1:{port}"

    def is_ready():
        try:
            return psycopg.connect(f"{url}/postgres").close() is None
        except psycopg.OperationalError:
            return False

    with TemporaryDirectory() as name:
        folder, options = Path(name), {"cwd": name}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            options["user"] = "nobody"
            for path in (folder, folder / "password"):
                shutil.chown(path, "nobody")
        setup = "-D data -U postgres -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        subprocess.run(
            [program("initdb"), *setup.split()], check=True, capture_output=True, **options
        )
        settings = f"-D data -h 127.0.0.1 -p {port} -c unix_socket_directories= -c fsync=off"
        command = [program("postgres"), *settings.split()]
        running = ExitStack()

        def restart(seconds=0):
            running.close()
            time.sleep(seconds)
            server = _running(command, folder / "log", is_ready, signal.SIGINT, **options)
            running.enter_context(server)

        with running:
            restart()
            yield url, restart


@contextmanager
def s3_server():
    """Yields SeaweedFS's endpoint, and a file system that may write there."""
    import s3fs

    services = [
        f"{s}.port{grpc}" for s in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")
    ]
    ports = dict(zip(services, free_ports(len(services)), strict=True))
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    store = s3fs.S3FileSystem(
        key=S3_KEY, secret=S3_SECRET, endpoint_url=endpoint, use_listings_cache=False
    )

    def is_ready():
        try:
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            store.makedirs("hospital", exist_ok=True)
            store.pipe("hospital/ready", b"x" * 100_000)
        except OSError:
            return False
        return True

    with TemporaryDirectory() as name:
        folder = Path(name)
        keys = [{"accessKey": S3_KEY, "secretKey": S3_SECRET}]
        identity = {
            "name": "test",
            "credentials": keys,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            *(program("weed"), "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={name}"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=30"),
            *("-volume.minFreeSpace=0", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
            *(f"-filer.localSocket={name}/filer.sock", f"-s3.localSocket={name}/s3.sock"),
            *(f"-{service}={port}" for service, port in ports.items()),
        ]
        with _running(command, folder / "log", is_ready, signal.SIGKILL, cwd=name):
            yield endpoint, store
