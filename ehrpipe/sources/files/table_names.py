"""Which parts of a delivery a mapping's `file:` stands for, and which are left unread."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from io import BufferedIOBase
from typing import cast

from ehrpipe.errors import DataError, UsageError
from ehrpipe.sources.files.folders import ENDINGS, SourceFile, is_parquet, is_superseded
from ehrpipe.sources.parts import Part, column_key

_HIDDEN = re.compile(r"(.*/)?(\.|__macosx|~\$).*", re.IGNORECASE)
# What lies beside a table's parts and holds none of its rows. Any other file that a folder or a
# pattern takes in is a part, and must be readable.
_COMPANION = re.compile(
    r"(.*/)?(_(delta_log|temporary|change_data|spark_metadata|symlink_format_manifest)/.*"
    r"|_[^/.]*|_[^/]*\.json|(readme|license|changelog|sha\d+sums|md5sums)[^/]*"
    r"|[^/]*manifest|[^/]*(manifest|schema|meta(data)?)\.json"
    r"|[^/]*\.(crc|md5|sha\d*|sig|asc|ok|done|lock|log|md|rst|pdf|docx?|html?|png|ya?ml|ini|db"
    r"|sql|py|r|sas|do|ipynb|sh|csvt))",
    re.IGNORECASE,
)
_BACKUP = re.compile(r".*(\.(bak|old|orig)|~)", re.IGNORECASE)
# Of two files with one name, such as a workbook and the CSV saved from it, this one is meant.
_USUAL = re.compile(r".*\.(csv|tsv|tab|txt|psv|parquet|pq)(\.gz|\.zip)? *|.*\.gz *", re.IGNORECASE)
_ORIGIN = re.compile(r"\.(xlsx|xpt|sas7bdat)(/[^/]*)?$", re.IGNORECASE)
_DATA_SET = re.compile(r".*\.xpt(\.\w+)?/\w+", re.IGNORECASE)  # of a SAS library


@lru_cache(maxsize=2**16)
def table_key(name: str) -> str:
    """A path without case, stray spaces, or the endings that say how it was saved."""
    parts = name.lower().replace("\\", "/").split("/")
    return "/".join(ENDINGS.sub("", part.strip()).strip() for part in parts if part != ".")


def base_name(name: str) -> str:
    return table_key(name).rpartition("/")[2]


def may_hold_rows(part: Part) -> bool:
    return not (
        _HIDDEN.fullmatch(part.name) or _COMPANION.fullmatch(part.name) or is_superseded(part)
    )


def _found(files: Sequence[Part], wanted: str) -> dict[Part, str]:
    """The files that fit at any depth, each with the folders above the part that fits."""
    expression = re.compile(f"((?:[^/]+/)*?){wanted}")
    hits = ((file, expression.fullmatch(table_key(file.name))) for file in files)
    return {file: hit[1] for file, hit in hits if hit}


def _highest(hits: dict[Part, str]) -> dict[Part, str]:
    top = min((root.count("/") for root in hits.values()), default=0)
    return {file: root for file, root in hits.items() if root.count("/") == top}


def _tables(hits: dict[Part, str]) -> dict[Part, str]:
    return {
        f: root for f, root in hits.items() if may_hold_rows(f) and not _BACKUP.fullmatch(f.name)
    }


def _by_name(files: Sequence[Part], wanted: str) -> dict[Part, str]:
    """One file, or else one folder of parts."""
    named = {f: root for f, root in _found(files, wanted).items() if not _HIDDEN.fullmatch(f.name)}
    return _highest(
        {file: root for file, root in named.items() if _USUAL.fullmatch(file.name)}
        or {file: root for file, root in named.items() if _DATA_SET.fullmatch(file.name)}
        or _tables(_found(files, f"{wanted}/.+"))
        or named
        or _tables(_found(files, rf"{wanted}\.[^/]+"))
    )


def _by_pattern(files: Sequence[Part], wanted: str) -> dict[Part, str]:
    """Every file, folder and zip that fits. `left_out` judges a higher file's deeper namesake."""
    hits = _tables(_found(files, f"{wanted}(?:/.+)?"))
    if "/" in wanted.replace("[^/]", ""):  # it says in which folder the parts lie
        hits = _highest(hits)
    namesakes: dict[str, dict[Part, str]] = defaultdict(dict)
    for file, root in hits.items():
        namesakes[table_key(file.name).removeprefix(root)][file] = root
    kept = {file for same in namesakes.values() for file in _highest(same)}
    return {file: root for file, root in hits.items() if file in kept}


def match_files(
    files: Sequence[Part], pattern: str, place: str, *, strict: bool = True
) -> list[Part]:
    """The files that a name, a folder of parts or a pattern stands for."""
    wanted = re.escape(table_key(pattern).rstrip("/"))
    wanted = wanted.replace(r"\*\*/", "(?:[^/]+/)*").replace(r"\*", "[^/]*").replace(r"\?", "[^/]")
    is_glob = "*" in pattern or "?" in pattern
    exact = [file for file in files if file.name.lower() == pattern.lower()]
    if len(exact) == 1 and ENDINGS.search(pattern.lower()):
        return exact
    if is_glob and pattern.lower().endswith(".parquet"):
        files = [file for file in files if is_parquet(file.name)]
    hits = _by_pattern(files, wanted) if is_glob else _by_name(files, wanted)
    if not hits and "." in table_key(pattern):
        hits = _by_name(files, wanted.replace(r"\.", "/"))  # schema.table
    usual = {table_key(file.name) for file in hits if _USUAL.fullmatch(file.name)}
    found = [f for f in hits if _USUAL.fullmatch(f.name) or table_key(f.name) not in usual]
    # labs_1.zip may hold labs_1.csv, which was also unpacked beside it.
    keys = [re.sub(r"(^|/)([^/]+)/\2$", r"\1\2", table_key(file.name)) for file in found]
    counts = Counter(keys)
    copies = [file for file, key in zip(found, keys, strict=True) if counts[key] > 1]
    rivals = found if not is_glob and len(set(hits.values())) > 1 else copies
    if strict and rivals:
        raise UsageError(
            f'{place}: "{pattern}" could mean {" or ".join(file.name for file in rivals[:4])}. '
            "Remove the copy, or name one file in full."
        )
    return found


def _stem(name: str, levels: int = 1) -> str | None:
    """What a table's parts share: `labs (2).csv`, `labs_2021.dat` and `labs/0.csv` give `labs`."""
    for part in table_key(name).split("/")[::-1][:levels]:
        stem = re.sub(r"[\W\d_]|copy$", "", re.sub(r"(\.[a-z]+)+$", "", part))
        if stem not in ("", "part", "data"):
            return stem
    return None


def look_alike(
    unread: Sequence[Part], read: Collection[str], patterns: Sequence[str]
) -> list[Part]:
    """The unread files whose names suggest that they belong to the table of these."""
    stems = {*map(_stem, read), *(_stem(pattern, 2) for pattern in patterns)} - {None}
    alike = {file for file in unread if _stem(file.name, 2) in stems}
    for pattern in patterns:
        alike.update(match_files(unread, table_key(pattern), "", strict=False))
    return [file for file in unread if file in alike and may_hold_rows(file)]


def left_out(
    alike: Sequence[Part], read: Sequence[Part], patterns: Sequence[str], keys: Collection[str]
) -> Part | None:
    """A file among the look-alikes whose rows would be lost. A query has no patterns and no keys.

    Files that are named in full, or by a number such as a year, were chosen from among their kin.
    """
    files = [file for file in read if isinstance(file, SourceFile)]
    if not (alike and files):
        return None
    spelled = {file.name.lower() for file in files if ENDINGS.search(file.name.lower())}
    loose = [pattern for pattern in patterns if pattern.lower() not in spelled]
    if patterns and not loose:
        return None
    globs = [pattern for pattern in loose if "*" in pattern or "?" in pattern]
    is_chosen = any(re.search(r"\d|/", name) for name in loose or [base_name(files[0].name)])
    keys = set(keys or map(column_key, files[0].header().names))
    places, stems = {table_key(file.name) for file in files}, {_stem(file.name) for file in files}

    def is_aside(name: str) -> bool:
        """A backup, the workbook of which a CSV was saved, or another table of a SAS library."""
        is_origin = _ORIGIN.search(name) and table_key(_ORIGIN.sub("", name)) in places
        is_other = _DATA_SET.fullmatch(name) and _stem(name) not in stems
        return bool(_BACKUP.fullmatch(name) or is_origin or is_other)

    for file in alike:
        if not (isinstance(file, SourceFile) and file.size) or is_aside(file.name):
            continue
        fits = any(match_files([file], pattern, "", strict=False) for pattern in globs)
        try:
            if fits or (
                not is_chosen
                and 2 * len(keys & set(map(column_key, file.header(keys).names))) > len(keys)
            ):
                base = base_name(file.name)
                twins = (f for f in files if f.size == file.size or base_name(f.name) == base)
                if _digest(file) not in map(_digest, twins):
                    return file
        except (DataError, UsageError):
            if fits:
                return file
    return None


def _digest(file: SourceFile) -> bytes:
    with file.open() as stream:
        return hashlib.file_digest(cast(BufferedIOBase, stream), "sha256").digest()
