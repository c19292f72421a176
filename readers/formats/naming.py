"""Giving each column a name."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from ..errors import DataError
from .base import TableFile
from .dialect import UNNAMED, is_made_up, match_key, numbering_prefix, without_type
from .layouts import layout_of, recognise


def name_columns(file: TableFile, known: Collection[str], like: Sequence[Sequence[str]]) -> None:
    """Set `file.names`, from its header, from earlier files, from a known layout, or by number.

    Args:
        file: The file, with its sample.
        known: The names that the user or an earlier file has given.
        like: The orders of columns that are expected, if any. A header's names are respelled to
            match the first. A file with no header takes the first that has its width.

    Raises:
        DataError: A name appears twice, or a file with no header fits no order or several.
    """
    if not file.has_header:
        _name_without_header(file, like)
        return
    _name_the_unnamed(file)
    _take_types(file, known)
    for name, count in Counter(filter(None, file.names)).items():
        if count > 1:
            raise DataError(f"{file.path}: the header has {name!r} twice. Rename one of them.")
    if like and not _match_by_position(file, like):
        own, expected = set(file.names), set(like[0])
        spellings = {match_key(name): name for name in like[0] if name not in own}
        file.names = [n if n in expected else spellings.pop(match_key(n), n) for n in file.names]


def _name_the_unnamed(file: TableFile) -> None:
    """Leave out the index that pandas writes first, and empty columns. Number the others."""
    is_first = True
    for at, name in enumerate(file.names):
        is_first = is_first and bool(UNNAMED.fullmatch(name))
        if UNNAMED.fullmatch(name):
            is_empty = not any(cell.strip() for cell in file.sample[at])
            file.names[at] = "" if is_first or is_empty else f"column {at + 1}"
            if file.names[at]:
                file.note(f"{file.path}: the header has no name for column {at + 1}")


def _take_types(file: TableFile, known: Collection[str]) -> None:
    """Move the types of RecBole's header from the names to `file.types`."""
    typed = [name for name in file.names if without_type(name) not in (name, "")]
    if 2 * len(typed) > sum(map(bool, file.names)):
        # Runs and programs of the first release know the columns by their whole names.
        keeps_types = not set(known).isdisjoint(typed)
        plain = {name: name if keeps_types else without_type(name) for name in typed}
        file.names = [plain.get(name, name) for name in file.names]
        file.types = {plain[name]: name.rpartition(":")[2] for name in typed}


def _match_by_position(file: TableFile, like: Sequence[Sequence[str]]) -> bool:
    """Rename columns that are only numbered, since the numbers shift when the label is dropped."""
    names = list(filter(None, file.names))
    if names == list(like[0]) or numbering_prefix(names) is None:
        return False
    is_foreign = is_made_up(names) and set(names).isdisjoint(like[0])
    order = next((each for each in like if len(each) == len(names)), None)
    if not is_foreign and numbering_prefix(like[0]) is None:
        return False
    if order is None:
        if len(names) < len(like[-1]) and list(like[0][: len(names)]) != list(
            like[-1][: len(names)]
        ):
            raise DataError(
                f"{file.path} has {len(names)} numbered columns, and {len(like[0])} are expected, "
                "so it is not clear which are missing. Give it all columns, or all but the label."
            )
        return False
    if names != list(order):
        taken = ", ".join(order[:8]) + ", ..." * (len(order) > 8)
        file.note(f"{file.path} has numbered columns, so by position they are taken as {taken}")
    renamed = iter(order)
    file.names = [name and next(renamed) for name in file.names]
    return True


def _name_without_header(file: TableFile, like: Sequence[Sequence[str]]) -> None:
    width = filled = len(file.sample)
    while filled > 1 and not any(cell.strip() for cell in file.sample[filled - 1]):
        filled -= 1
    has_index, options = _is_index(file.sample[0]), []
    for first in (1, 0) if has_index else (0,):
        for end in range(width, filled - 1, -1):
            fitting = (names for names in like if len(names) == end - first)
            if names := next(fitting, None) or (not like and recognise(file.sample[first:end])):
                options.append([""] * first + list(names) + [""] * (width - end))
                break
    if len(options) > 1:
        raise DataError(
            f"{file.path} has no header, and its first column may be the rows' numbers or "
            f"{options[1][0]}. Give it a header."
        )
    if options:
        file.names = options[0]
        if like and not layout_of(file.names):
            taken = ", ".join(filter(None, file.names[:8])) + ", ..." * (width > 8)
            file.notes.append(f"{file.path} has no header, so its columns are taken as {taken}")
        return
    if like:
        raise DataError(
            f"{file.path} has {width} columns and no header, but {len(like[0])} are expected: "
            f"{', '.join(like[0][:8])}{', ...' * (len(like[0]) > 8)}. Give it a header."
        )
    first = int(has_index)
    if has_index:
        file.notes.append(f"{file.path}: the rows' numbers are left out, and column 1 is the next")
    file.names = [""] * first + [str(number + 1) for number in range(width - first)]


def _is_index(cells: list[str]) -> bool:
    """Whether a column counts 0, 1, 2, ..., like the index that pandas writes by default."""
    numbers = [int(cell) for cell in cells if cell.strip().isdecimal()]
    steps = (later - earlier for earlier, later in itertools.pairwise(numbers))
    return len(numbers) == len(cells) > 4 and not numbers[0] and all(step == 1 for step in steps)
