"""`init`: a first mapping, guessed from file names and headers. No cell is read."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ehrpipe.config.layers import preset_text
from ehrpipe.config.mapping import RESERVED_TABLES
from ehrpipe.errors import DataError, UsageError
from ehrpipe.sources.connectors.parts import Part, column_key
from ehrpipe.sources.names import table_key

UNSETTLED = "# FILL IN:"

# Patterns over a column's name in lower case without punctuation, the likeliest first.
_WHEN = "(date|dt|time|datetime|ts|at|on|datum)"
_ID = "(id|key|no|nr|num|number)"
_GUESSES = {
    "subject_id": [
        f"(subject|patient|person|member|bene|pat|pt){_ID}",
        "mrn|patient|pid|nhsnumber|desynpufid",
    ],
    "visit_id": [
        f"(visit|encounter|enc|hadm|admission|stay|clm|claim|episode|case|fall)(occurrence)?{_ID}",
        "encounter|csn|visit",
    ],
    "birth": ["dob|born|geb(urts)?datum", ".*birth(?!place|weight|city|country).*"],
    "death": ["dod|died|sterbedatum", f".*(death|died|deceased){_WHEN}.*|{_WHEN}ofdeath|death"],
    "sex": ["sex|gender|geschlecht", ".*(sex|gender).*"],
    "start": [
        f".*(admit|admi?ss?i?o?n|start|begin|from|arriv.*|aufnahme){_WHEN}|admitted|start",
        f"(visit|encounter|service)?{_WHEN}",
    ],
    "end": [f".*(disch|discharged?|dschrg|end|stop|thru|entlass.*){_WHEN}|discharged|end|stop"],
    "kind": ["(visit|encounter|admission|stay)?(type|class|kind)"],
    "code": [
        "(dx|diag.*|icd[0-9]*|proc.*|cpt|drug|med.*|lab|test|item|loinc|atc|ndc|snomed)?(code|cd)",
        "icd.*|dx|diagnosis|procedure|drug.*|medication|itemid|loinc|atc|ndc|cpt|(test|lab)name",
        "(?!zip|post).*code",
    ],
    "time": [
        f"(store|result(ed)?){_WHEN}",
        "(?!end|stop|disch|birth).*(date|time|dt|datum)|.*ed(at|on)|start",
    ],
    "value": ["valuenum|valueasnumber|numericvalue", "(result|lab)?value|result"],
    "unit": [".*(units?|uom)"],
}
_PREFIXES = {
    "diag|dgns|dx|cond|problem": "DX",
    "proc|prcdr": "PR",
    "med|drug|presc|rx": "RX",
    "lab|measure": "LAB",
}


@dataclass(frozen=True)
class _Table:
    files: tuple[str, ...]
    columns: tuple[str, ...]

    @property
    def name(self) -> str:
        stem = table_key(self.files[0]).rpartition("/")[2]
        return "_".join(re.findall(r"[a-z]+", stem)[:3]) or "table"

    def guess(self, field: str) -> str | None:
        for pattern in _GUESSES[field]:
            for column in self.columns:
                if re.fullmatch(pattern, re.sub(r"[\W_]", "", column.lower())):
                    return column
        return None

    def column(self, name: str | None) -> str | None:
        return next((c for c in self.columns if name and column_key(c) == column_key(name)), None)

    def side_by_side(self) -> list[str]:
        """Prefixes of numbered code columns, such as DX1 to DX10."""
        stems = Counter(m[1] for c in self.columns if (m := re.fullmatch(r"(.*\D)\d+", c)))
        coded = re.compile("dx|diag|dgns|icd|pr[oc]|cpt|hcpcs", re.IGNORECASE)
        return [stem for stem, count in stems.items() if count > 2 and coded.search(stem)]


def _looks_like_names(names: Sequence[str]) -> bool:
    """False for a row of data, whose cells must not be repeated in the draft."""
    return all(re.fullmatch(r"|[^\W\d][^\d]*\d{0,3}[^\d]*\d{0,3}", name) for name in names)


def _tables(files: Sequence[Part]) -> list[_Table]:
    """Files with the same header and, digits aside, the same name are parts of one table."""
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for file in files:
        try:
            names = file.header().names
        except DataError:
            continue
        if len(names) > 1 and _looks_like_names(names):
            stem = re.sub(r"[\d\W_]", "", table_key(file.name))
            groups.setdefault((stem, names), []).append(file.name)
    return [_Table(tuple(names), columns) for (_, columns), names in groups.items()]


def _scalar(text: str) -> str:
    plain = re.fullmatch(r"\w[\w./-]*", text) and text != "null"
    return text if plain else json.dumps(text, ensure_ascii=False)


def _line(key: str, value: str | None, lacking: str | None = None) -> list[str]:
    if value is not None:
        return [f"{key}: {_scalar(value)}"]
    return [f"{key}:  {UNSETTLED} {lacking}"] if lacking else []


def _block(name: str, table: _Table | None, lines: list[str], depth: int = 1) -> Iterator[str]:
    head = _line("file", None, f"the file with the {name}")
    if table:
        files = ", ".join(map(_scalar, table.files))
        columns = ", ".join(" ".join(column.split()) for column in table.columns[:30])
        head = [
            f"# Columns: {columns}",
            f"file: [{files}]" if table.files[1:] else f"file: {files}",
        ]
    yield "  " * depth + f"{name}:"
    yield from ("  " * (depth + 1) + line for line in (*head, *lines))


def _own_id(table: _Table, field: str, shared: str | None, what: str) -> list[str]:
    if table.column(shared):
        return []
    return _line(field, table.guess(field) or table.column("id"), f"the column of the {what}'s ID")


def _event_lines(table: _Table, ids: dict[str, str | None], code: list[str]) -> list[str]:
    visit = table.column(ids["visit_id"]) or table.guess("visit_id")
    lines = list(code)
    if visit and not table.column(ids["subject_id"]) and not table.guess("subject_id"):
        lines.append("subject_from_visit: true")
    else:
        lines += _own_id(table, "subject_id", ids["subject_id"], "subject")
    if not table.column(ids["visit_id"]):
        lines += _line("visit_id", visit or (ids["visit_id"] and f"{ids['visit_id']}?"))
    time = None if table.side_by_side() else table.guess("time")
    if time or not visit:
        lines.append(
            "# When the event became known. Billing codes have no time: they come at discharge."
        )
    lines += _line("time", time, None if visit else "the column of that time")
    return lines + _line("value", table.guess("value")) + _line("unit", table.guess("unit"))


def _events(
    tables: Sequence[_Table], rest: Sequence[_Table], ids: dict[str, str | None]
) -> Iterator[str]:
    used = set(RESERVED_TABLES)
    for table in tables:
        blocks = [(stem, "each", [f"each: {_scalar(stem + '*')}"]) for stem in table.side_by_side()]
        if table in rest and not blocks:
            blocks = [(table.name, table.guess("code") or "", [])]
        for stem, column, more in blocks:
            name = re.sub(r"\W", "_", stem.lower()).strip("_")
            while name in used:
                name += "_events"
            used.add(name)
            prefix = next(
                (p for words, p in _PREFIXES.items() if re.search(words, name)), name.upper()
            )
            template = f"{prefix}//{{{column}}}" if column else None
            code = _line(
                "code", template, 'a template such as "DX//{Column}", or remove this block'
            )
            yield from _block(name, table, _event_lines(table, ids, code + more), depth=2)


def _commonest(tables: Sequence[_Table], field: str) -> str | None:
    guesses = Counter(filter(None, (table.guess(field) for table in tables)))
    if not guesses and field == "subject_id":
        guesses = Counter(c for table in tables for c in table.columns if c == table.columns[0])
    return next((name for name, _ in guesses.most_common(1)), None)


def draft_mapping(files: Sequence[Part]) -> str:
    tables = _tables(files)
    if not tables:
        raise UsageError(
            "The data holds no CSV, TSV or Parquet table with a header. Check the path."
        )
    ids = {field: _commonest(tables, field) for field in ("subject_id", "visit_id")}
    subjects = next((table for table in tables if table.guess("birth")), None)
    named = re.compile("visit|encounter|admission|stay|claim|episode")
    stays = [t for t in tables if t is not subjects and (t.guess("start") or t.guess("end"))]
    stays = [t for t in stays if named.search(t.files[0].lower()) or not t.guess("code")]
    visits = max(
        stays, key=lambda t: (bool(named.search(t.name)), bool(t.guess("end"))), default=None
    )
    none = _Table((), ())
    person, stay = subjects or none, visits or none
    linked = [t for t in tables if any(t.column(c) or t.guess(f) for f, c in ids.items())]
    rest = [table for table in linked if table not in (subjects, visits)]
    deaths = next((t for t in rest if t.guess("death") and not t.guess("code")), None)
    no_death = None if deaths else "the column of the date of death, or remove this line"
    lines = [
        "# Drafted from the headers. Check every guess, and settle each line marked FILL IN.",
        "source:",
        *(f"  {line}" for line in _line("subject_id", ids["subject_id"], "the subject's ID")),
        *(f"  {line}" for line in _line("visit_id", ids["visit_id"] if visits else None)),
        *_block("subjects", subjects, [
            *_own_id(person, "subject_id", ids["subject_id"], "subject"),
            *_line("birth", person.guess("birth"), "the column of the date or year of birth"),
            *_line("sex", person.guess("sex")),
            *_line("death", person.guess("death"), no_death),
        ]),
        *_block("visits", visits, [
            *_own_id(stay, "subject_id", ids["subject_id"], "subject"),
            *_own_id(stay, "visit_id", ids["visit_id"], "visit"),
            *_line("start", stay.guess("start"), "the column of the visit's start"),
            *_line("end", stay.guess("end"), "the column of its end, or remove this line"),
            *_line("kind", stay.guess("kind")),
        ]),
        *(_block("deaths", deaths, _line("time", deaths.guess("death"))) if deaths else ()),
        "  # A visit that is too long loses the later blocks first, so put diagnoses before labs.",
        "  events:",
        *_events(
            sorted(linked, key=lambda table: bool(table.guess("value"))),
            [table for table in rest if table is not deaths],
            ids,
        ),
        "  # Until when would a death have been recorded? A date such as 2024-12-31, a column of",
        "  # the subjects table, or {days_after_landmark: 365}. A wrong end gives wrong risks.",
        f"  follow_up_ends:  {UNSETTLED} no header can tell this",
    ]  # fmt: skip
    return "\n".join(lines) + "\n"


def draft_preset(preset: str) -> str:
    quoted = "".join(f"# {line}\n" for line in preset_text(preset).splitlines())
    return (
        f"preset: {preset}\n\n"
        "# Keys under `source:` adjust the preset. To leave a table out, set its block to null,\n"
        "# as in `source: {events: {labs: null}}`. The preset reads:\n#\n" + quoted
    )
