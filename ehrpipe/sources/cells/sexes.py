"""A subject's sex from any coding, as F, M or null."""

import re

import polars as pl

from ehrpipe.config.mapping import Sex
from ehrpipe.sources.cells.dialect import DOUBT, Survey
from ehrpipe.sources.cells.filters import meanings, spellings
from ehrpipe.sources.parts import column_key

FEMALE_WORDS = ("f", "female", "w", "woman", "weiblich")
MALE_WORDS = ("m", "male", "man", "männlich")
OMOP_CONCEPTS = ("8532", "8507")
# These say that the sex is neither or not known, which is no fault. The numbers are OMOP's.
_OTHER = (
    *("u", "un", "unk", "unknown", "unbekannt", "not known", "unspecified", "not specified"),
    *("o", "other", "x", "d", "divers", "indeterminate", "intersex", "non-binary"),
    *("8551", "8521", "8570"),
)
_YES_OR_NO = re.compile(r"((is|sex|gender)[_ ]?)?(?P<fe>fe)?male")  # a column of such a name


def _holds_words(cells: pl.Series, key: str, survey: Survey | None) -> bool:
    """In a column called `female`, F is a woman beside M and a man beside T, so its cells vote."""
    cells = cells.str.to_lowercase()
    men = int(cells.is_in(MALE_WORDS).sum())
    if survey is None:
        return men > 0
    votes = {"female": men, "false": int((cells == "t").sum()), DOUBT: int((cells == "f").sum())}
    return survey.ask(key, "letter_f", votes) == "female"


def read_sexes(cells: pl.Series, coding: Sex, survey: Survey) -> tuple[pl.Series, pl.Series]:
    """The sexes, and where a cell was not understood."""
    if coding.female or coding.male:
        female, male = meanings(coding.female), meanings(coding.male)
    else:
        female = spellings((*FEMALE_WORDS, "2", OMOP_CONCEPTS[0]))  # 1 and 2 as in ISO 5218
        male = spellings((*MALE_WORDS, "1", OMOP_CONCEPTS[1]))
        key = column_key(coding.column[0]) if coding.column else ""
        asked = _YES_OR_NO.fullmatch(key)
        if asked and not _holds_words(cells, key, survey if asked["fe"] else None):
            yes, no = meanings(("true", "yes", "y")), meanings(("false", "no", "n"))
            female, male = (yes, no) if asked["fe"] else (no, yes)
    known = {text.lower(): "F" for text in female} | {text.lower(): "M" for text in male}
    cells = cells.str.to_lowercase()
    sexes = cells.replace_strict(known, default=None, return_dtype=pl.String)
    # OMOP writes 0 for unknown. Beside 1, it is as likely to be one of the sexes.
    is_omop = cells.is_in(spellings(OMOP_CONCEPTS)).any()
    other = spellings((*_OTHER, "0") if is_omop else _OTHER)
    return sexes, (sexes.is_null() & ~cells.is_in(other)).fill_null(False)
