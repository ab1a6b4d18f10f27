"""The codes a model knows, and how it bins and scales their values. Fitted on `train` alone."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.indices import Indices
from ehrpipe.store.documents import FORMAT_VERSION
from ehrpipe.store.upgrade.old_shards import upgraded_vocabulary
from ehrpipe.tensors.hierarchy import Hierarchy

PAD, UNK, EMPTY, CLS, MASK = range(5)
SPECIAL_CODES = ("[PAD]", "[UNK]", "[EMPTY]", "[CLS]", "[MASK]")
UNKNOWN_KIND, DAY_VISIT, IN_PROGRESS = range(3)
SPECIAL_KINDS = ("[UNKNOWN]", "[DAY VISIT]", "[IN PROGRESS]")

FILE_NAME = "vocabulary.json"
DELIVERED_FILE = "delivered-codes.json"
MIN_SUBJECTS = 11  # what fewer subjects have in common could single one of them out

_BIN_SUFFIX = re.compile(r"//Q\d+$")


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
    # A code's ID is its index: the special codes, then the others from commonest to rarest,
    # and then the ancestors.
    codes: tuple[str, ...]
    # These two go by `scale_name`: the source's code, and for a further unit that unit too.
    bins: dict[str, tuple[float, ...]] = field(default_factory=dict)
    scales: dict[str, Scale] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # by code, the commonest in `train`
    # Codes with too many different results in words, and the few of those that make a token.
    free_text: dict[str, tuple[str, ...]] = field(default_factory=dict)
    traits: tuple[str, ...] = ()
    visit_kinds: tuple[str, ...] = SPECIAL_KINDS
    subjects: SubjectCounts | None = None  # None where they were not recorded
    bins_only: bool = False  # then its shards hold no exact values, stays or traits
    # By code, the units besides the commonest. With None, all of a code's units are ranked as one.
    other_units: dict[str, tuple[str, ...]] | None = None
    min_subjects: int | None = None  # that every entry rests on; None where there was no such rule
    rare_share: float = 0  # of the tokens of `train`, those that became [UNK]
    hierarchy: Hierarchy | None = None  # None where no block has ancestors
    # The entries for codes of one delivery, by its own tables of ancestors. These are patients'
    # rare codes, so `save` leaves them out and they reach no model.
    delivered: dict[str, str] = field(default_factory=dict)
    excluded: tuple[str, ...] = ()  # `inputs.exclude`, which tokens and shards then lack

    def __post_init__(self) -> None:
        if tuple(self.codes[: len(SPECIAL_CODES)]) != SPECIAL_CODES:
            raise ValueError(f"a vocabulary starts with {', '.join(SPECIAL_CODES)}")
        if len(set(self.codes)) != len(self.codes):
            raise ValueError("a vocabulary holds each code once")
        if known := self.hierarchy:
            above = (entry for entries in known.ancestors.values() for entry in entries)
            named = {*known.ancestors, *above, *known.equivalents.values(), *known.listed}
            if not named <= set(self.base_codes):
                raise ValueError("a vocabulary's ancestors are among its codes")

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def base_codes(self) -> tuple[str, ...]:
        """The codes without their bins, each once. The special codes keep their IDs."""
        return tuple(dict.fromkeys(map(self.base_code, self.codes)))

    @cached_property
    def base_ids(self) -> Indices:
        """By code ID, its index in `base_codes`, which `LAB//X//Q1` and `LAB//X//Q2` share."""
        return np.array([self._base_index[self.base_code(code)] for code in self.codes], np.int64)

    @cached_property
    def _base_index(self) -> dict[str, int]:
        return {code: number for number, code in enumerate(self.base_codes)}

    @cached_property
    def lineage(self) -> Indices:
        """(base codes, depth), into `base_codes`: each code, then its ancestors, then PAD."""
        ancestors, index = self.hierarchy.ancestors if self.hierarchy else {}, self._base_index
        depth = 1 + max(map(len, ancestors.values()), default=0)
        lineage = np.full((len(index), depth), PAD, np.int64)
        lineage[:, 0] = np.arange(len(index))
        for code, above in ancestors.items():
            lineage[index[code], 1 : 1 + len(above)] = [index[entry] for entry in above]
        return lineage

    def covering(
        self, codes: Collection[str], prefixes: Collection[str] = ()
    ) -> tuple[int, ...] | None:
        """The fewest `base_codes` that, with their descendants, are the entries of a set of codes.

        None if the set names no entry, or one that also stands for codes outside the set. A code
        of the set that is no entry, and lies below none that the set names, is passed over.
        """
        entries = self.base_codes[len(SPECIAL_CODES) :]
        found = (self.hierarchy or Hierarchy()).covering(entries, codes, prefixes)
        return None if found is None else tuple(sorted(self._base_index[code] for code in found))

    @cached_property
    def ranked_units(self) -> dict[str, tuple[str, ...]]:
        """By code, the keys of the units within which its values are ranked, commonest first."""
        if self.other_units is None:
            return {}
        return {code: (unit, *self.other_units.get(code, ())) for code, unit in self.units.items()}

    @cached_property
    def digest(self) -> str:
        """Of what the IDs and values in shards mean, so it outlives a change of file format."""
        contents = self._contents()
        names = ("codes", "bins") if self.bins_only else contents
        deciding = {name: contents[name] for name in names if contents[name] is not None}
        if self.hierarchy and self.hierarchy.ancestors:
            deciding["ancestors"] = self.hierarchy.ancestors
        return _digest(deciding)

    @cached_property
    def whole_digest(self) -> str:
        """Also of how it places unknown codes, which may differ between deliveries of one model."""
        return _digest([self.digest, self.hierarchy.document()]) if self.hierarchy else self.digest

    def count_rare(self, min_subjects: int) -> dict[str, int] | None:
        """Per kind of entry, how many rest on fewer subjects. None if that was not recorded."""
        if (self.min_subjects or 0) >= min_subjects:
            return dict.fromkeys(vars(SubjectCounts()), 0)
        if self.subjects is None:
            return None
        # A code's bins are one entry. A code with free text counts as rare unless it was counted.
        codes = {code: 0 for code, texts in self.free_text.items() if not texts}
        for code, count in self.subjects.codes.items():
            base = self.base_code(code)
            codes[base] = max(codes.get(base, 0), count, self.subjects.bins.get(base, 0))
        codes = {code: max(n, self.subjects.traits.get(code, 0)) for code, n in codes.items()}
        return {
            kind: sum(count < min_subjects for count in counts.values())
            for kind, counts in (vars(self.subjects) | {"codes": codes}).items()
        }

    def save(self, folder: Path) -> None:
        document = {
            "format_version": FORMAT_VERSION,
            **self._contents(),
            "bins_only": self.bins_only,
            "subjects": self.subjects and vars(self.subjects),
            "min_subjects": self.min_subjects,
            "rare_share": self.rare_share,
            "excluded": self.excluded,
            "hierarchy": self.hierarchy and self.hierarchy.document(),
        }
        (folder / FILE_NAME).write_text(json.dumps(document) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        path = folder / FILE_NAME
        try:
            beside = folder / DELIVERED_FILE
            return _parsed(path.read_bytes(), beside.read_bytes() if beside.exists() else b"{}")
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            raise DamagedOutputError(
                f"{path}: is missing or is not a vocabulary. Rerun the command that made it."
            ) from None

    def base_code(self, code: str) -> str:
        base = _BIN_SUFFIX.sub("", code)
        return base if base in self.bins and base not in SPECIAL_CODES else code

    def _contents(self) -> dict[str, object]:
        def in_order(by_code: dict[str, Any]) -> dict[str, Any]:
            return dict(sorted(by_code.items()))

        return {
            "codes": self.codes,
            "bins": {code: list(map(float, edges)) for code, edges in in_order(self.bins).items()},
            "other_units": self.other_units and in_order(self.other_units),
            "scales": in_order(self.scales),
            "units": in_order(self.units),
            "free_text": in_order(self.free_text),
            "traits": self.traits,
            "visit_kinds": self.visit_kinds,
        }


@lru_cache(maxsize=2)
def _parsed(stored: bytes, delivered: bytes) -> Vocabulary:
    """Each partition's stages load the same one, which may hold 100,000 codes."""
    document = json.loads(stored)
    if document["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"has format {document['format_version']}, and this ehrpipe reads up to "
            f"{FORMAT_VERSION}. Upgrade ehrpipe."
        )
    document = upgraded_vocabulary(document)

    def listed(name: str) -> dict[str, tuple[Any, ...]]:
        return {code: tuple(entries) for code, entries in document[name].items()}

    subjects, hierarchy = document["subjects"], document.get("hierarchy")
    return Vocabulary(
        codes=tuple(document["codes"]),
        bins=listed("bins"),
        scales={code: Scale(*map(tuple, scale)) for code, scale in document["scales"].items()},
        units=dict(document["units"]),
        free_text=listed("free_text"),
        traits=tuple(document["traits"]),
        visit_kinds=tuple(document["visit_kinds"]),
        subjects=None if subjects is None else SubjectCounts(**subjects),
        bins_only=document["bins_only"],
        other_units=None if document["other_units"] is None else listed("other_units"),
        min_subjects=document["min_subjects"],
        rare_share=document["rare_share"],
        hierarchy=Hierarchy.from_document(hierarchy) if hierarchy else None,
        delivered=json.loads(delivered),
        excluded=tuple(document.get("excluded", ())),
    )


def _digest(contents: object) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


# Applied in order. No rule joins units whose numbers differ, so mEq/L is not mmol/L.
_SPELLINGS = (
    (r"[\s\[\]]|(?<!\d)\.|\{.*?\}", ""),  # UCUM writes mm[Hg] and {cells}/uL
    (r"μ|micro|mc(?=g|l|mol)", "u"),
    (r"milli", "m"),
    (r"lit(re|er)s?", "l"),
    (r"grams?|gms?\b", "g"),
    (r"units?", "u"),
    (r"iu\b", "u"),
    (r"percent", "%"),
    (r"^sec(ond)?s?$", "s"),
    (r"°|deg(rees?)?", ""),
    (r"^cel(sius)?$", "c"),
    (r"^(cells|#)/", "/"),
    (r"/100ml", "/dl"),
    (r"/(cumm|mm\^?3)", "/ul"),
    (r"^[x*\u00d7]?10(\*\*?|\^|e)?(?=\d+/)", "10*"),
    (r"^(k|thou(sand)?s?|10\*3)/ul$|^/nl$", "10*9/l"),
    (r"^(m|10\*6)/ul$|^/pl$", "10*12/l"),
    (r"^ng/ml$", "ug/l"),
    (r"^pg/ml$", "ng/l"),
    (r"^ug/ml$", "mg/l"),
    (r"^uu/ml$", "mu/l"),
    (r"^mu/ml$", "u/l"),
)


def unit_key(unit: str) -> str:
    """`µg/L`, `mcg / l` and `ng/mL` have one key."""
    key = unicodedata.normalize("NFKC", unit).casefold()
    for spelling, usual in _SPELLINGS:
        key = re.sub(spelling, usual, key)
    return key


def scale_name(code: str, unit: str | None, known: Sequence[str]) -> str:
    """The key of the bins and the scale for such a result. `known` are the code's units' keys.

    The first unit's go by the code itself. A result with no unit is taken to be in that one, unless
    it could as well be in another.
    """
    key = unit_key(unit or "")
    if not known or key == known[0] or (not key and len(known) == 1):
        return code
    return f"{code}//[{key}]"
