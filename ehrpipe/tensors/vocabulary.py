"""The codes a model knows and the edges that bin their values. Fitted on `train` alone."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ehrpipe.errors import DamagedOutputError, UsageError

PAD, UNK, EMPTY, CLS, MASK = range(5)
SPECIAL_CODES = ("[PAD]", "[UNK]", "[EMPTY]", "[CLS]", "[MASK]")

FORMAT_VERSION = 1
FILE_NAME = "vocabulary.json"


@dataclass(frozen=True)
class Vocabulary:
    # A code's ID is its index: the special codes, then the others from commonest to rarest.
    codes: tuple[str, ...]
    bins: dict[str, tuple[float, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if tuple(self.codes[: len(SPECIAL_CODES)]) != SPECIAL_CODES:
            raise ValueError(f"a vocabulary starts with {', '.join(SPECIAL_CODES)}")
        if len(set(self.codes)) != len(self.codes):
            raise ValueError("a vocabulary holds each code once")

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def digest(self) -> str:
        """Of the contents alone, so that it outlives a change of file format."""
        return hashlib.sha256(json.dumps(self._contents()).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        document = {"format_version": FORMAT_VERSION, **self._contents()}
        (folder / FILE_NAME).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        path = folder / FILE_NAME
        try:
            document = json.loads(path.read_bytes())
            if document["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{path}: has format {document['format_version']}, and this ehrpipe reads "
                    f"up to {FORMAT_VERSION}. Upgrade ehrpipe."
                )
            bins = {code: tuple(edges) for code, edges in document["bins"].items()}
            return cls(tuple(document["codes"]), bins)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            raise DamagedOutputError(
                f"{path}: is missing or is not a vocabulary. Rerun the command that made it."
            ) from None

    def _contents(self) -> dict[str, object]:
        bins = {code: [float(edge) for edge in self.bins[code]] for code in sorted(self.bins)}
        return {"codes": list(self.codes), "bins": bins}
