"""Codes from templates, their normalisation, and crosswalks."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from ehrpipe.config.mapping import PLACEHOLDER, Events
from ehrpipe.sources.cells.text import EXPONENT_FORM, NO_TEXT, text
from ehrpipe.sources.fields import as_template


def _code_proper(schema: pl.Schema, template: str) -> pl.Expr:
    """The template's last column. Those before it name the coding system."""
    columns = PLACEHOLDER.findall(as_template(template))
    return text(schema, columns[-1]) if columns else NO_TEXT


def code_from(schema: pl.Schema, templates: Sequence[str], block: Events) -> pl.Expr:
    """The first template whose cells are all filled and whose code is mapped."""

    def filled(template: str) -> pl.Expr:
        pieces = PLACEHOLDER.split(as_template(template))
        parts = [text(schema, p) if i % 2 else pl.lit(p) for i, p in enumerate(pieces)]
        if len(parts) > 1:
            code = parts[-2]
            if block.unmapped:
                code = pl.when(~code.is_in(block.unmapped)).then(code)
            if block.strip_dots:
                code = code.str.replace_all(".", "", literal=True)
            if block.prefix_length:
                code = code.str.head(block.prefix_length)
            parts[-2] = code
        return pl.concat_str(part for part, piece in zip(parts, pieces, strict=True) if piece)

    code = pl.coalesce(filled(template) for template in templates)
    return code.map_batches(_composed, pl.String, is_elementwise=True)


def _composed(codes: pl.Series) -> pl.Series:
    """An accent may be part of its letter or follow it, and the two look the same."""
    is_ascii = codes.str.len_bytes().equals(codes.str.len_chars())
    return codes if is_ascii else codes.str.normalize("NFC")  # slow even where it changes nothing


def is_unmapped(schema: pl.Schema, block: Events) -> pl.Expr:
    if not block.unmapped:
        return pl.lit(False)
    marks = (_code_proper(schema, template).is_in(block.unmapped) for template in block.code)
    return pl.any_horizontal(marks).fill_null(False)


def is_damaged(schema: pl.Schema, block: Events) -> pl.Expr:
    """As `1.09E+15`, different codes look alike."""
    whole = code_from(schema, block.code, replace(block, strip_dots=False, prefix_length=None))
    return whole.str.contains(rf"(^|[^\w.,]){EXPONENT_FORM}").fill_null(False)


def cross(rows: pl.DataFrame, crosswalk: pl.DataFrame) -> pl.DataFrame:
    """Replaces codes, one by several if so listed, and marks in `crossed` the rows it knew.

    `from` is either a whole code, or what follows its last `//`: the prefix then stays.
    """
    codes = rows.select(pl.col("code").drop_nulls().unique())
    whole = codes.join(crosswalk, left_on="code", right_on="from")
    bare = (
        codes.join(whole, "code", "anti")
        .with_columns(
            prefix=pl.col("code").str.extract("^(.*//)").fill_null(""),
            bare=pl.col("code").str.replace("^.*//", ""),
        )
        .join(crosswalk, left_on="bare", right_on="from")
        .select(
            "code",
            pl.when(pl.col("to").str.contains("//"))
            .then("to")
            .otherwise(pl.col("prefix") + pl.col("to"))
            .alias("to"),
        )
    )
    found = pl.concat([whole, bare]).sort("code", "to")
    return (
        rows.join(found, "code", "left", maintain_order="left_right")
        .with_columns(crossed=pl.col("to").is_not_null(), code=pl.coalesce("to", "code"))
        .drop("to")
    )
