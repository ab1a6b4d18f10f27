"""SAS data sets (.sas7bdat) and transport files (.xpt), through ReadStat."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, cast

import polars as pl

from ehrpipe.errors import DataError
from ehrpipe.sources.connectors.drivers import needs_extra
from ehrpipe.sources.connectors.files import SourceFile
from ehrpipe.sources.connectors.parts import Header
from ehrpipe.sources.connectors.typed import typed_cells

_ROWS_PER_READ = 1_000_000  # each read skips over the rows before it, so they are large
_TRANSPORT_RECORD_BYTES = 80
_ENDING = re.compile(r"\.(sas7bdat|xpt)(\.\w+)?$", re.IGNORECASE)


def is_sas(name: str) -> bool:
    return bool(_ENDING.search(name.strip()))


@dataclass(frozen=True)
class SasFile(SourceFile):
    def _own_header(self, wanted: Collection[str], encoding: str | None) -> Header:
        _, about = self._read(metadataonly=True, encoding=encoding)
        rows = about.number_rows or self.size // (8 * max(len(about.column_names), 1))
        return Header(tuple(about.column_names), rows, encoding=encoding)

    def _own_cells(
        self, header: Header, keys: Sequence[str], missing_values: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        return typed_cells(self.name, self._blocks(header, keys), missing_values)

    def _blocks(self, header: Header, keys: Sequence[str]) -> Iterator[pl.DataFrame]:
        for offset in count(0, _ROWS_PER_READ):
            block, _ = self._read(
                usecols=header.names_of(keys),
                row_offset=offset,
                row_limit=_ROWS_PER_READ,
                encoding=header.encoding,
            )
            if len(block):
                yield block
            if len(block) < _ROWS_PER_READ:
                return

    def _read(self, **options: Any) -> tuple[pl.DataFrame, Any]:
        with needs_extra("sas", f"{self.name}: reading a SAS file"):
            import pyreadstat
        damaged = DataError(
            f"{self.name}: the SAS file is truncated or damaged, or its text is in another "
            "encoding. Copy it again, or set source.encoding."
        )
        with self.open() as stream:
            is_transport = stream.read(13) == b"HEADER RECORD"
            # A transport file does not state its number of rows, so only this shows a cut.
            if is_transport and stream.seek(0, 2) % _TRANSPORT_RECORD_BYTES:
                raise damaged
            stream.seek(0)
            read: Any = pyreadstat.read_xport if is_transport else pyreadstat.read_sas7bdat
            try:
                return cast(
                    tuple[pl.DataFrame, Any], read(stream, output_format="polars", **options)
                )
            except (
                pyreadstat.ReadstatError,
                pyreadstat.PyreadstatError,
                ValueError,
                OverflowError,
            ):
                raise damaged from None
