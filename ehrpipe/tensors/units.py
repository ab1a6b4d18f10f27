"""When two spellings are one unit, and on which of a code's scales a result is ranked."""

import re
import unicodedata
from collections.abc import Sequence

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
