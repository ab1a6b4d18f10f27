"""Which parts of a delivery a mapping's `file:` stands for."""

import re
from collections.abc import Sequence

from ehrpipe.errors import UsageError
from ehrpipe.sources.connectors.files import ENDINGS, is_parquet
from ehrpipe.sources.connectors.parts import Part


def table_key(name: str) -> str:
    """A path without case, stray spaces, or the endings that say how it was saved."""
    parts = name.lower().replace("\\", "/").split("/")
    return "/".join(ENDINGS.sub("", part.strip()).strip() for part in parts if part != ".")


def match_files(
    files: Sequence[Part], pattern: str, place: str, *, strict: bool = True
) -> list[Part]:
    """The files that a name, a folder of parts or a glob stands for, as near the top as found."""
    wanted = re.escape(table_key(pattern))
    wanted = wanted.replace(r"\*\*/", "(?:[^/]+/)*").replace(r"\*", "[^/]*").replace(r"\?", "[^/]")
    is_glob = "*" in pattern or "?" in pattern
    if is_glob and pattern.lower().endswith(".parquet"):
        files = [file for file in files if is_parquet(file.name)]
    for tail in ("", "/.+"):
        expression = re.compile(f"((?:[^/]+/)*?){wanted}{tail}")
        hits = [(hit[1], f) for f in files if (hit := expression.fullmatch(table_key(f.name)))]
        if hits:
            break
    top = min((root.count("/") for root, _ in hits), default=0)
    hits = [(root, file) for root, file in hits if root.count("/") == top]
    found = [file for _, file in hits]
    copies = len({table_key(file.name) for file in found}) < len(found)
    if strict and (copies or (not is_glob and len({root for root, _ in hits}) > 1)):
        exact = [file for file in found if file.name.lower() == pattern.lower()]
        if len(exact) == 1:
            return exact
        raise UsageError(
            f'{place}: "{pattern}" could mean {" or ".join(file.name for file in found[:4])}. '
            "Remove the copy, or name one file in full."
        )
    return found
