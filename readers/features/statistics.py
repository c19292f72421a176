"""The statistics of the first pass, from which the encoding follows. They take constant memory."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...common.jit import kernel
from ..cells.ids import ZERO_BITS
from ..cells.notation import Notation
from ..encoding import Dense, Encoding, Label, Sparse
from ..errors import DataError
from ..formats.base import Block
from ..formats.dialect import match_key
from .checksums import Checksums
from .encoder import dense_values, label_values, signed_log, sparse_values
from .leaks import Leaks
from .roles import Roles

_SKETCH_SIZE = 4096
_ROWS_PER_ID, _ROOMY_TABLE, _LARGEST_TABLE = 32, 1 << 20, 1 << 25
_ENOUGH_ROWS = 200
"""With fewer rows than this, a column is kept even if its ids never repeat."""


class _DistinctIds:
    """Estimates a column's distinct ids from its smallest hashes (a k-minimum-values sketch)."""

    def __init__(self) -> None:
        self._smallest, self.total, self.has_gaps = np.empty(0, np.uint64), 0, False

    def add(self, hashes: np.ndarray, lengths: np.ndarray) -> None:
        self.total, self.has_gaps = self.total + len(hashes), self.has_gaps or not lengths.all()
        if len(self._smallest) == _SKETCH_SIZE:
            hashes = hashes[hashes < self._smallest[-1]]
        both = np.sort(np.concatenate([self._smallest, hashes]))
        self._smallest = both[np.diff(both, prepend=~both[:1]) != 0][:_SKETCH_SIZE]

    def distinct(self) -> int:
        if len(self._smallest) < _SKETCH_SIZE:
            return len(self._smallest)
        return min(
            self.total, ((_SKETCH_SIZE - 1) << 64) // (int(self._smallest[-1]) | 2**ZERO_BITS - 1)
        )

    def differ_in_zeros(self) -> bool:
        """Whether two ids in the sketch differ only in their leading zeros."""
        return bool((np.diff(self._smallest >> np.uint64(ZERO_BITS)) == 0).any())


class _LabelRange:
    """A label column's range, a few of its values, and the place of its first non-binary one."""

    def __init__(self) -> None:
        self.values: set[float] = set()
        self.lowest, self.highest = math.inf, -math.inf
        self.first_non_binary = ""

    def add(self, values: np.ndarray, block: Block, name: str) -> None:
        self.values.update(np.unique(values)[:3].tolist() if len(self.values) < 3 else ())
        self.lowest = min(self.lowest, values.min(initial=math.inf))
        self.highest = max(self.highest, values.max(initial=-math.inf))
        for row in np.flatnonzero((values != 0) & (values != 1))[: not self.first_non_binary]:
            self.first_non_binary = (
                f"{block.place(row)}, column {name}: the label is {values[row]:g}"
            )


@kernel
def _add_moments(values: Any, moments: Any) -> None:
    """Update each column's count, mean and squared deviations by Welford's method.

    It goes row by row, so that the blocks' sizes change no bit of the result.
    """
    for column in range(len(moments)):
        count, mean, squares = moments[column, 0], moments[column, 1], moments[column, 2]
        for value in values[:, column]:
            if not np.isnan(value):
                count, step = count + 1, value - mean
                mean += step / count
                squares += step * (value - mean)
        moments[column, 0], moments[column, 1], moments[column, 2] = count, mean, squares


class DataStatistics:
    """Collects the statistics and checksums of every column that has a role.

    Args:
        roles: The columns' roles.
        notation: How the cells are spelled. Each block brings its own decimal mark.
        positive_from: As in `open_data`.
    """

    def __init__(self, roles: Roles, notation: Notation, positive_from: float | None) -> None:
        self.roles, self._rows, self.checksums = roles, 0, Checksums()
        self._notation, self._positive_from = notation, positive_from
        self.names = list(dict.fromkeys([*roles.labels, *roles.dense, *roles.sparse]))
        self._labels = {name: _LabelRange() for name in roles.labels}
        cut = 1 if positive_from is None else positive_from
        self._leaks = {name: Leaks(name, cut) for name in roles.labels}
        self._moments = {name: np.zeros((roles.widths.get(name, 1), 3)) for name in roles.dense}
        self._ids = {name: _DistinctIds() for name in roles.sparse}

    def add(self, block: Block, mark: str) -> None:
        self._rows += block.rows
        notation = replace(self._notation, mark=mark)
        for name, labels in self._labels.items():
            labels.add(values := label_values(block, name, mark), block, name)
            self.checksums.add_labels(name, values)
            self._leaks[name].add_labels(values)
        for name, moments in self._moments.items():
            values = dense_values(block, name, self.roles.widths.get(name), notation)
            _add_moments(signed_log(values), moments)
            self.checksums.add_dense(name, values)
            self._watch_for_leaks(name, (np.abs(values) > 0).any(axis=1))
        for name, ids in self._ids.items():
            hashes, lengths = sparse_values(block, name, notation)
            ids.add(hashes, lengths)
            self.checksums.add_bags(name, hashes, lengths)
            if name not in self._moments:
                self._watch_for_leaks(name, lengths > 0)

    def _watch_for_leaks(self, name: str, is_set: np.ndarray) -> None:
        for leaks in self._leaks.values():
            leaks.add_input(name, is_set)

    def _leak_warnings(self, labels: Sequence[Label], inputs: Sequence[str]) -> list[str]:
        watched = [
            self._leaks[label.name]
            for label in labels
            if label.is_binary
            and self._leaks[label.name].positive_from
            == (1 if label.positive_from is None else label.positive_from)
        ]
        return [text for name in inputs for leaks in watched if (text := leaks.warning(name))]

    def encoding(
        self,
        columns: Sequence[str],
        binary: bool,
        table_rows: int | None,
        growing: bool,
    ) -> Encoding:
        """Choose the encoding, and move inferred columns that are of no use to `roles.ignored`.

        Args:
            columns: All columns of the first file.
            binary: As in `open_data`.
            table_rows: As in `open_data`.
            growing: As in `open_data`.

        Raises:
            DataError: A label is not binary or has one class, or no input column is left.
        """
        labels = [self._label(name, self._positive_from, binary) for name in self._labels]
        for label in (label for label in labels if label.is_binary):
            seen = self._labels[label.name]
            cut = 1 if label.positive_from is None else label.positive_from
            if not seen.lowest < cut <= seen.highest:
                raise DataError(
                    f"The label {label.name} goes from {seen.lowest:g} to {seen.highest:g}, so "
                    f"every row counts as {int(seen.lowest >= cut)}. Check --label and "
                    "--positive-from."
                )
        dense = [column for name in self._moments for column in self._dense(name)]
        dense_names, features = dict.fromkeys(column.name for column in dense), set[str]()
        sparse: list[Sparse] = []
        for name, ids in self._ids.items():
            if why := name in self.roles.tentative and self._why_not_sparse(ids):
                if name not in dense_names:
                    self.roles.ignored.setdefault(name, why)
                continue
            feature = re.sub(r"[./\\\0]", "_", match_key(name))
            while feature in features:
                feature += "_"
            features.add(feature)
            rows = table_rows or (None if growing else _table_size(ids.distinct()))
            sparse.append(Sparse(name, feature, rows, ids.differ_in_zeros()))
        if not (dense or sparse):
            left_out = ", ".join(f"{name} ({why})" for name, why in self.roles.ignored.items())
            raise DataError(
                f"No column is left to learn from{left_out and ': '}{left_out}. Name some with "
                "--dense or --sparse." + "".join(f" {note}." for note in self.roles.notes)
            )
        inputs = list(dict.fromkeys([*dense_names, *(column.name for column in sparse)]))
        self.roles.notes = (*self._leak_warnings(labels, inputs), *self.roles.notes)
        return Encoding(tuple(columns), tuple(labels), tuple(dense), tuple(sparse))

    def _label(self, name: str, positive_from: float | None, binary: bool) -> Label:
        seen = self._labels[name]
        if not seen.first_non_binary and (positive_from is None or len(self._labels) > 1):
            return Label(name, True, None)
        if positive_from is None and seen.values == {-1, 1} and (binary or len(self._labels) > 1):
            positive_from = 1
        if positive_from is None and binary:
            if not (name == "rating" and self.roles.layout == "MovieLens" and seen.highest <= 10):
                raise DataError(
                    f"{seen.first_non_binary}, not 0 or 1. Pass --positive-from with the least "
                    "value that counts as 1, or --head regression (for several labels, mmoe)."
                )
            positive_from = 4 if seen.highest <= 5 else 8
        return Label(name, positive_from is not None, positive_from)

    def _dense(self, name: str) -> list[Dense]:
        """Return the column's `Dense`, or one for each element, or none if it is constant."""
        moments, is_vector = self._moments[name].tolist(), name in self.roles.widths
        is_constant = all(not squares and n in (0, self._rows) for n, _, squares in moments)
        if name in self.roles.tentative and is_constant:
            self.roles.ignored[name] = "constant"
            return []
        return [
            Dense(
                name,
                mean,
                math.sqrt(squares / count) if squares else 1,
                count < self._rows,
                at if is_vector else None,
            )
            for at, (count, mean, squares) in enumerate(moments)
        ]

    def _why_not_sparse(self, ids: _DistinctIds) -> str:
        """Return why a table could learn nothing from these ids, or ""."""
        if not ids.total or (ids.distinct() == 1 and not ids.has_gaps):
            return "constant" if ids.total else "empty"
        is_unique = self._rows >= _ENOUGH_ROWS and ids.distinct() > 0.9 * ids.total
        return "its values hardly repeat" if is_unique else ""


def _table_size(distinct: int) -> int:
    """Choose a table's rows so that few ids collide. Large tables get fewer rows for each id."""
    roomy = min(_ROWS_PER_ID * distinct, max(_ROOMY_TABLE, 2 * distinct))
    return min(_LARGEST_TABLE, max(roomy, min(distinct**2 * 8, 4096), 1))
