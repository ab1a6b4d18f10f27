"""Hidden work folders. They hold patients' rows, so none may outlive its command for long."""

import glob
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from ehrpipe.store.documents import PARTIAL
from ehrpipe.store.folder import MARKER, Folder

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


def remove_abandoned(folders: Iterable[Path]) -> None:
    """The system frees the lock of a command that was killed, and so tells it from a live one."""
    from filelock import FileLock

    for root in list(folders):
        with suppress(OSError):  # it is in use, gone, or another user's
            if (root / MARKER).is_file() and not (root.is_symlink() or (root / "runs").exists()):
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
