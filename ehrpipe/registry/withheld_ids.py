"""The queries and filters that list patients. They stay at home when a model leaves in a zip.

To drop one in silence would score those whom it sets aside, such as people who opted out. So it
leaves a mark, and whoever scores with the zip must give a query or filter in its place.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ehrpipe.config.layers import PRESETS, Layer, preset_layer
from ehrpipe.config.mapping import PLACEHOLDER
from ehrpipe.errors import UsageError
from ehrpipe.registry.model_copy import mapped_tables

WITHHELD = "[withheld: it lists patients]"

_TOKEN = re.compile(
    r"""--[^\n\r]*|/\*.*?\*/|'(?:[^']|'')*'|"[^"]*"|`[^`]*`|\$\$.*?\$\$|[\w.]+|[<>!]?=|<>|\S""",
    re.DOTALL,
)
_PERSON = r"(pat(ient)?|person|subject|member|enc(ounter)?|visit|stay|case|hadm|nhs)"
_ID_NAME = re.compile(
    rf"id|(.*_)?(mrn|ssn|csn)(_.*)?|.*{_PERSON}_?(id|no|nr|num|number|key|source_value)"
    r"|name|.*(sur|first|last|family|given|full|patient)_?name|hospital_?(no|number)"
)
_CODE_NAME = re.compile(r".*(code|concept|item|icd|loinc|snomed|ndc|cpt).*")
_LONG_NUMBER = re.compile(r"\d{5}|\d{3}[ -]\d{2,3}[ -]\d{4}")
_COMPARES = re.compile(r"=|!=|<>|in|i?like|between|when|from|.*(contains|matches|position)")
# As in `SELECT 'a' AS id` and `unnest(['a', 'b'])`, but not in `SELECT 'V' || id`.
_SELECTED_LITERAL = re.compile(r"(^,|select) ('[^']*'|\d+)(?! \||\d)|\[ ('|\d+ ,)")
_OPENS_CLAUSE = re.compile(
    r"select|and|or|where|on|from|join|having|group|order|union|then|else|end|limit"
)


def _without_comments(query: str) -> str:
    return _TOKEN.sub(lambda found: " " if found[0][:2] in ("--", "/*") else found[0], query)


def _name(token: str) -> str:
    return token.strip('"`').rpartition(".")[2].casefold().removesuffix("?").replace(" ", "_")


def _is_literal(token: str) -> bool:
    """A pattern such as `'TEST%'` or a separator is nobody's ID."""
    is_pattern = "%" in token and not _LONG_NUMBER.search(token)
    return bool(re.fullmatch(r"\d+|['$].*\w.*", token, re.DOTALL)) and not is_pattern


def _clauses(query: str) -> Iterator[list[str]]:
    """Each condition and each selected column, as its tokens. Dialects agree on this much."""
    clause: list[str] = []
    selects = [True]  # by open bracket, whether its commas part columns and not values
    for token in _TOKEN.findall(query.casefold()):
        if token in ("(", "["):
            selects.append(False)
        elif token in (")", "]") and len(selects) > 1:
            selects.pop()
        elif token == "select":
            selects[-1] = True
        goes_on = (*clause[-1:], token) in (("(", "select"), ("distinct", "from"))
        if not goes_on and (_OPENS_CLAUSE.fullmatch(token) or (token == "," and selects[-1])):
            yield clause
            clause = []
        clause.append(token)
    yield clause


def _lists_patients(clause: Sequence[str], ids: Collection[str], codes: Collection[str]) -> bool:
    """It compares an ID column with literals, or has literals like IDs that are not for a code."""
    literals = [token for token in clause if _is_literal(token)]
    names = [_name(token) for token in clause if token[0] != "'" and token not in literals]
    is_compared = any(map(_COMPARES.fullmatch, clause[1:]))
    is_long, is_table = any(map(_LONG_NUMBER.search, literals)), "values" in clause
    if any(name in ids or (_ID_NAME.fullmatch(name) and name not in codes) for name in names):
        is_selected = _SELECTED_LITERAL.search(" ".join(clause))
        return bool(literals and (is_compared or is_long or is_table or is_selected))
    is_code = any(name in codes or _CODE_NAME.fullmatch(name) for name in names)
    return not is_code and (is_table or (is_compared and is_long))


def _sources_of_id(clause: Sequence[str], ids: Collection[str]) -> list[str]:
    """The columns that an ID is selected from, as `pid` in `CAST(pid AS TEXT) AS id`."""
    if "select" in clause:
        clause = clause[clause.index("select") :]
    if len(clause) < 3 or clause[0] not in ("select", ",") or _name(clause[-1]) not in ids:
        return []
    neighbours = zip(clause, clause[1:], clause[2:], strict=False)
    words = (
        token for before, token, after in neighbours if "as" not in (before, token) and after != "("
    )
    return [_name(word) for word in words if re.match(r'["`]|[^\W\d]', word) and word != "distinct"]


def query_lists_patients(query: str, ids: Collection[str], codes: Collection[str] = ()) -> bool:
    """`ids` and `codes` are the columns that the mapping reads as such."""
    clauses = list(_clauses(_without_comments(query)))
    ids = {*ids, *(name for clause in clauses for name in _sources_of_id(clause, ids))}
    return any(_lists_patients(clause, ids, codes) for clause in clauses)


def _at(tree: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def withhold(settings: dict[str, Any]) -> None:
    """In place. Other queries lose their comments, unless they are the preset's."""
    preset = preset_layer(settings["preset"]).tree if settings["preset"] in PRESETS else {}
    tables = dict(mapped_tables(settings))
    parts = (settings["source"], *tables.values())
    ids = {
        _name(c) for part in parts for key in ("subject_id", "visit_id") for c in part.get(key, ())
    }
    templates = " ".join(text for table in tables.values() for text in table.get("code", ()))
    codes = set(map(_name, PLACEHOLDER.findall(templates)))
    for keys, table in tables.items():
        if (query := table.get("query")) and query != _at(preset, (*keys, "query")):
            is_private = query_lists_patients(query, ids, codes)
            table["query"] = WITHHELD if is_private else _without_comments(query)
        for column, test in table.get("where", {}).items():
            literals = [f"'{value}'" for value in (*test["is"], *test["not"])]
            starts = (*test.get("prefix", ()), *test.get("not_prefix", ()))
            literals += [f"'{start}%'" for start in starts]
            if _lists_patients([f'"{column}"', "in", *literals], ids, codes):
                table["where"][column] = {"is": [WITHHELD], "not": []}


def _marked_columns(table: dict[str, Any]) -> list[str]:
    tests = table.get("where", {}).items()
    return [
        name for name, test in tests if isinstance(test, dict) and WITHHELD in test.get("is", ())
    ]


def withheld_keys(settings: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Each such setting's keys, and the table that has it."""
    for keys, table in mapped_tables(settings):
        if table.get("query") == WITHHELD:
            yield (*keys, "query"), table
        if _marked_columns(table):
            yield (*keys, "where"), table


def restore(settings: dict[str, Any], layers: Sequence[Layer]) -> None:
    """In place, from the last of the user's layers that gives each."""
    for (*place, key), table in list(withheld_keys(settings)):
        wanted = ("where",) if key == "where" else ("query", "file")
        given = [(one, k) for one in layers for k in wanted if one.gives((*place, k))]
        if not given:
            instead = "{} to score everyone" if key == "where" else "a `file` in its place"
            raise UsageError(
                f"{'.'.join((*place, key))}: this listed patients, so the model's zip does not "
                "hold it. Give your own in the delivery's ehrpipe.yaml, --config or --set, "
                f"or give {instead}."
            )
        own = _at(given[-1][0].tree, place)
        if key == "query":
            table |= {"query": own.get("query"), "file": own.get("file", [])}
        else:
            for column in _marked_columns(table):
                del table["where"][column]
            table["where"] |= own["where"] or {}
