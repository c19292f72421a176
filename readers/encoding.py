"""The description of how a file's columns become a model's inputs."""

from dataclasses import dataclass, field
from typing import Any

from ..models import Table
from .cells.notation import BAR, MISSING_WORDS
from .errors import DataError

FORMAT_VERSION = 2
"""Version 1 has no growing tables and no vectors, and nothing after `had_decimal_comma`."""


@dataclass(frozen=True)
class Label:
    """A label column.

    Attributes:
        name: The column's name.
        is_binary: Whether the model gets only 0 and 1.
        positive_from: The least value that counts as 1, or None if values are used as they are.
    """

    name: str
    is_binary: bool
    positive_from: float | None


@dataclass(frozen=True)
class Dense:
    """A column of numbers. x becomes (sign(x) log(1 + |x|) - mean) / scale, and an empty cell 0.

    Attributes:
        name: The column's name.
        mean: The mean of the logarithms in the training data.
        scale: Their standard deviation, or 1 if they are all equal.
        has_gaps: Whether the column had empty cells. A second input then marks them.
        position: For a column of vectors, which element this is, from 0. Each element has a
            `Dense` with the column's name. None for a column of single numbers.
    """

    name: str
    mean: float
    scale: float
    has_gaps: bool
    position: int | None = None


@dataclass(frozen=True)
class Sparse:
    """A column of ids, which are hashed to the rows of a table, or to 64 bits if that grows.

    Attributes:
        name: The column's name.
        feature: The name of its table, and its key in a batch.
        rows: The number of rows in its table, or None if the table grows.
        keeps_zeros: Whether leading zeros count, because some ids differ only in them.
    """

    name: str
    feature: str
    rows: int | None
    keeps_zeros: bool


@dataclass(frozen=True)
class Encoding:
    """How a file's columns become a model's inputs.

    `open_data` chooses it from the training data. Store it with the model, and pass it as `like=`
    to read other files the same way.

    Attributes:
        columns: The columns of the first training file. A file with no header gets these names.
        labels: The label columns, each with `name`, `is_binary` and `positive_from`.
        dense: The columns of numbers, each with `name`, `mean`, `scale`, `has_gaps` and
            `position`. A column of vectors has one for each element.
        sparse: The columns of ids, each with `name`, `feature`, `rows` and `keeps_zeros`.
        had_decimal_comma: Whether a training file had decimal commas. `1.382` is then ambiguous
            in a file that does not show its own decimal mark.
        bag_separator: What stands between the ids in a cell of text.
        missing: The words that count as an empty cell.
        trims_fractions: Whether a typed time or decimal loses its fraction's trailing zeros before
            it is hashed, so that it is the same id as its text. False in format version 1.

    Example:
        >>> encoding = open_data("train.csv").encoding
        >>> model = DLRM(encoding.tables(dim=16), dense_features=encoding.dense_features)
        >>> test = open_data("test.csv", like=encoding)
    """

    columns: tuple[str, ...]
    labels: tuple[Label, ...]
    dense: tuple[Dense, ...]
    sparse: tuple[Sparse, ...]
    had_decimal_comma: bool = field(default=False, compare=False)
    bag_separator: str = BAR
    missing: tuple[str, ...] = MISSING_WORDS
    trims_fractions: bool = field(default=False, compare=False)

    @property
    def dense_features(self) -> int:
        """The width of a batch's dense features. With no dense column it is 1, for a constant."""
        return max(1, sum(1 + column.has_gaps for column in self.dense))

    @property
    def features(self) -> list[str]:
        """The keys of a batch's ids. With no sparse column, the key "none" has empty bags."""
        return [column.feature for column in self.sparse] or ["none"]

    def tables(self, dim: int, **options: Any) -> list[Table]:
        """Describe the embedding tables that the sparse columns need.

        Args:
            dim: The embedding dimension of every table.
            **options: Further arguments of `Table`. `pooling` is "mean" unless it is given.

        Returns:
            One table for each of `features`, in that order.
        """
        sizes = [column.rows for column in self.sparse] or [1]
        options = {"pooling": "mean", **options}
        return [Table(f, n, dim, **options) for f, n in zip(self.features, sizes, strict=True)]

    def to_dict(self) -> dict[str, Any]:
        """Convert the encoding for storage.

        Returns:
            A dict that JSON can hold, with a `format_version`. `from_dict` reads it.
        """
        return {
            "format_version": FORMAT_VERSION,
            "columns": self.columns,
            "labels": tuple(
                {"name": c.name, "is_binary": c.is_binary, "positive_from": c.positive_from}
                for c in self.labels
            ),
            "dense": tuple(
                {
                    "name": c.name,
                    "mean": c.mean,
                    "scale": c.scale,
                    "has_gaps": c.has_gaps,
                    "position": c.position,
                }
                for c in self.dense
            ),
            "sparse": tuple(
                {"name": c.name, "feature": c.feature, "rows": c.rows, "keeps_zeros": c.keeps_zeros}
                for c in self.sparse
            ),
            "had_decimal_comma": self.had_decimal_comma,
            "bag_separator": self.bag_separator,
            "missing": self.missing,
            "trims_fractions": self.trims_fractions,
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Encoding":
        """Restore a stored encoding.

        Args:
            values: The result of `to_dict`, directly or by way of JSON.

        Returns:
            An encoding equal to the stored one.

        Raises:
            DataError: `values` has a format version that this release does not read.
        """
        if (version := values.get("format_version")) not in (1, FORMAT_VERSION):
            raise DataError(
                f"The encoding has format version {version}, and this Embedline reads up to "
                f"{FORMAT_VERSION}. Upgrade Embedline."
            )
        return cls(
            columns=tuple(values["columns"]),
            labels=tuple(
                Label(c["name"], c["is_binary"], c["positive_from"]) for c in values["labels"]
            ),
            dense=tuple(
                Dense(c["name"], c["mean"], c["scale"], c["has_gaps"], c.get("position"))
                for c in values["dense"]
            ),
            sparse=tuple(
                Sparse(c["name"], c["feature"], c["rows"], c["keeps_zeros"])
                for c in values["sparse"]
            ),
            had_decimal_comma=values["had_decimal_comma"],
            bag_separator=values.get("bag_separator", BAR),
            missing=tuple(values.get("missing", MISSING_WORDS)),
            trims_fractions=values.get("trims_fractions", False),
        )
