"""Object stores, through fsspec. A command downloads the objects that it reads, each once."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import IO, Any, TypeVar, cast
from urllib.parse import parse_qsl, unquote

from ehrpipe.errors import ConnectionLostError, DataError, EhrpipeError, UsageError, needs_extra
from ehrpipe.locations import Data, is_url, shown, split_url, without_secrets
from ehrpipe.sources.databases.snapshot import Snapshot
from ehrpipe.sources.files.compression import LocalBlob, PackedFile
from ehrpipe.sources.files.folders import ENDINGS, SourceFile, as_parts, zip_members

T = TypeVar("T")

_BLOCK_BYTES = 2**20
_DOWNLOAD_BYTES = 2**25
_NEW_PART = re.compile(rf".*/[^_./][^/]*({ENDINGS.pattern}|\.jsonl?)|.*/[^_./][^./]*(\.\d+)?")
_VERSION_KEYS = ("etag", "generation", "mtime", "created")  # the first that a store gives


@dataclass(frozen=True)
class Store:
    url: str = field(repr=False)  # may hold a key
    filesystem: Any = field(compare=False, repr=False)
    root: str
    listed: set[str] = field(default_factory=set, compare=False, repr=False)  # at first

    @cached_property
    def cached_fetch(self) -> Callable[["StoredObject", int, int], bytes]:
        """A header is opened several times, and each would cost a request."""
        return lru_cache(maxsize=16)(StoredObject.fetch)

    def listing(self) -> dict[str, "StoredObject"]:
        found = {}
        with self.translated(shown(self.url)), suppress(FileNotFoundError):
            self.filesystem.invalidate_cache()
            found = self.filesystem.find(self.root, detail=True)
        return {
            path: StoredObject(self, path, info["size"], _version(info))
            for path, info in sorted(found.items())
            if not path.endswith("/")
        }

    @contextmanager
    def translated(self, place: str) -> Iterator[None]:
        try:
            yield
        except EhrpipeError:
            raise
        except Exception as error:  # each store's library has its own
            # An object that has become shorter has no bytes in the range that we ask for.
            if isinstance(error, FileNotFoundError) or "InvalidRange" in str(error.__cause__):
                raise _changed(place) from None
            words = without_secrets(f"{type(error).__name__}: {error}", self.url).rstrip(".")
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise UsageError(
                    f"{place}: the store refused access ({words}). Check the keys, which for S3 "
                    "come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
                ) from None
            raise ConnectionLostError(
                f"{place}: the connection to the store failed ({words}). Run the command again."
            ) from None


@dataclass(frozen=True)
class StoredObject:
    """A `Blob`, as the listing showed it."""

    store: Store
    path: str
    size: int
    version: str

    def open(self) -> IO[bytes]:
        """For its header. On the store's own files, a lost connection would pass for damage."""
        from fsspec.spec import AbstractBufferedFile

        options = {"block_size": _BLOCK_BYTES, "cache_type": "blockcache", "size": self.size}
        return cast(IO[bytes], AbstractBufferedFile(self, self.path, **options))

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        """All that fsspec's file asks of a file system."""
        return self.store.cached_fetch(self, start, end - start)

    def fetch(self, start: int, length: int) -> bytes:
        end = min(start + length, self.size)
        with self.store.translated(self.path):
            fetched = cast(bytes, self.store.filesystem.cat_file(self.path, start=start, end=end))
        if len(fetched) != end - start:
            raise _changed(self.path)
        return fetched

    def fingerprint(self) -> str:
        return hashlib.sha256(self.stamp().encode()).hexdigest()

    def stamp(self) -> str:
        return f"{self.path} {self.size} {self.version}"

    def download(self, snapshot: Snapshot) -> LocalBlob:
        path = snapshot.new_path()
        with path.open("wb") as copy:
            for start in range(0, self.size, _DOWNLOAD_BYTES):
                copy.write(self.fetch(start, _DOWNLOAD_BYTES))
        return LocalBlob(path)


def _version(info: dict[str, Any]) -> str:
    details = {key.lower(): value for key, value in info.items()}
    return next((str(details[key]) for key in _VERSION_KEYS if key in details), "")


def _changed(place: str) -> DataError:
    return DataError(
        f"{place}: the object was replaced or removed while it was being read. "
        "Run again once the delivery is complete."
    )


def local(part: T, snapshot: Snapshot) -> T:
    """The same part, read from a download if it lies in a store."""
    if not (isinstance(part, PackedFile) and isinstance(blob := part.blob, StoredObject)):
        return part
    downloaded = snapshot.once(blob.store, lambda: _checked_at_end(blob.store, snapshot))
    downloaded.add(blob)
    return replace(part, blob=snapshot.once(blob, lambda: blob.download(snapshot)))


def _checked_at_end(store: Store, snapshot: Snapshot) -> set[StoredObject]:
    """A store has no transactions, but a second listing shows that the downloads fit together."""
    downloaded: set[StoredObject] = set()

    def check(kind: type[BaseException] | None, *_: object) -> None:
        # Also after a fault in the data: an object that was replaced may look damaged.
        if kind in (None, DataError):
            now = store.listing()
            for blob in downloaded:
                if now.get(blob.path) != blob:
                    raise _changed(blob.path)
            # A Delta table that grows was read as of one version.
            logged = tuple({p.partition("_delta_log/")[0] for p in now if "_delta_log/" in p})
            for path in sorted(now.keys() - store.listed):
                if _NEW_PART.fullmatch(path.lower()) and not path.startswith(logged):
                    raise DataError(
                        f"{path}: the object was added while the data was being read. "
                        "Run again once the delivery is complete."
                    )

    snapshot.push(check)
    return downloaded


def is_store(url: str) -> bool:
    import fsspec

    return split_url(url)[0] in fsspec.available_protocols()


def open_store(url: str) -> Store:
    import fsspec

    scheme, user, password, rest = split_url(url)
    address, options = url, {}
    if scheme in ("s3", "s3a"):
        with needs_extra("s3", "S3"):
            import s3fs  # noqa: F401
        path, _, query = rest.partition("?")
        address, options = f"{scheme}://{path}", dict(parse_qsl(query))
        if unknown := set(options) - {"endpoint_url", "profile"}:
            raise UsageError(
                f'{shown(url)}: "{min(unknown)}" is unknown. Use endpoint_url or profile.'
            )
        if user:
            options |= {"key": unquote(user), "secret": unquote(password)}
    try:
        # A cached file system would keep the listing and the keys of an earlier command.
        filesystem, root = fsspec.url_to_fs(address, skip_instance_cache=True, **options)
    except ImportError as error:
        raise UsageError(f"{shown(url)}: {error}. Install that with pip.") from None
    except Exception as error:
        words = without_secrets(str(error), url)
        raise UsageError(f"{shown(url)}: cannot be opened ({words}). Check the URL.") from None
    return Store(url, filesystem, root.rstrip("/"))


def read_from_store(data: Data, name: str, most_bytes: int) -> bytes | None:
    """A small file at the top of the data, if that is in a store and has one."""
    if not (is_url(data) and is_store(str(data))):
        return None
    store = open_store(str(data))
    with store.translated(shown(data)), suppress(FileNotFoundError, NotADirectoryError):
        return cast(bytes, store.filesystem.head(f"{store.root}/{name}", most_bytes))
    return None


def list_objects(store: Store) -> list[SourceFile]:
    objects = store.listing()
    store.listed.update(objects)
    if not objects:
        raise UsageError(
            f"{shown(store.url)} does not exist, or holds nothing. Check the bucket and the prefix."
        )
    if list(objects) == [store.root] and store.root.lower().endswith(".zip"):
        archive = objects[store.root]
        return as_parts(zip_members(SourceFile("", archive, (), archive.size)))
    return as_parts(
        SourceFile(path.removeprefix(f"{store.root}/"), blob, (), blob.size)
        for path, blob in objects.items()
    )
