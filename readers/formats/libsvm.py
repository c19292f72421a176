"""libsvm (`1 5:1 20:0.3`) and libffm (`1 0:5:1 1:20:0.3`) files.

Note [Columns of pairs]
    These files have no columns, so `choose_columns` makes some from all training files. A column's
    name says how it is filled. A later file thus needs nothing but the names in the encoding.

    label, qid    What stands before the pairs.
    value 20      The value of index 20, or 0. Each index that has a value other than 0 and 1 gets
                  such a column. In libffm, the name has the field too: `value 1:20`.
    field 0       The bag of a libffm field's other indices.
    id 1, id 2    A libsvm row's other indices, by their place. This needs equally many in all
                  rows, and each index always in one place, as when one-hot columns were saved.
    ids           Otherwise, the bag of a libsvm row's other indices.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError, quoted
from .base import MAX_COLUMNS, Block, ReadOptions, TableFile
from .byte_stream import read_blocks
from .decoding import to_clean_utf8

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_PAIR, _TRIPLE = rf"\d{{1,12}}:{_NUMBER}", rf"\d{{1,4}}:\d{{1,12}}:{_NUMBER}"
_HEAD = r"^(?P<label>[^\s:]+(?:\s+|$))?(?:qid:(?P<qid>\d+)(?:\s+|$))?(?P<pairs>.*)"
_LINE = re.compile(rf"(?:{_NUMBER}\s+)?(?:qid:\d+\s+)?(?:(?:{_PAIR}|{_TRIPLE})(?:\s+|$))+")
_COLUMN = re.compile(r"label|qid|ids|(id|field) \d+|value (\d+:)?\d+")
_INDEX_BITS, _MOST_PLACES, _REMEMBERED_INDICES = 40, 255, 1 << 22


def is_libsvm(start: str) -> bool:
    """Tell libsvm and libffm by the start of a file. A row may have a label and no pairs."""
    lines = [line.partition("#")[0].strip() for line in start.split("\n", 200)[:200]]
    lines = [line for line in lines if line and not re.fullmatch(_NUMBER, line)]
    fits = [bool(_LINE.match(line)) for line in lines]
    return bool(fits) and fits[0] and 2 * sum(fits) >= len(fits)


def are_libsvm_columns(names: Sequence[str]) -> bool:
    return all(map(_COLUMN.fullmatch, names))


@dataclass(frozen=True)
class _Pairs:
    """A block's rows, and their pairs whose value is not 0.

    Attributes:
        heads: The columns `label` and `qid`.
        lines: Each row's line.
        rows: Each pair's row.
        keys: Each pair's index. A libffm field is in the bits above `_INDEX_BITS`, counted from 1.
        values: Each pair's value.
    """

    heads: dict[str, Any]
    lines: np.ndarray
    rows: np.ndarray
    keys: np.ndarray
    values: np.ndarray


class LibsvmFile(TableFile):
    """A libsvm or libffm file. Call `take_columns` before `blocks`.

    Args:
        path: The file.
        options: Its encoding.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path)
        self._encoding, self.decimal_mark, self.has_header = options.encoding, ".", True

    def take_columns(self, names: Sequence[str]) -> None:
        """Take the result of `choose_columns`, for this file or for those of the training."""
        self.names, self.sample = list(names), [[] for _ in names]
        self.types = {name: "float" if _is_value(name) else "token" for name in names}

    def all_pairs(self) -> Iterator[_Pairs]:
        for (_, _, line), data in read_blocks(self.path, self._encoding):
            yield self._parse(line, data)

    def blocks(self, names: Sequence[str], addresses: Iterable[Any] | None) -> Iterator[Block]:
        self.check_unchanged()
        for address, data in read_blocks(self.path, self._encoding, addresses, len(self.names)):
            pairs = self._parse(address[2], data)
            columns = self._columns(pairs)
            place = partial(self._place, pairs.lines)
            yield Block({name: columns[name] for name in names}, len(pairs.lines), address, place)

    def _place(self, lines: np.ndarray, row: int) -> str:
        return f"{self.path}, line {lines[row]}"

    def _parse(self, first_line: int, data: bytes) -> _Pairs:
        texts = pc.split_pattern(pa.array([to_clean_utf8(data)[0].decode()]), "\n").flatten()
        texts = pc.replace_substring_regex(texts, "#.*", "") if b"#" in data else texts
        texts = pc.ascii_trim(texts, " \t\x1a")
        filled = np.flatnonzero(pc.binary_length(texts).to_numpy())
        label, qid, rest = pc.extract_regex(texts.take(filled), _HEAD).flatten()
        split = pc.ascii_split_whitespace(pc.if_else(pc.equal(rest, ""), None, rest))
        tokens, rows = split.flatten(), pc.list_parent_indices(split).to_numpy()
        has_fields = len(tokens) > 0 and tokens[0].as_py().count(":") == 2
        fits = pc.match_substring_regex(tokens, f"^{_TRIPLE if has_fields else _PAIR}$")
        if (bad := pc.index(fits, False).as_py()) >= 0:
            raise DataError(
                f"{self.path}, line {first_line + filled[rows[bad]]}: "
                f"{quoted(tokens[bad].as_py())} is not {'field:' * has_fields}index:value. Mend "
                "it. If this is no libsvm or libffm file, pass --separator."
            )
        parts = pc.split_pattern(tokens, ":").flatten().cast(pa.float64()).to_numpy()
        parts = parts.reshape(-1, 2 + has_fields)
        is_kept, keys = parts[:, -1] != 0, parts[:, -2].astype(np.int64)
        if has_fields:
            keys |= (parts[:, 0].astype(np.int64) + 1) << _INDEX_BITS
        heads = {"label": pc.ascii_trim_whitespace(label), "qid": qid}
        return _Pairs(heads, first_line + filled, rows[is_kept], keys[is_kept], parts[is_kept, -1])

    def _columns(self, pairs: _Pairs) -> dict[str, Any]:
        """Fill all columns. See Note [Columns of pairs]."""
        valued = sorted((_key_of(name), name) for name in self.names if _is_value(name))
        known = np.array([key for key, _ in valued], np.int64)
        has_column = np.isin(pairs.keys, known)
        values = np.zeros((len(valued), len(pairs.lines)))
        where = known.searchsorted(pairs.keys[has_column]), pairs.rows[has_column]
        np.add.at(values, where, pairs.values[has_column])
        if (pairs.values[~has_column] != 1).any():
            self.note(f"{self.path}: an index that had no value but 1 in training counts as 1")
        return {
            **pairs.heads,
            **{name: pa.array(row) for (_, name), row in zip(valued, values, strict=True)},
            **self._id_columns(pairs.lines, pairs.rows[~has_column], pairs.keys[~has_column]),
        }

    def _id_columns(self, lines: np.ndarray, rows: np.ndarray, keys: np.ndarray) -> dict[str, Any]:
        fields, indices = (keys >> _INDEX_BITS) - 1, keys & ((1 << _INDEX_BITS) - 1)
        bags = {
            name: -1 if name == "ids" else int(name.split()[1])
            for name in self.names
            if name.startswith(("ids", "field"))
        }
        places = [name for name in self.names if name.startswith("id ")]
        if not np.isin(fields, [-1] if places else list(bags.values())).all():
            self.note(f"{self.path}: pairs that fit none of the training's columns are left out")
        if places:
            counts = np.bincount(rows[fields < 0], minlength=len(lines))
            for row in np.flatnonzero(counts != len(places))[:1]:
                raise DataError(
                    f"{self._place(lines, row)}: the row has {counts[row]} ids, and each row of "
                    f"the training had {len(places)}. Put an unused index in a missing one's place."
                )
            by_place = indices[fields < 0].reshape(-1, len(places)).T
            return dict(zip(places, map(pa.array, by_place), strict=True))
        order, columns = np.argsort(fields, kind="stable"), {}
        fields = fields[order]
        for name, field in bags.items():
            own = order[slice(*fields.searchsorted([field, field + 1]))]
            offsets = rows[own].searchsorted(np.arange(len(lines) + 1)).astype(np.int32)
            columns[name] = pa.ListArray.from_arrays(offsets, indices[own])
        return columns


def _is_value(name: str) -> bool:
    return name.startswith("value ")


def _key_of(name: str) -> int:
    field, _, index = name.removeprefix("value ").rpartition(":")
    return (int(field or -1) + 1) << _INDEX_BITS | int(index)


def _name_of(key: int) -> str:
    field, index = divmod(key, 1 << _INDEX_BITS)
    return f"value {field - 1}:{index}" if field else f"value {index}"


def choose_columns(files: Sequence[LibsvmFile]) -> list[str]:
    """Read the files, and name their columns. See Note [Columns of pairs].

    Raises:
        DataError: A line is bad, or there would be too many columns.
    """
    valued, fields, has_qid = np.empty(0, np.int64), np.empty(0, np.int64), False
    for file in files:
        for pairs in file.all_pairs():
            valued = np.union1d(valued, pairs.keys[pairs.values != 1])
            fields = np.union1d(fields, pairs.keys >> _INDEX_BITS)
            has_qid = has_qid or pc.not_equal(pairs.heads["qid"], "").true_count > 0
            if len(valued) + len(fields) > MAX_COLUMNS:
                raise DataError(
                    f"{file.path} needs more than the limit of {MAX_COLUMNS:,} columns: one for "
                    "each field, and for each index with a value other than 1. Give ids the "
                    "value 1."
                )
    ids = [f"field {field - 1}" if field else "ids" for field in fields.tolist()]
    if ids == ["ids"] and (places := _count_places(files, valued)) != 1:
        ids = [f"id {place + 1}" for place in range(places)]
    return ["label", *["qid"] * has_qid, *ids, *map(_name_of, valued.tolist())]


def _count_places(files: Sequence[LibsvmFile], valued: np.ndarray) -> int:
    """Return how many ids each row has, if each id keeps its place. Otherwise they are 1 bag."""
    counts: set[int] = set()
    seen_keys = np.zeros(_REMEMBERED_INDICES, np.int64)  # from 1, so that 0 is a free slot
    seen_places = np.zeros(_REMEMBERED_INDICES, np.uint8)
    for pairs in (pairs for file in files for pairs in file.all_pairs() if len(pairs.lines)):
        is_id = ~np.isin(pairs.keys, valued)
        counts.update(np.bincount(pairs.rows[is_id], minlength=len(pairs.lines)).tolist())
        if len(counts) > 1 or max(counts) > _MOST_PLACES:
            return 1
        keys = pairs.keys[is_id] + 1
        places, slots = np.arange(len(keys)) % max(1, *counts), keys % _REMEMBERED_INDICES
        for _ in range(2):  # against the earlier blocks, and then against this one
            if ((seen_keys[slots] == keys) & (seen_places[slots] != places)).any():
                return 1
            seen_keys[slots], seen_places[slots] = keys, places
    return max(counts, default=0)
