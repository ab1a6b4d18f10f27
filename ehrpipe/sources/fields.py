"""The fields that each kind of table yields, and the columns that they need."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from ehrpipe.config.mapping import (
    ATTRIBUTE,
    MISSING_VALUES,
    PLACEHOLDER,
    CohortTable,
    Columns,
    Condition,
    Deaths,
    Events,
    Periods,
    Source,
    Splits,
    Subjects,
    Table,
    Time,
    Visits,
)
from ehrpipe.sources.parts import column_key

SODIUM = "NA"


def with_defaults(table: Table, source: Source) -> Table:
    """The table with what the source states for all tables filled in."""
    table = replace(
        table,
        subject_id=table.subject_id or source.subject_id,
        time_format=table.time_format or source.time_format,
    )
    if isinstance(table, Events) and table.static and not table.subject_from_visit:
        return replace(table, visit_id=())
    if isinstance(table, Visits | Events) and source.visits is not None:
        table = replace(table, visit_id=table.visit_id or source.visit_id)
    if isinstance(table, Events) and table.subject_from_visit:
        table = replace(table, subject_id=())
    return table


def text_fields(table: Table) -> dict[str, Columns]:
    fields = {"subject_id": table.subject_id}
    match table:
        case Subjects():
            fields["sex"] = table.sex.column
        case Visits():
            fields |= {"visit_id": table.visit_id, "kind": table.kind}
        case Splits():
            fields["split"] = table.split
        case Events():
            fields |= {"visit_id": table.visit_id, "unit": table.unit}
    if isinstance(table, Subjects | Visits):
        fields |= {ATTRIBUTE + column.removesuffix("?"): (column,) for column in table.attributes}
    return fields


def time_fields(table: Table, follow_up_column: str | None) -> dict[str, Time | None]:
    match table:
        case Subjects():
            follow_up = Time((follow_up_column,)) if follow_up_column else None
            return {"birth": table.birth, "death": table.death, "follow_up": follow_up}
        case Visits():
            return {
                "start": table.start or table.end,
                "end": table.end or table.start,
                "death": table.death,
            }
        case Deaths():
            return {"death": table.time}
        case Periods():
            return {"start": table.start, "end": table.end}
        case Events() | CohortTable():
            return {"time": table.time}
    return {}


def flag_fields(table: Table) -> dict[str, dict[str, Condition]]:
    """Each is true where its tests hold, as `where` would, and false if it has none."""
    match table:
        case Subjects():
            return {"died": table.died}
        case Visits():
            return {"died": table.died, "in_progress": table.in_progress, "ended": table.ended}
        case Events():
            flags = {"at_discharge": table.known_at_discharge, "not_input": table.not_input}
            return {name: tests for name, tests in flags.items() if tests}
    return {}


def empty_cells(table: Table, missing_values: tuple[str, ...]) -> tuple[str, ...]:
    """What counts as empty in every column. Beside a result, `NA` may be the code of sodium."""
    if isinstance(table, Events) and table.value and missing_values == MISSING_VALUES:
        return tuple(text for text in missing_values if text != SODIUM)
    return missing_values


def sodium_columns(block: Events) -> list[str]:
    """The keys in which `NA` may be a code: the last to name the test, and any that asks for it."""
    keys = map(column_key, PLACEHOLDER.findall(as_template(block.code[-1])))
    last_resort = [key for key in keys if key not in map(column_key, block.unit)][-1:]
    return last_resort + [
        column_key(name) for name, test in block.where.items() if SODIUM in test.is_
    ]


def as_template(code: str) -> str:
    """A bare word is a column. With `//` and no braces it is one code for every row."""
    return code if "{" in code or "//" in code else f"{{{code}}}"


def code_starts(block: Events) -> list[str]:
    """Of each template, the text before its first column."""
    return [as_template(template).partition("{")[0] for template in block.code]


def code_needs(templates: tuple[str, ...]) -> Iterator[Columns]:
    """The first template must be usable. Those it falls back on may name absent columns."""
    for rank, template in enumerate(templates):
        for column in PLACEHOLDER.findall(as_template(template)):
            if column != "each":
                yield (f"{column}?" if rank else column,)


def needs(table: Table, follow_up_column: str | None) -> Iterator[tuple[str, Columns]]:
    """Each config key with the columns of which it needs one."""
    for key, columns in text_fields(table).items():
        yield "attributes" if key.startswith(ATTRIBUTE) else key, columns
    for key, time in time_fields(table, follow_up_column).items():
        if time is not None:
            for columns in (time.column, time.year, time.month, time.day, time.age):
                yield "time" if isinstance(table, Deaths) else key, columns
    for column in table.where:
        yield "where", (column,)
    for key, tests in flag_fields(table).items():
        yield from ((key, (column,)) for column in tests)
    if isinstance(table, Events):
        yield "value", table.value
        yield "operator", table.operator.column
        yield "category", table.category
        yield from (("each", (pattern,)) for pattern in table.each)
        yield from (("code", columns) for columns in code_needs(table.code))


def matching(key: str, available: list[str]) -> list[str]:
    """The columns that one name stands for: itself, or all that fit its `*`."""
    if key in available or "*" not in key:
        return [key] if key in available else []
    return [name for name in available if fnmatchcase(name, key)]
