"""The codes a model knows, and how it bins and scales their values. Fitted on `train` alone."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.indices import Indices

PAD, UNK, EMPTY, CLS, MASK = range(5)
SPECIAL_CODES = ("[PAD]", "[UNK]", "[EMPTY]", "[CLS]", "[MASK]")
UNKNOWN_KIND, DAY_VISIT, IN_PROGRESS = range(3)
SPECIAL_KINDS = ("[UNKNOWN]", "[DAY VISIT]", "[IN PROGRESS]")

FORMAT_VERSION = 2
FILE_NAME = "vocabulary.json"

_BIN_SUFFIX = re.compile(r"//Q\d+$")


@lru_cache(maxsize=1)
def _parsed(text: bytes) -> Any:
    """Several stages load the same vocabulary for every partition."""
    return json.loads(text)


class Scale(NamedTuple):
    """Turns a code's value into the normal score of its rank in `train`.

    Scores are interpolated between these points, and stay at the outermost ones beyond them.
    """

    values: tuple[float, ...]
    scores: tuple[float, ...]


@dataclass(frozen=True)
class SubjectCounts:
    """How many subjects of `train` each part of a vocabulary rests on."""

    codes: dict[str, int] = field(default_factory=dict)
    traits: dict[str, int] = field(default_factory=dict)
    visit_kinds: dict[str, int] = field(default_factory=dict)
    bins: dict[str, int] = field(default_factory=dict)
    scales: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Vocabulary:
    # A code's ID is its index: the special codes, then the others from commonest to rarest.
    codes: tuple[str, ...]
    # These four go by the source's code, which has no //Q suffix.
    bins: dict[str, tuple[float, ...]] = field(default_factory=dict)
    scales: dict[str, Scale] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # the commonest in `train`
    # Codes with too many different results in words, and the few of those that make a token.
    free_text: dict[str, tuple[str, ...]] = field(default_factory=dict)
    traits: tuple[str, ...] = ()
    visit_kinds: tuple[str, ...] = SPECIAL_KINDS
    subjects: SubjectCounts | None = None  # None where they were not recorded
    # True for format 1. Its shards hold codes and bins alone, and so must those made with it later.
    bins_only: bool = False

    def __post_init__(self) -> None:
        if tuple(self.codes[: len(SPECIAL_CODES)]) != SPECIAL_CODES:
            raise ValueError(f"a vocabulary starts with {', '.join(SPECIAL_CODES)}")
        if len(set(self.codes)) != len(self.codes):
            raise ValueError("a vocabulary holds each code once")

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def base_codes(self) -> tuple[str, ...]:
        """The codes without their bins, each once. The special codes keep their IDs."""
        return tuple(dict.fromkeys(map(self._base_code, self.codes)))

    @cached_property
    def base_ids(self) -> Indices:
        """By code ID, its index in `base_codes`, which `LAB//X//Q1` and `LAB//X//Q2` share."""
        index = {code: number for number, code in enumerate(self.base_codes)}
        return np.array([index[self._base_code(code)] for code in self.codes], np.int64)

    @cached_property
    def digest(self) -> str:
        """Of what decides the shards, so that it outlives a change of file format."""
        return hashlib.sha256(json.dumps(self._contents()).encode()).hexdigest()

    def count_rare(self, min_subjects: int) -> dict[str, int] | None:
        """Per kind of entry, how many rest on fewer subjects. None if that was not recorded."""
        if self.subjects is None:
            return None
        return {
            kind: sum(count < min_subjects for count in counts.values())
            for kind, counts in vars(self.subjects).items()
        }

    def save(self, folder: Path) -> None:
        document = {"format_version": 1 if self.bins_only else FORMAT_VERSION, **self._contents()}
        if self.subjects is not None:
            document["subjects"] = vars(self.subjects)
        (folder / FILE_NAME).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        path = folder / FILE_NAME
        try:
            document = _parsed(path.read_bytes())
            if document["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{path}: has format {document['format_version']}, and this ehrpipe reads "
                    f"up to {FORMAT_VERSION}. Upgrade ehrpipe."
                )
            return cls._from_document(document)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            raise DamagedOutputError(
                f"{path}: is missing or is not a vocabulary. Rerun the command that made it."
            ) from None

    @classmethod
    def _from_document(cls, document: dict[str, Any]) -> "Vocabulary":
        codes = tuple(document["codes"])
        bins = {code: tuple(edges) for code, edges in document["bins"].items()}
        if document["format_version"] == 1:
            return cls(codes, bins, bins_only=True)
        return cls(
            codes,
            bins,
            scales={code: Scale(*map(tuple, scale)) for code, scale in document["scales"].items()},
            units=dict(document["units"]),
            free_text={code: tuple(texts) for code, texts in document["free_text"].items()},
            traits=tuple(document["traits"]),
            visit_kinds=tuple(document["visit_kinds"]),
            subjects=SubjectCounts(**document["subjects"]) if "subjects" in document else None,
        )

    def _base_code(self, code: str) -> str:
        base = _BIN_SUFFIX.sub("", code)
        return base if base in self.bins and base not in SPECIAL_CODES else code

    def _contents(self) -> dict[str, object]:
        bins = {code: [float(edge) for edge in self.bins[code]] for code in sorted(self.bins)}
        contents: dict[str, object] = {"codes": list(self.codes), "bins": bins}
        if self.bins_only:
            return contents
        return contents | {
            "scales": dict(sorted(self.scales.items())),
            "units": dict(sorted(self.units.items())),
            "free_text": dict(sorted(self.free_text.items())),
            "traits": self.traits,
            "visit_kinds": self.visit_kinds,
        }
