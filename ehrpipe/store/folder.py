"""An output folder: its layout, who may read it, and the lock that gives it one writer."""

import glob
import hashlib
import logging
import os
import re
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.store.documents import PARTIAL, read_document, write_document

logger = logging.getLogger(__name__)

MARKER, MANIFEST = "ehrpipe-runs.json", "manifest.json"
ISSUED = "ehrpipe-issued"
_OWN_FOLDERS = ("store", "runs", "pins", "checkpoints", "work", "gx", "data-docs", ISSUED)
REPORT, SUMMARY, PREDICTIONS = "report.html", "summary.json", "predictions.parquet"
REJECTS, FAULTY_ROWS = "rejects.parquet", "faulty_rows.csv"
PROMOTIONS = "ehrpipe-models.json"
PUBLISHED = ".published"  # lists the copies of results, with their digests
TASKS = "tasks"  # users keep task files in a folder of this name, so it is not ours alone
# All that ehrpipe writes at the top of an output folder, but for hidden files.
OWN_NAMES = (*_OWN_FOLDERS, MARKER, PROMOTIONS, REPORT, SUMMARY, PREDICTIONS, REJECTS, FAULTY_ROWS)
WAIT_SECONDS = 3600  # that a command with no settings waits for a run that holds the folder

# Users keep files among ours, so only these names are ever cleared away.
UNFINISHED = re.compile(rf"\..+\.[a-z0-9_]{{8}}{re.escape(PARTIAL)}(\.old)?")
_PLAIN_NAME = re.compile(r"\w([\w .-]{0,58}\w)?")
_KEY = re.compile("[0-9a-f]{24}")
_SCORING = ".scoring"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def task_folder(name: str) -> str:
    """Within the output folder. No plain name has a `~`, so two names never share a folder."""
    if not _PLAIN_NAME.fullmatch(name):
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
        name = re.sub(r"\W+", "-", name)[:40].strip("-") + f"~{digest[:12]}"
    return f"{TASKS}/{name}"


@dataclass(frozen=True)
class Folder:
    root: Path
    shared: bool = False  # with the owner's group

    @classmethod
    def open(cls, root: Path) -> "Folder":
        if out := cls.around_task(root):
            raise UsageError(
                f"{root} holds only copies of a task's results. Give {out.root}, and choose the "
                "task with --task (in Python, task=)."
            )
        if not (root / MARKER).is_file():
            raise UsageError(
                f"{root} holds no ehrpipe run. Give the folder that was --out of "
                "`ehrpipe prepare` or `ehrpipe run`."
            )
        return cls(root.resolve(), bool((root / MARKER).stat().st_mode & stat.S_IRGRP))

    @classmethod
    def around_task(cls, path: Path) -> "Folder | None":
        """The output folder, if the path is OUT/tasks/NAME."""
        tasks = path.resolve().parent
        is_inside = tasks.name == TASKS and (tasks.parent / MARKER).is_file()
        return cls.open(tasks.parent) if is_inside and not (path / MARKER).exists() else None

    @classmethod
    def create(cls, root: Path, *, shared: bool | None = None) -> "Folder":
        if shared is None:
            shared = (root / MARKER).is_file() and cls.open(root).shared
        folder = cls(root.resolve(), shared)
        if root.exists() and not root.is_dir():
            raise UsageError(f"{root} is a file. Give a folder for --out.")
        root.mkdir(parents=True, exist_ok=True)
        if not (root / MARKER).exists():
            names = {path.name for path in root.iterdir()}
            taken = sorted(names & set(OWN_NAMES))
            if taken and not any(root.glob("store/*/*/manifest.json")):  # ours, less its run list
                raise UsageError(
                    f'{root} has a "{taken[0]}" that ehrpipe did not make. Give --out a new folder.'
                )
            if not names:  # a folder with other things in it keeps its permissions
                folder.protect(root)
        return folder

    @property
    def file_mode(self) -> int:
        return 0o660 if self.shared else 0o600

    def protect(self, top: Path) -> None:
        """Gives a file, or a folder with all in it, to the owner or to the owner's group alone."""
        for path in (top, *top.rglob("*")):
            mode = (0o2770 if self.shared else 0o700) if path.is_dir() else self.file_mode
            with suppress(PermissionError):  # another member of the group made it
                path.chmod(mode)

    def subfolder(self, *names: str) -> Path:
        path = self.root
        for name in names:
            path /= name
            with suppress(FileExistsError):
                path.mkdir(0o700)
                self.protect(path)
        return path

    def workspace(self) -> Path:
        """A new folder on the same file system, cleared away by the next holder of the lock."""
        path = Path(tempfile.mkdtemp(PARTIAL, ".entry.", self.subfolder("work")))
        self.protect(path)
        return path

    def discard(self, path: Path) -> None:
        """Its manifest goes first, so no reader trusts what is left. A full disk allows this."""
        if path.exists():
            (path / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(path)

    def keyed_folders(self, pattern: str) -> list[Path]:
        """Entries or checkpoints, and nothing that a user has put beside them."""
        return [p for p in self.root.glob(pattern) if _KEY.fullmatch(p.name) and p.is_dir()]

    def record_files(self) -> list[Path]:
        return sorted(self.root.glob(f"runs/{'[0-9]' * 6}.json"))

    def list_records_anew(self) -> None:
        """Damaged ones too: one of them may be that of the current model."""
        runs = [path.stem for path in self.record_files()]
        write_document(self.root / MARKER, {"runs": runs}, self.file_mode)

    @contextmanager
    def locked(self, command: str, wait_seconds: float = 0) -> Iterator[None]:
        """The system frees the lock when its process ends, so a dead holder blocks nobody."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.root / ".lock", mode=self.file_mode)
        try:
            try:
                lock.acquire(timeout=0)
            except Timeout:
                if wait_seconds:
                    logger.info("Waiting for %s", self._holder())
                lock.acquire(timeout=wait_seconds)
        except Timeout:
            raise UsageError(
                f"{self.root} is in use by {self._holder()}. Wait for it to end, "
                "or let this run wait with --set output.wait_seconds=3600."
            ) from None
        try:
            self._clear_leftovers(".*", "runs/.*", "pins/.*", f"{TASKS}/*/.*")
            # A fit on another pool writes there without this lock. Timeout is an OSError.
            with suppress(OSError), self.fitting(wait_seconds=0):
                self._clear_leftovers("work/.*")
            self._adopt()
            holder = {"command": command, "host": socket.gethostname(), "pid": os.getpid()}
            with suppress(OSError):  # `clean` must work on a full disk
                write_document(self.root / ".holder", holder | {"since": now()}, self.file_mode)
            yield
        finally:
            with suppress(OSError):
                (self.root / ".holder").unlink()
            lock.release()

    @contextmanager
    def fitting(self, wait_seconds: float = -1) -> Iterator[None]:
        """Held by whoever fits the models that need no GPU, so that two pools do not both."""
        from filelock import FileLock

        with FileLock(self.root / ".fitting", wait_seconds, mode=self.file_mode):
            yield

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Held while a model of this folder scores, wherever to. Each scoring has its own lock."""
        from filelock import FileLock

        with ExitStack() as stack:
            with suppress(OSError):  # a folder that cannot be written keeps no scores either
                path = self.subfolder("work") / f"{uuid4().hex}{_SCORING}"
                stack.enter_context(FileLock(path, mode=self.file_mode))
                stack.callback(path.unlink, missing_ok=True)
            yield

    def await_scorings(self, wait_seconds: float) -> None:
        """Those that have begun. It also clears away the locks of those that were killed."""
        from filelock import FileLock, Timeout

        for path in list(self.root.glob(f"work/*{_SCORING}")):
            try:
                with FileLock(path, wait_seconds, mode=self.file_mode):
                    path.unlink(missing_ok=True)
            except Timeout:
                raise UsageError(
                    f"A model of {self.root} is still scoring. Try again when that has ended."
                ) from None

    def _holder(self) -> str:
        try:
            holder = read_document(self.root / ".holder")
        except DamagedOutputError:
            return "another run"
        return "`ehrpipe {command}` (process {pid} on {host}, since {since})".format(**holder)

    def _clear_leftovers(self, *patterns: str) -> None:
        for pattern in patterns:
            for path in self.root.glob(pattern):
                if not UNFINISHED.fullmatch(path.name):
                    continue
                with suppress(OSError):
                    if path.is_file():
                        path.unlink()
                    else:  # renamed first: a worker that outlived its run must not commit a part
                        old = path.name.removesuffix(".old") + ".old"
                        shutil.rmtree(path.rename(path.with_name(old)))

    def _adopt(self) -> None:
        if not (self.root / MARKER).exists():
            self.list_records_anew()
        elif Folder.open(self.root).shared != self.shared:
            for name in (*_OWN_FOLDERS, MARKER, PROMOTIONS, ".lock", ".fitting"):
                if (self.root / name).exists():
                    self.protect(self.root / name)
            for summary in self.root.glob(f"{TASKS}/*/{SUMMARY}"):
                self.protect(summary.parent)
            for path in filter(Path.is_dir, (self.root, self.root / TASKS)):
                if stat.S_IMODE(path.stat().st_mode) & 0o777 in (0o700, 0o770):
                    path.chmod(0o2770 if self.shared else 0o700)


WORK_FOLDERS = ".*.work"
_LOCK = ".lock"


def temporary_name() -> Path:
    """For a result that is not kept. Its work folder then lies where later commands look."""
    return Path(tempfile.gettempdir(), f"ehrpipe-{uuid4().hex}")


@contextmanager
def hidden_folder(
    to: Path, command: str, *, shared: bool = False, wait_seconds: float = 0
) -> Iterator[Folder]:
    """Beside what is to be written, and locked."""
    work = Folder(to.resolve().with_name(f".{to.name}.work"), shared)
    deadline = time.monotonic() + wait_seconds
    work.root.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        while True:
            try:
                Folder(work.root.parent, shared).subfolder(work.root.name)
                stack.enter_context(work.locked(command, max(deadline - time.monotonic(), 0)))
                break
            except FileNotFoundError:  # the command before this one has ended, and removed it
                if time.monotonic() > deadline + 1:
                    raise
        stack.callback(_remove, work.root)
        remove_abandoned(work.root.parent.glob(WORK_FOLDERS))
        yield work


def is_work_folder(root: Path) -> bool:
    """A user's own output folder may have the name of one."""
    return (root / MARKER).is_file() and not (root.is_symlink() or (root / "runs").exists())


def remove_abandoned(folders: Iterable[Path]) -> None:
    """The system frees the lock of a command that was killed, and so tells it from a live one."""
    from filelock import FileLock

    for root in list(folders):
        with suppress(OSError):  # it is in use, gone, or another user's
            if is_work_folder(root):
                with FileLock(root / _LOCK, timeout=0):
                    _remove(root)


def _remove(root: Path) -> None:
    """Under the lock, whose file goes last: a waiting command may move in at that moment."""
    half_written = root.parent.glob(f"{glob.escape(root.stem)}.????????{PARTIAL}")
    inside = [path for path in root.glob("*") if path.name not in (MARKER, _LOCK)]
    for path in (*half_written, *inside):
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()
    with suppress(OSError):
        if not any(path.exists() for path in inside):  # or else the next command tries again
            (root / MARKER).unlink(missing_ok=True)
            (root / _LOCK).unlink()
            root.rmdir()
