"""`init`: a first mapping, guessed from file names and headers. It repeats no cell."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix

from ehrpipe.config.layers import preset_text
from ehrpipe.config.mapping import MISSING_VALUES, RESERVED_TABLES
from ehrpipe.errors import DataError, UsageError
from ehrpipe.sources.cells.sexes import FEMALE_WORDS, MALE_WORDS, OMOP_CONCEPTS
from ehrpipe.sources.cells.text import exact_text
from ehrpipe.sources.files.table_names import base_name, match_files, may_hold_rows, table_key
from ehrpipe.sources.parts import Part, column_key, is_row_of_data

UNSETTLED = "# FILL IN:"

# Patterns over a column's name in lower case without punctuation, the likeliest first.
_WHEN = "(date|dt|time|datetime|ts|at|on|datum)"
_ID = "(id|key|no|nr|num|number)"
_ACTUAL = "(?!.*(plan|expect|sched|estim|ready|order|prev|prior|next)).*"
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
        f"{_ACTUAL}(admit(ted)?|admi?ss?i?o?n|aufnahme){_WHEN}|admitted|{_WHEN}(of)?admi.*",
        f"{_ACTUAL}(start|begin|from|arriv.*){_WHEN}|start",
        f"(visit|encounter|service)?{_WHEN}",
    ],
    "end": [
        f"{_ACTUAL}(disch|discharged?|dschrg|entlass.*){_WHEN}|discharged|{_WHEN}(of)?discharged?",
        f"{_ACTUAL}((?<!att)end|stop|thru){_WHEN}|end|stop",
    ],
    "kind": ["(visit|encounter|admission|stay)?(type|class|kind)"],
    "code": [
        "(dx|diag.*|icd[0-9]*|proc.*|cpt|drug|med.*|lab|test|item|loinc|atc|ndc|snomed)?(code|cd)",
        "icd.*|dx|diagnosis|procedure|drug.*|medication|itemid|loinc|atc|ndc|cpt|(test|lab)name",
        "(?!zip|post).*code",
    ],
    "value": ["valuenum|valueasnumber|numericvalue", "(result|lab)?value|result"],
    "unit": [".*(units?|uom)"],
}
# A column of times, by the words of its name.
_TIME = re.compile(
    r"(date|time|stamp|dt|dtc|dtt?m|datum|zeit|zeitpunkt|edat|edon)\b"
    r"|\b(ts|tm|when|instant|fecha|datum\w*|(date|time)(of)?(?!s\b|zone)\w*)\b|\b(at|on)$"
    r"|^(start|stop|end|issued|reported|resulted|released|collected|drawn|ordered|recorded)$"
)
_KNOWN = re.compile(
    "store|result|rslt|report|rept|issue|verif|valid|release|final|sign|authori|enter|entry|record"
    "|document|avail|file|posted|noted|befund|freigabe|ergebnis"
)
# These may come long before the event is known. For a drug, the order or the start is the event.
_EARLY = re.compile(
    r"collect|\bcoll\b|\bcoll[dt]|sampl|speci?m|\bspec\b|draw|taken|obtain|receiv|accession|prelim"
    "|onset|effective|admi(t|ss|sn)|sched|plan|entnahme|abnahme|eingang|prelev|lbdtc"
)
_BEGUN = re.compile("start|begin|from|order|request|auftrag")
_DRUGS = "med|drug|presc|rx"
_PREFIXES = {
    "diag|dgns|dx|cond|problem": "DX",
    "proc|prcdr": "PR",
    _DRUGS: "RX",
    "lab|measure": "LAB",
}


def _letters(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


def _words(column: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", column)).lower()


def _distinct_times(columns: Sequence[str]) -> list[str]:
    """A time may come as a datetime, a date and a clock. The first of these stands for it."""
    best: dict[str, str] = {}
    for column in sorted(
        columns, key=lambda c: [w not in _letters(c) for w in ("datetime", "dat", "dt")]
    ):
        best.setdefault(re.sub("date?|time|dt|tm", "", _letters(column)), column)
    return [column for column in columns if column in best.values()]


@dataclass(frozen=True)
class _Table:
    files: tuple[str, ...]
    columns: tuple[str, ...]
    first_part: Part | None = None

    @property
    def name(self) -> str:
        return "_".join(re.findall(r"[a-z]+", base_name(self.files[0]))[:3]) or "table"

    def guesses(self, field: str) -> list[str]:
        fitting = (
            column
            for pattern in _GUESSES[field]
            for column in self.columns
            if re.fullmatch(pattern, _letters(column))
        )
        return list(dict.fromkeys(fitting))

    def rivals(self, field: str) -> list[str]:
        """The columns that fit the likeliest pattern, one for each time that they name."""
        for pattern in _GUESSES[field]:
            if found := [c for c in self.columns if re.fullmatch(pattern, _letters(c))]:
                return _distinct_times(found)
        return []

    def guess(self, field: str) -> str | None:
        return next(iter(self.guesses(field)), None)

    def share_among(self, column: str, values: Sequence[str]) -> float:
        """Of a column's first filled cells."""
        if self.first_part is None:
            return 0
        part, key = self.first_part, column_key(column)
        try:
            cells = next(part.cells(part.header(), [key], MISSING_VALUES), None)
        except DataError:
            return 0
        if cells is None:
            return 0
        texts = exact_text(cells[key]).drop_nulls()
        return int(texts.str.to_lowercase().is_in(values).sum()) / max(len(texts), 1)

    def column(self, name: str | None) -> str | None:
        return next((c for c in self.columns if name and column_key(c) == column_key(name)), None)

    def side_by_side(self) -> list[str]:
        """Prefixes of numbered code columns, such as DX1 to DX10."""
        stems = Counter(m[1] for c in self.columns if (m := re.fullmatch(r"(.*\D)\d+", c)))
        coded = re.compile("dx|diag|dgns|icd|pr[oc]|cpt|hcpcs", re.IGNORECASE)
        return [stem for stem, count in stems.items() if count > 2 and coded.search(stem)]


def _tables(files: Sequence[Part]) -> list[_Table]:
    """Files with the same header and, digits aside, the same name are parts of one table."""
    groups: dict[tuple[str, tuple[str, ...]], list[Part]] = {}
    for file in filter(may_hold_rows, files):
        try:
            names = file.header().names
        except DataError:
            continue
        if len(names) > 1 and not is_row_of_data(names):
            groups.setdefault((re.sub(r"[\d\W_]", "", _table_path(file)), names), []).append(file)
    return [_Table(_file_names(own, files), names, own[0]) for (_, names), own in groups.items()]


def _table_path(file: Part) -> str:
    """Parts as Spark and Hive name them stand for their folder."""
    return re.sub(r"(/[^/]+=[^/]*/.*|/part-\d[^/]*)$", "", table_key(file.name))


def _file_names(own: Sequence[Part], files: Sequence[Part]) -> tuple[str, ...]:
    """A folder or a pattern where one fits, since a list would leave later parts out."""
    start = commonprefix([_table_path(f) for f in own])  # noqa: RUF071 (labs_1, labs_2)
    is_one_file = len(own) == 1 and start == table_key(own[0].name)
    for pattern in () if is_one_file else (start.rstrip("/"), re.sub(r"\d*$", "*", start, count=1)):
        if pattern.strip("*"):
            found = match_files(files, pattern, "", strict=False)
            if [file for file in found if file.size or file in own] == list(own):
                return (pattern,)
    return tuple(file.name for file in own)


def _scalar(text: str) -> str:
    plain = re.fullmatch(r"\w[\w./-]*", text) and text != "null"
    return text if plain else json.dumps(text, ensure_ascii=False)


def _line(key: str, value: str | None, lacking: str | None = None) -> list[str]:
    if value is not None:
        return [f"{key}: {_scalar(value)}"]
    return [f"{key}:  {UNSETTLED} {lacking}"] if lacking else []


def _block(name: str, table: _Table | None, lines: list[str], depth: int = 1) -> Iterator[str]:
    otherwise = ", or remove this block" if name == "visits" else ""
    head = _line("file", None, f"the file with the {name}{otherwise}")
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
    if table.column(shared) or (shared and not table.columns):
        return []
    return _line(field, table.guess(field) or table.column("id"), f"the column of the {what}'s ID")


def _sex_lines(table: _Table) -> list[str]:
    """Words are understood. Numbers are not guessed at: 1 is male here and female there."""
    columns, clear = table.guesses("sex"), (*FEMALE_WORDS, *MALE_WORDS, *OMOP_CONCEPTS)
    shares = {column: table.share_among(column, clear) for column in columns}
    best = max(shares, key=shares.__getitem__, default=None)
    if best is None or shares[best] > 0.6:
        return _line("sex", best)
    return [
        "sex:",
        f"  column: {_scalar(best)}",
        f"  female:  {UNSETTLED} the value in that column that means female",
        f"  male:  {UNSETTLED} the value that means male",
    ]


def _open_choice(key: str, what: str, columns: Sequence[str]) -> list[str]:
    """Its value is no column, since a time that was left empty would be accepted."""
    return [f"{key}: FILL_IN  {UNSETTLED} {what}. The table has {', '.join(map(_scalar, columns))}"]


def _visit_time(table: _Table, field: str, lacking: str) -> list[str]:
    first, *others = rivals = table.rivals(field) or [""]
    if others:
        return _open_choice(field, f"the {field} of the whole visit", rivals)
    return _line(field, first or None, lacking)


def _event_time(table: _Table, lacking: str | None) -> list[str]:
    """Only a time by which the event was known will do. The names may leave that open."""
    named = {c: _words(c) for c in table.columns if not re.search("birth|death", c.lower())}
    times = _distinct_times([column for column, words in named.items() if _TIME.search(words)])
    is_order = re.search(f"{_DRUGS}|order", table.name) and not table.guess("value")
    sound = [
        column
        for column in times
        if not _EARLY.search(named[column]) and (is_order or not _BEGUN.search(named[column]))
    ]
    # An end may be planned, or years away, so it is never chosen.
    ends = [column for column in sound if re.search(r"stop|end(\b|d|t)|thru|disch", named[column])]
    known = [column for column in sound if _KNOWN.search(named[column]) and column not in ends]
    others = [column for column in times if column not in ends]
    if len(known) == 1 or (len(others) == 1 and others[0] in sound):
        return _line("time", (known or others)[0])
    if others:
        return _open_choice("time", "when it was reported, not when it was sampled or began", times)
    return _line("time", None, lacking)


def _event_lines(table: _Table, ids: dict[str, str | None], code: list[str]) -> list[str]:
    visit = table.column(ids["visit_id"]) or table.guess("visit_id")
    lines = list(code)
    if visit and not table.column(ids["subject_id"]) and not table.guess("subject_id"):
        lines.append("subject_from_visit: true")
    else:
        lines += _own_id(table, "subject_id", ids["subject_id"], "subject")
    if not table.column(ids["visit_id"]):
        lines += _line("visit_id", visit or (ids["visit_id"] and f"{ids['visit_id']}?"))
    lacking = None if visit else "the column of that time"
    time = _line("time", None, lacking) if table.side_by_side() else _event_time(table, lacking)
    if time:
        lines += [
            "# When the event became known. Billing codes have no time: they come at discharge.",
            *time,
        ]
    return lines + _line("value", table.guess("value")) + _line("unit", table.guess("unit"))


def _events(
    tables: Sequence[_Table], rest: Sequence[_Table], ids: dict[str, str | None]
) -> Iterator[str]:
    used = set(RESERVED_TABLES)
    for table in tables:
        blocks = [
            (stem, "each", [f"each: {_scalar(stem + '[0-9]*')}"]) for stem in table.side_by_side()
        ]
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
                "code",
                template,
                'a template in quotes, such as "DX//{Column}", or remove this block',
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
        *(f"  {line}" for line in _line("visit_id", ids["visit_id"])),
        *_block("subjects", subjects, [
            *_own_id(person, "subject_id", ids["subject_id"], "subject"),
            *_line("birth", person.guess("birth"), "the column of the date or year of birth"),
            *_sex_lines(person),
            *_line("death", person.guess("death"), no_death),
        ]),
        *_block("visits", visits, [
            *_own_id(stay, "subject_id", ids["subject_id"], "subject"),
            *_own_id(stay, "visit_id", ids["visit_id"], "visit"),
            *_visit_time(stay, "start", "the column of the visit's start"),
            *_visit_time(stay, "end", "the column of its end, or remove this line"),
            *_line("kind", stay.guess("kind")),
        ]),
        *(_block("deaths", deaths, [
            *_own_id(deaths, "subject_id", ids["subject_id"], "subject"),
            *_line("time", deaths.guess("death")),
        ]) if deaths else ()),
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
