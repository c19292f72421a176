"""Typed Arrow columns as text, so that a value is the same id as its text in a CSV file."""

from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from .notation import BAR


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def list_lengths(column: Any) -> Any:
    """Return each list's length as int32, with 0 for a null."""
    return pc.fill_null(pc.list_value_length(column), 0).cast(pa.int32())


def as_text(column: Any, between: str = BAR, trims_fractions: bool = True) -> Any:
    """Convert an Arrow column to strings without nulls.

    Args:
        column: An array of any type that is not nested, or of lists of such a type.
        between: What joins a list's items.
        trims_fractions: As in `Encoding`.
    """
    if pa.types.is_string(column.type) and not column.null_count:
        return column
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if kind == pa.uuid():  # as a text file has them
        column = pa.array([cell and str(cell) for cell in column.to_pylist()], pa.string())
    elif is_list(kind):
        ends = pc.cumulative_sum(list_lengths(column))
        offsets = pa.concat_arrays([pa.array([0], pa.int32()), ends])
        items = as_text(column.flatten(), between, trims_fractions)
        return pc.binary_join(pa.ListArray.from_arrays(offsets, items), between)
    elif pa.types.is_floating(kind):
        column = _float_texts(column)
    try:
        column = column.cast(pa.string())
    except pa.ArrowInvalid:  # bytes that are no text
        column = pa.array([_decoded(cell or b"") for cell in column.to_pylist()], pa.string())
    column = pc.fill_null(column, "") if column.null_count else column
    return _trimmed(column, kind) if trims_fractions else column


def _float_texts(column: Any) -> Any:
    """Spell whole floats as integers, since pandas makes floats of ids if one is missing."""
    wide = column.cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**53))
    whole = pc.if_else(is_whole, wide, 0).cast(pa.int64()).cast(pa.string())
    others = (wide if column.type == pa.float16() else column).cast(pa.string())
    # NaN is empty whichever words count as empty.
    return pc.if_else(is_whole, whole, pc.if_else(pc.is_nan(wide), "", others))


def _trimmed(texts: Any, kind: Any) -> Any:
    """Drop the zeros that only the type's unit or scale has added. A zone is spelled +01:00."""
    if pa.types.is_decimal(kind):
        if pc.match_substring(texts, "E").true_count:  # Arrow writes 1E-7 for 0.0000001
            plain = [cell and format(Decimal(cell), "f") for cell in texts.to_pylist()]
            texts = pa.array(plain, pa.string())
    elif not (pa.types.is_timestamp(kind) or pa.types.is_time(kind)):
        return texts
    texts = pc.replace_substring_regex(texts, r"(?:\.0+|(\.\d*[1-9])0*)($|[-+Z])", r"\1\2")
    if getattr(kind, "tz", None):
        texts = pc.replace_substring(texts, "Z", "+0000")
        texts = pc.replace_substring_regex(texts, r"([-+]\d\d)(\d\d)$", r"\1:\2")
    return texts


def _decoded(cell: bytes) -> str:
    """Spell a binary id as text, or else in hexadecimal, whatever its block's other ids are."""
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return cell.hex()
