"""Measures of what the reader had to assume, or could not use, in one table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ehrpipe.sources.binding import BoundTable
from ehrpipe.validation.checks import Measure, list_names


def reading_measures(
    bound: BoundTable,
    unread_parts: Sequence[str],
    counts: Mapping[str, int],
    dialects: Mapping[str, Mapping[str, str]],
) -> Iterator[Measure]:
    def measure(check: str, failed: int, total: int, detail: str = "") -> Measure:
        return Measure(f"{check}:{bound.name}", failed, total, detail)

    parts = len(bound.files) + len(unread_parts)
    yield measure("unread_parts", len(unread_parts), parts, list_names(unread_parts))
    assumed = [column for column, dialect in dialects.items() if "encoding" in dialect]
    assumed += sorted(key for file in bound.files for key in file.assumed_encoding)
    if assumed:
        columns = len({*assumed, *(key for file in bound.files for key in file.keys)})
        yield measure("assumed_encoding", len(assumed), columns, list_names(assumed))
    if sexes := counts.get("sexes"):
        # Cells that were not understood may be the other sex only if one of the two is absent.
        is_harmless = sexes == 1 or ("sex_F" in counts and "sex_M" in counts)
        yield replace(measure("unclear_sex", counts["unclear_sex"], sexes), advisory=is_harmless)
    for check, total in (
        ("contradicted_times", "twin_times"),
        ("filter_near_misses", "filter_cells"),
    ):
        if counts.get(total):
            yield measure(check, counts[check], counts[total])
