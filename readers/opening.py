"""`open_data`: one pass over the files that checks, indexes and describes them.

Note [Roles follow from all rows]
    The statistics of a column depend on its role, and the role on all of its cells. So the first
    pass guesses the roles from the first block, and collects statistics under that guess while it
    surveys the columns. Only if the whole survey gives other roles are the files read again. An
    error under a guess is kept back until the guess has proved right.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from .cells.notation import BAR, MISSING_WORDS, Notation
from .data import Data, _Entry
from .encoding import Encoding
from .errors import DataError
from .features.checksums import Checksums
from .features.inference import USUAL_NAMES, Inference
from .features.roles import resolve
from .features.statistics import DataStatistics
from .formats.base import Block, ReadOptions, TableFile
from .formats.choosing import open_files
from .formats.dialect import column_name
from .formats.paths import Paths


def open_data(
    paths: Paths | Any,
    *,
    label: Sequence[str] | str | None = None,
    dense: Sequence[str] | None = None,
    sparse: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    ignore_unless_named: Sequence[str] = (),
    positive_from: float | None = None,
    binary: bool = True,
    table_rows: int | None = None,
    growing: bool = False,
    like: Encoding | None = None,
    labelled: bool = True,
    encoding: str | None = None,
    decimal: str | None = None,
    separator: str | None = None,
    bag_separator: str | None = None,
    missing: Sequence[str] | None = None,
) -> Data:
    """Read files once, to check every cell and to choose their encoding.

    Columns are given by name or by number from 1. The roles of the others are inferred, unless both
    `dense` and `sparse` are given.

    Args:
        paths: Files, globs or folders. Each file is CSV, TSV, other separated text, Parquet, JSON
            Lines, libsvm or libffm. Or a table in memory: a pandas or Arrow table, or a dict of
            columns.
        label: The label column, or several. By default it is found by its name or its values.
        dense: The columns of numbers, or of vectors.
        sparse: The columns of ids. A cell such as `a|b|c` is a bag.
        ignore: The columns to leave out.
        ignore_unless_named: Columns to leave out, unless `dense` or `sparse` has them.
        positive_from: The least label that counts as 1.
        binary: Whether labels must be 0 or 1, or be made so. With False they may be any number.
        table_rows: The size of every table. By default it follows the number of distinct ids.
        growing: Without `table_rows`, whether the tables grow, so that no two ids share a row.
        like: An earlier encoding to apply. The arguments from `label` to `growing` are then not
            used.
        labelled: With `like`, False means that labels are not read. The batches' labels are 0.
        encoding: The character encoding, such as "cp1251", of text that is not UTF-8, UTF-16 or
            Windows-1252. A byte-order mark overrides it.
        decimal: The decimal mark, "." or ",". By default each file's numbers show it.
        separator: What stands between the cells of a text file. By default each file shows it.
        bag_separator: What stands between the ids in a cell, "|" by default. The encoding stores
            it.
        missing: The words that count as an empty cell, by default "NA", "null" and the like. With
            an empty list, only a cell with nothing in it is empty. The encoding stores them.

    Returns:
        The indexed files, with their encoding.

    Raises:
        DataError: A file is missing, a cell is bad, or the columns' roles are unclear.

    Example:
        >>> data = open_data("clicks/*.csv.gz", label="clicked", ignore=["session"])
        >>> print(data)  # each column's role, and anything unusual
    """
    words = None if missing is None else missing_words(missing)
    check_options(encoding, decimal, table_rows, separator, bag_separator)
    if like is not None:
        _check_agrees(like, bag_separator, words)
        bag_separator, words = like.bag_separator, like.missing
    words = MISSING_WORDS if words is None else words
    options = ReadOptions(encoding, decimal, separator, bag_separator, frozenset({"", *words}))
    if like is not None:
        return _open_like(paths, options, like, labelled)
    named = (*([label] if isinstance(label, str) else label or ()), *(dense or ()), *(sparse or ()))
    files = _open(paths, options, {*USUAL_NAMES, *map(column_name, map(str, named))}, None)
    first = first_with_rows(files)
    if bag_separator is None and "token_seq" in first.types.values():
        bag_separator = " "
        first.note(f"{first.path} has a token_seq, so spaces separate the ids in all its cells")
    names = list(filter(None, first.names))
    inputs = resolve(dense or (), names, first.path) + resolve(sparse or (), names, first.path)
    spare = [name for name in resolve(ignore_unless_named, names, first.path) if name not in inputs]
    ignore = [*resolve(ignore, names, first.path), *spare]
    inference = Inference(first, label, dense, sparse, ignore, bag_separator is None)
    notation = Notation("", bag_separator or BAR, options.missing)
    index, statistics = _first_pass(files, inference, notation, positive_from)
    chosen = replace(
        statistics.encoding(names, binary, table_rows, growing),
        had_decimal_comma=_has_decimal_comma(files),
        bag_separator=notation.bag_separator,
        missing=words,
        trims_fractions=notation.trims_fractions,
    )
    checksum = statistics.checksums.of_used_columns(chosen)
    return Data(files, index, chosen, _used(chosen, True), statistics.roles, checksum)


def missing_words(missing: Sequence[str] | str) -> tuple[str, ...]:
    words = [missing] if isinstance(missing, str) else missing
    return tuple(dict.fromkeys(filter(None, (str(word).strip() for word in words))))


def check_options(
    encoding: str | None,
    decimal: str | None,
    table_rows: int | None,
    separator: str | None,
    bag_separator: str | None,
) -> None:
    if decimal not in (None, ".", ","):
        raise DataError(f"The decimal mark is '.' or ',', not {decimal!r}.")
    if table_rows is not None and not 0 < table_rows < 2**32:
        raise DataError(f"A table has 1 to {2**32 - 1:,} rows, not {table_rows:,}.")
    try:
        "x".encode(encoding or "utf-8")
    except LookupError:
        raise DataError(f"There is no text encoding {encoding!r}. Try cp1251 or gbk.") from None
    for flag, mark in (("--separator", separator), ("--bag-separator", bag_separator)):
        if mark is not None and (not mark or any(c.isalnum() or c in '"\r\n\0' for c in mark)):
            raise DataError(
                f"{flag} cannot be {mark!r}. Give a mark such as ';', with no letter, digit, "
                "quote or line end."
            )


def _check_agrees(like: Encoding, bag_separator: str | None, words: Sequence[str] | None) -> None:
    for name, agrees, stored in (
        ("bag_separator", bag_separator in (None, like.bag_separator), like.bag_separator),
        ("missing", words is None or set(words) == set(like.missing), like.missing),
    ):
        if not agrees:
            raise DataError(f"The encoding has {name}={stored!r}, and gives it. Leave {name} out.")


def _open(
    source: Any, options: ReadOptions, known: Collection[str], like: Encoding | None
) -> list[TableFile]:
    orders: list[Sequence[str]] = []
    if like is not None:
        labels = {each.name for each in like.labels}
        orders = [like.columns, [name for name in like.columns if name not in labels]]
    files = open_files(source, options, known, orders)
    if _has_decimal_comma(files) or (like and like.had_decimal_comma):
        for file in files:
            file.mark_points_ambiguous()
    return files


def _open_like(source: Any, options: ReadOptions, like: Encoding, labelled: bool) -> Data:
    files, names = _open(source, options, like.columns, like), _used(like, labelled)
    _require(files, names)
    checksums = Checksums()
    index = _scan(files, names, lambda file, b: checksums.add_block(b, file.decimal_mark, like))
    return Data(files, index, like, names, None, checksums.of_used_columns(like))


def _used(encoding: Encoding, labelled: bool) -> list[str]:
    used: Any = (*(encoding.labels if labelled else ()), *encoding.dense, *encoding.sparse)
    return list(dict.fromkeys(column.name for column in used))


def _has_decimal_comma(files: list[TableFile]) -> bool:
    return any(file.decimal_mark == "," for file in files)


def first_with_rows(files: list[TableFile]) -> TableFile:
    """Return the file whose columns count, and note in the others which of theirs do not."""
    first = next((file for file in files if file.has_rows), None)
    if first is None:
        raise DataError(f"{files[0].path} has no rows.")
    own = {"", *first.names}
    for file in files:
        if extra := [name for name in file.names if name not in own]:
            file.note(f"{file.path}: {first.path} has no {', '.join(extra[:5])}; left out")
    return first


def _first_pass(
    files: list[TableFile], inference: Inference, notation: Notation, positive_from: float | None
) -> tuple[list[_Entry], DataStatistics]:
    """Return the index, and the statistics of all rows. See Note [Roles follow from all rows]."""
    first = next(file for file in files if file.has_rows)
    guess: DataStatistics | None = None
    failure: DataError | None = None

    def start() -> DataStatistics:
        statistics = DataStatistics(inference.roles(), notation, positive_from)
        _require(files, statistics.names)
        return statistics

    def visit(file: TableFile, block: Block) -> None:
        nonlocal guess, failure
        own = replace(notation, mark=file.decimal_mark)
        for name, survey in inference.surveys.items():
            if name in block.columns:
                survey.add(block.columns[name], own, file is first)
        if failure is None:
            try:
                guess = guess or start()
                guess.add(block, file.decimal_mark)
            except DataError as error:
                if not inference.surveys:  # nothing was guessed
                    raise
                failure = error

    index = _scan(files, inference.names, visit)
    if not index:
        raise DataError(f"{first.path} has no rows.")
    if guess is not None and len(index) == 1 and failure is None:
        return index, guess
    final = start()
    if guess is None or not guess.roles.reads_as(final.roles):
        _scan(files, final.names, lambda file, block: final.add(block, file.decimal_mark))
        return index, final
    if failure is not None:
        raise failure
    guess.roles = final.roles
    return index, guess


def _require(files: list[TableFile], names: Sequence[str]) -> None:
    for file in files:
        file.require(names)


def _scan(
    files: list[TableFile], names: list[str], visit: Callable[[TableFile, Block], None]
) -> list[_Entry]:
    """Visit each block that has rows, with those of the columns that it has. Return the index."""
    index, rows = [], 0
    for at, file in enumerate(files):
        own = set(file.names)
        for block in file.blocks([name for name in names if name in own], None):
            if block.rows:
                visit(file, block)
                index.append(_Entry(at, block.address, rows, block.rows))
                rows += block.rows
    return index
