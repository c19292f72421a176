"""Opening each file in its format, which its content shows."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..errors import DataError
from . import libsvm, naming
from .base import EmptyFile, ReadOptions, TableFile
from .byte_stream import first_lines
from .dialect import detect_dialect, is_blank
from .json_lines import JsonLinesFile, is_json_lines
from .memory import MemoryTable, is_table
from .parquet import ParquetFile, is_parquet
from .paths import expand
from .text import TextFile


def open_files(
    source: Any, options: ReadOptions, known: Collection[str], orders: Sequence[Sequence[str]]
) -> list[TableFile]:
    """Open the files and name their columns.

    Args:
        source: Paths, or a table in memory.
        options: What the user has said of the files.
        known: Names that a header may have.
        orders: The orders of columns that are expected, as in `name_columns`.

    Raises:
        DataError: A file is missing or is no table, or all files are empty.
    """
    if is_table(source):
        table = MemoryTable(source, options.decimal)
        naming.name_columns(table, known, orders)
        return [table]
    files: list[TableFile] = []
    expected, has_content = orders[0] if orders else (), False
    for path in expand(source):
        files.append(file := _open(path, options, known, bool(orders), expected))
        if not isinstance(file, EmptyFile | libsvm.LibsvmFile):
            naming.name_columns(file, known, orders)
            known = {*known, *file.names} - {""} if file.has_header else known
            orders = orders or [list(filter(None, file.names))]
        file.sample = []  # there may be thousands of files
        has_content |= not isinstance(file, EmptyFile)
    if not has_content:
        raise DataError(f"{files[0].path} is empty{', and so are the others' * (len(files) > 1)}.")
    if with_pairs := [file for file in files if isinstance(file, libsvm.LibsvmFile)]:
        names = expected or libsvm.choose_columns(with_pairs)
        for file in with_pairs:
            file.take_columns(names)
        if not expected:
            with_pairs[0].note(f"{with_pairs[0].path} is read as libsvm or libffm")
    return files


def _open(
    path: Path,
    options: ReadOptions,
    known: Collection[str],
    has_expected_columns: bool,
    trained_on: Sequence[str],
) -> TableFile:
    if is_parquet(path):
        return ParquetFile(path, options.decimal)
    start, is_whole = first_lines(path, options.encoding)
    if is_whole and is_blank(start):
        return EmptyFile(path)
    if is_json_lines(start):
        return JsonLinesFile(path, options)
    # The first release read pairs as ids in a table. Its runs have that table's columns.
    if not options.separator and libsvm.are_libsvm_columns(trained_on) and libsvm.is_libsvm(start):
        return libsvm.LibsvmFile(path, options)
    dialect = detect_dialect(start, path, known, has_expected_columns, options)
    return TextFile(path, dialect, options)
