"""A text file as a stream of bytes, decompressed, and cut into blocks of whole records."""

import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...common.jit import kernel
from ..errors import DataError
from .decoding import to_clean_utf8, utf8_stream

MAX_LINE_BYTES = 1 << 20
"""The longest record that is accepted, and about the size of a block."""
_COLUMNS_PER_BLOCK, _CELLS_PER_BLOCK, _FEWEST_LINES = 128, 1 << 22, 2048

Address = tuple[int, int, int]
"""A block's offset and size in UTF-8, and its first line."""


def _open_zstd(stream: Any) -> Any:
    return io.BufferedReader(pa.CompressedInputStream(pa.PythonFile(stream, "r"), "zstd"))


_COMPRESSED: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd starts with a frame that is skipped
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "a Parquet file that was compressed again",
}
_QUOTE, _SPACE, _NEWLINE, _RETURN = b'" \n\r'


@contextlib.contextmanager
def open_stream(path: Path, encoding: str | None) -> Iterator[Any]:
    """Open a text file, compressed or not, as the result of `utf8_stream`.

    Raises:
        DataError: The file is no text, or opening it or a later read fails.
    """
    try:
        with contextlib.ExitStack() as files:
            stream: Any = files.enter_context(open(path, "rb"))
            for magic, decompress in _COMPRESSED.items():
                start = stream.peek(10)
                if start.startswith(magic) and (magic != b"BZh" or start[4:6] in (b"1A", b"\x17r")):
                    stream = files.enter_context(decompress(stream))
            for magic, kind in _NOT_TEXT.items():
                if stream.peek(4).startswith(magic):
                    raise DataError(f"{path} is {kind}. Unpack it, or save it as CSV or Parquet.")
            yield utf8_stream(stream, encoding)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None


def first_lines(path: Path, encoding: str | None) -> tuple[str, bool]:
    """Return whole lines from the start of a text file, and whether they are all of it."""
    with open_stream(path, encoding) as stream:
        start = stream.read(MAX_LINE_BYTES + 3)
    lines = to_clean_utf8(start)[0].decode()
    if len(start) <= MAX_LINE_BYTES + 2:
        return lines, True
    if "\n" not in lines:
        raise DataError(f"{path}, line 1: the line is longer than {MAX_LINE_BYTES:,} bytes.")
    return lines[: lines.rindex("\n")], False


def read_blocks(
    path: Path,
    encoding: str | None,
    addresses: Iterable[Address] | None = None,
    width: int = 1,
    separator: str = "",
) -> Iterator[tuple[Address, bytes]]:
    """Yield a text file's blocks of whole records.

    Each column of a block has a fixed cost. So a wide table gets larger blocks, or its time would
    grow with the square of its width.

    Args:
        path: The file.
        encoding: Its character encoding, if the user has named one.
        addresses: Those of the wanted blocks, in ascending order, or None for all blocks.
        width: The number of columns.
        separator: As in `split_blocks`. With "", a short line may stand for a wide row, so a
            block's lines are limited too.
    """
    with open_stream(path, encoding) as stream:
        position = 0
        if addresses is not None:
            for offset, size, line in addresses:
                _skip(stream, offset - position)
                position = offset + size
                yield (offset, size, line), stream.read(size)
            return
        parts = split_blocks(stream, path, separator)
        most_lines = max(_FEWEST_LINES, _CELLS_PER_BLOCK // width)
        while group := list(itertools.islice(parts, -(-width // _COLUMNS_PER_BLOCK))):
            line, joined = group[0][0], b"".join(part for _, part in group)
            for block in [joined] if separator else _in_pieces(joined, most_lines):
                yield (position, len(block), line), block
                position, line = (
                    position + len(block),
                    line + (0 if separator else _count_lines(block)),
                )


def _in_pieces(block: bytes, lines: int) -> list[bytes]:
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == _NEWLINE)[lines - 1 :: lines] + 1
    cuts = itertools.pairwise([0, *ends.tolist(), len(block)])
    return [block[start:end] for start, end in cuts if start < end]


def _skip(stream: Any, count: int) -> None:
    """Pass over bytes in the result of `open_stream`. A transcoded stream has to read them."""
    if stream.seekable():
        stream.seek(count, io.SEEK_CUR)
        return
    for start in range(0, count, MAX_LINE_BYTES):
        stream.read(min(count - start, MAX_LINE_BYTES))


def split_blocks(
    stream: Any, path: Path, separator: str, read_ahead: bool = True
) -> Iterator[tuple[int, bytes]]:
    """Cut a whole stream into blocks of whole records, each with the number of its first line.

    Args:
        stream: The result of `open_stream`.
        path: The file, for error messages.
        separator: The cells' separator. Unless it is one byte, quotes cannot hold a line break.
        read_ahead: False gives small blocks, for a caller that stops early. A damaged end of the
            file then stays unread.

    Raises:
        DataError: A record is longer than `MAX_LINE_BYTES`.
    """
    rest, line = b"", 1
    while True:
        more = stream.read(MAX_LINE_BYTES) if read_ahead else stream.read1(io.DEFAULT_BUFFER_SIZE)
        data = rest + more
        # A return at the very end may be half of a line end.
        usable = len(data) - (data.endswith(b"\r") and bool(more))
        if b'"' in data and len(separator.encode()) == 1:
            first, last = _record_ends(np.frombuffer(data, np.uint8, usable), ord(separator))
        else:
            last = max(data.rfind(b"\n", 0, usable), data.rfind(b"\r", 0, usable)) + 1
            first = data.find(b"\n") + 1 or data.find(b"\r") + 1
        if (first or len(data)) > MAX_LINE_BYTES + 2:
            raise DataError(
                f"{path}, line {line}: the line is longer than {MAX_LINE_BYTES:,} bytes, or a "
                "quote in it is never closed."
            )
        block, rest = (data[:last], data[last:]) if more else (data, b"")
        if block:
            yield line, block
            line += _count_lines(block)
        if not more:
            return


def _count_lines(block: bytes) -> int:
    return block.count(b"\n") + (block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else 0)


@kernel
def _record_ends(data: Any, separator: int) -> tuple[int, int]:
    """Return where the first and the last whole record end. Quotes open only at a cell's start."""
    first = last = 0
    is_quoted, may_quote = False, True
    for at in range(len(data)):
        byte = data[at]
        if is_quoted:
            is_quoted, may_quote = byte != _QUOTE, True
        elif byte == _QUOTE and may_quote:
            is_quoted = True
        elif byte in (_NEWLINE, _RETURN):
            first, last, may_quote = first or at + 1, at + 1, True
        else:
            may_quote = byte == separator or (may_quote and byte == _SPACE)
    return first, last
