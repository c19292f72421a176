"""Inferring the columns' roles from their names and their surveys."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from copy import deepcopy

from ..cells.numbers import values_by_mark
from ..errors import DataError, quoted
from ..formats import layouts
from ..formats.base import MAX_COLUMNS, SAMPLE_ROWS, TableFile
from ..formats.dialect import match_key, without_type
from . import hidden_bags
from .roles import Roles, resolve
from .survey import ColumnSurvey

LABEL_NAMES = ("label", "target", "click", "clicked", "is_click", "is_clicked", "y", "rating")
USUAL_NAMES = (*LABEL_NAMES, "user", "item", "user_id", "item_id", "movie_id", "timestamp")
_ID_NAME = re.compile(
    r"(.*[\s_.-])?(ids?|user|item|movie|product|ad|site|zip|code|sku|category|cat)([\s_.-]?\d+)?"
    r"|(user|item|movie|product|ad|site|app|device|session|customer|campaign|category|u|i)ids?"
)
_AMOUNT_NAME = re.compile(r"(.*[\s_.-])?(age|count|num|n|price|amount|total|score)([\s_.-].*)?")
_TIME_NAME = re.compile(r"(.*[\s_.-])?(timestamp|ts|date|datetime)|.*ed_at")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d\d?[ -][A-Za-z]{3,9}[ -]\d{2,4})"
    r"([ T]\d.*)?"
)
_WITH_UNIT = re.compile(r"-?[\d.,]+ [^\W\d]{1,6}")
_FLOAT_LIST = re.compile(r"\[[-+\d\s,.eEna]*\]?")  # "nan" may be in it, and its end cut off


class Inference:
    """The roles that the user and the columns' names give, and a way to find the others.

    Args:
        file: The first file that has rows.
        label: As in `open_data`.
        dense: As in `open_data`.
        sparse: As in `open_data`.
        ignore: As in `open_data`.
        suspects_bags: Whether to look for bags with another separator than the one in use.

    Attributes:
        surveys: An empty survey for each column that needs one. The first pass fills them.
        names: The columns that the first pass has to read.

    Raises:
        DataError: A column does not exist, or is given two roles.
    """

    def __init__(
        self,
        file: TableFile,
        label: Sequence[str] | str | None,
        dense: Sequence[str] | None,
        sparse: Sequence[str] | None,
        ignore: Sequence[str],
        suspects_bags: bool,
    ) -> None:
        names = list(filter(None, file.names))
        self._file, self._suspects_bags = file, suspects_bags
        self._given = given = Roles(
            layouts.layout_of(names),
            resolve(label or (), names, file.path),
            resolve(dense or (), names, file.path),
            resolve(sparse or (), names, file.path),
            dict.fromkeys(resolve(ignore, names, file.path), "as asked"),
        )
        inputs = {*given.dense, *given.sparse}
        given.labels = given.labels or [name for name in LABEL_NAMES if name in names][:1]
        labels, ignored = set(given.labels), set(given.ignored)
        for name in (labels | ignored) & inputs | labels & ignored:
            raise DataError(
                f"Column {name} is named for two roles that exclude each other. Drop one."
            )
        taken = labels | inputs | ignored
        self._open = [name for name in names if name not in taken]
        self._infers = dense is None or sparse is None
        surveyed = [name for name in self._open if not labels or not self._role_by_name(name)]
        self.surveys = {name: ColumnSurvey(not labels) for name in surveyed}
        self.surveys |= {name: ColumnSurvey(False) for name in given.dense}
        by_name = [name for name in self._open if self._role_by_name(name) in ("dense", "sparse")]
        self.names = list(dict.fromkeys([*given.labels, *given.sparse, *by_name, *self.surveys]))

    def _role_by_name(self, name: str) -> str:
        """Return "dense", "sparse", a reason to ignore the column, or "" if its cells decide."""
        if not self._infers:
            return "not named"
        if self._given.layout == "Criteo" and name in layouts.COUNTS + layouts.CATEGORIES:
            return "dense" if name in layouts.COUNTS else "sparse"
        return "a time" if _TIME_NAME.fullmatch(without_type(name)) else ""

    def roles(self) -> Roles:
        """Return the roles that follow from the surveys so far.

        Raises:
            DataError: The label is unclear, or a column may be read in two ways.
        """
        roles = deepcopy(self._given)
        roles.labels = roles.labels or [self._find_label()]
        for name in roles.dense:
            self._measure_vectors(roles, name)
        for name in sorted(set(self._open) - set(roles.labels)):
            if (role := self._role_by_name(name)) in ("dense", "sparse"):
                (roles.dense if role == "dense" else roles.sparse).append(name)
            elif role:
                roles.ignored[name] = role
            else:
                self._infer_column(roles, name)
        # In order of name, so that the order of a file's columns changes nothing.
        roles.dense.sort(key=_natural)
        roles.sparse.sort(key=_natural)
        return roles

    def _find_label(self) -> str:
        binary = [name for name in self._open if self.surveys[name].is_binary()]
        # A late bad cell is then reported with its line.
        binary = binary or [n for n in self._open if self.surveys[n].is_binary(SAMPLE_ROWS)]
        if len(binary) == 1:
            return binary[0]
        if len(self._file.names) == 1:
            raise DataError(
                f"{self._file.path} has only one column. Pass --separator with the mark between "
                "its cells."
            )
        raise DataError(
            f"{self._file.path}: it is not clear which column is the label. Pass --label with one "
            f"of {', '.join((binary or self._open)[:12])}."
        )

    def _infer_column(self, roles: Roles, name: str) -> None:
        survey, declared = self.surveys[name], self._file.types.get(name, "")
        examples = survey.examples()
        meanings = [values_by_mark(cell) for cell in examples]
        are_whole = [m.get(survey.mark, next(iter(m.values()), 0.0)).is_integer() for m in meanings]
        are_numbers = 2 * sum(map(bool, meanings)) > len(meanings)
        is_amount = _AMOUNT_NAME.fullmatch(name)
        roles.tentative.add(name)
        if _is_time(name, examples, meanings):
            roles.ignored[name] = "a time"
        elif declared.startswith("float") or (not declared and _has_vectors(name, survey)):
            roles.dense.append(name)
            self._measure_vectors(roles, name)
        elif (
            declared
            or survey.has_lists
            or (survey.has_bags and not (is_amount and all(meanings)))
            or (_ID_NAME.fullmatch(name) and (_nearly_all(are_whole) or not examples))
        ):
            self._add_ids(roles, name)
        elif survey.is_index():
            roles.ignored[name] = "the rows' numbers"
        elif are_numbers:
            if not is_amount and (mark := self._hidden_separator(examples)):
                raise DataError(
                    f"{self._file.path}, column {name}: cells such as "
                    f"{quoted(next(cell for cell in examples if mark in cell))} may be numbers or "
                    f"bags of ids. Pass --bag-separator {hidden_bags.FLAG_VALUES[mark]} for bags, "
                    f"or --dense {name} for numbers."
                )
            # A cell that is no number is then reported with its line, not taken for an id.
            roles.dense.append(name)
            if all(are_whole) and not survey.has_fraction and not is_amount:
                roles.sparse.append(name)  # a code or a count: the model gets it both ways
        elif len(examples) > 3 and all(map(_WITH_UNIT.fullmatch, examples)):
            raise DataError(
                f"{self._file.path}, column {name}: cells such as {quoted(examples[0])} are "
                f"numbers with a unit. Remove the unit, or pass --sparse or --ignore with {name}."
            )
        else:
            self._add_ids(roles, name)

    def _hidden_separator(self, examples: Sequence[str]) -> str:
        return hidden_bags.likely_separator(examples) if self._suspects_bags else ""

    def _add_ids(self, roles: Roles, name: str) -> None:
        """Make a column sparse, with notes on what may have been misread in it."""
        roles.sparse.append(name)
        survey = self.surveys[name]
        examples = survey.examples()
        if not survey.has_bags and (mark := self._hidden_separator(examples)):
            roles.notes += (
                f"{name}: a cell such as {quoted(next(c for c in examples if mark in c))} is taken "
                f"as one id. If it is a bag, pass --bag-separator {hidden_bags.FLAG_VALUES[mark]}",
            )
        if survey.doubtful_words and any(not re.search(r"\d", cell) for cell in examples):
            word = min(survey.doubtful_words)
            roles.notes += (
                f"{name}: {word} counts as an empty cell. If it is a value, pass --missing with "
                "the words that are empty, or --missing '' for none",
            )

    def _measure_vectors(self, roles: Roles, name: str) -> None:
        """Record the vectors' length, if a dense column has any. Other lengths fail later."""
        survey = self.surveys[name]
        examples, widths = survey.examples(), survey.example_widths()
        if survey.widths:
            width = survey.widths[0]
        elif widths and (
            self._file.types.get(name) == "float_seq" or _nearly_all(list(map(_is_row, examples)))
        ):
            width = statistics.mode(sorted(widths))
        else:
            return
        if width > MAX_COLUMNS:
            raise DataError(
                f"{self._file.path}, column {name}: its vectors have {width:,} numbers, and the "
                f"limit is {MAX_COLUMNS:,}. Shorten them, or pass --ignore {name}."
            )
        roles.widths[name] = width


def _nearly_all(facts: Sequence[object]) -> bool:
    """A few odd cells in a long file should not change a column's role."""
    return 10 * sum(map(bool, facts)) > 9 * len(facts)


def _is_time(name: str, examples: Sequence[str], meanings: Sequence[Mapping[str, float]]) -> bool:
    # Seconds since 1970, or a spreadsheet's days since 1900.
    low, high = (1e8, math.inf) if name.endswith("time") else (3e4, 6e4)
    if name.endswith(("time", "day")) and _nearly_all(
        [low < m.get(".", 0) < high for m in meanings]
    ):
        return True
    return _nearly_all([_DATE.fullmatch(cell) for cell in examples])


def _is_row(cell: str) -> bool:
    """Whether a cell is a printed list, or several numbers."""
    first, *others = re.split(r"[\s,|]+", cell)
    is_several = bool(others and values_by_mark(first) and values_by_mark(others[0]))
    return cell.startswith("[") or (is_several and not values_by_mark(cell))


def _has_vectors(name: str, survey: ColumnSurvey) -> bool:
    """Whether a column has lists of floats. Whole ones may be ids, which pandas makes floats of."""
    if survey.has_lists:
        are_floats, has_fraction, widths = (
            survey.has_float_lists,
            survey.has_fraction,
            survey.widths,
        )
    else:
        examples, widths = survey.examples(), survey.example_widths()
        are_floats = all(map(_FLOAT_LIST.fullmatch, examples)) and any("." in c for c in examples)
        has_fraction = any(re.search(r"\.\d*[1-9]", cell) for cell in examples)
    return are_floats and (has_fraction or (len(set(widths)) == 1 and not _ID_NAME.fullmatch(name)))


def _natural(name: str) -> list[tuple[str, int]]:
    """Return a sort key that puts `c2` before `c10`."""
    return [
        (text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", match_key(name))
    ]
