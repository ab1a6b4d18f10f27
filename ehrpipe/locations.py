"""`DATA` as a URL, and how to show one without its secrets. Imports nothing heavy."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

# A path, a URL, or tables by name as Polars or pandas frames.
Data = str | Path | dict[str, Any]

HIDDEN = "***"
URL_VARIABLE = "EHRPIPE_DATA_URL"  # on a worker, the URL that a parameter gives without its secrets

# A password may hold any character, so it runs up to the last "@" before the parameters.
_URL = re.compile(
    r"(?P<scheme>[a-zA-Z][\w+.-]+)://"
    r"(?:(?P<user>[^:/?]*)(?::(?P<password>(?:(?!\?\w+=).)*|(?!\d+\?)[^/]*))?@)?(?P<rest>.*)",
    re.DOTALL,
)
_SECRET_PARAMETER = re.compile(
    r"([?&;][\w.-]*(?:pass|pwd|secret|token|key|sig|credential|odbc_connect)[\w.-]*=)([^&]*)", re.I
)


def is_url(data: object) -> bool:
    return isinstance(data, str) and _URL.fullmatch(data) is not None


def is_broken_url(path: Path) -> bool:
    """Such as a URL that went through `Path`, or a connection string. It must not be shown."""
    return (
        bool(re.search(r"^[a-z][\w+]+:.*[/@]|(password|pwd) *=", str(path), re.I))
        and not path.exists()
    )


def as_data(given: str | os.PathLike[str] | Mapping[str, Any]) -> Data:
    """From here on, only a URL is a `str`."""
    if isinstance(given, Mapping):
        return dict(given)
    return str(given) if is_url(given) else Path(given)


def split_url(url: str) -> tuple[str, str, str, str]:
    """The scheme, the user, the password, and all that follows them."""
    found = _URL.fullmatch(url)
    assert found is not None
    return found["scheme"].lower(), found["user"] or "", found["password"] or "", found["rest"]


def shown(data: object) -> str:
    """What records, logs and errors call the data."""
    if isinstance(data, dict):
        return f"frames ({', '.join(map(str, data))})"
    if not is_url(data):
        return str(data)
    scheme, user, password, rest = split_url(str(data))
    scheme = str(data)[: len(scheme)]
    if password:
        user = HIDDEN if scheme.lower().startswith("s3") else f"{user}:{HIDDEN}"
    rest = _SECRET_PARAMETER.sub(rf"\1{HIDDEN}", rest)
    return f"{scheme}://{user}{'@' if user else ''}{rest}"


def as_parameter(data: Data) -> str:
    """What Prefect may store: an absolute path, or a URL without its secrets."""
    return str(data.absolute()) if isinstance(data, Path) else shown(data)


def without_secrets(message: str, url: str) -> str:
    """A library's message, which may quote the URL or a piece of it."""
    for secret in sorted(_secrets(url), key=len, reverse=True):
        message = message.replace(secret, HIDDEN)
    return " ".join(message.split())


def _secrets(url: str) -> set[str]:
    scheme, user, password, rest = split_url(url)
    found = {password, *(value for _, value in _SECRET_PARAMETER.findall(rest))}
    if scheme.startswith("s3"):
        found.add(user)
    return (found | {unquote(secret) for secret in found}) - {""}
