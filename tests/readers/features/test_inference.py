"""Roles that follow from all rows, and what the reader says of doubtful columns."""

import numpy as np
import pytest

from embedline.readers import DataError, open_data
from embedline.readers.formats import byte_stream
from tests.support.logs import contents, write

EARLY, LATE = 2100, 100


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Save columns as text, in blocks so small that the first has none of the late rows."""
    monkeypatch.setattr(byte_stream, "MAX_LINE_BYTES", 8000)

    def save(**columns):
        rows = [columns, *zip(*columns.values(), strict=True)]
        return write(tmp_path / "log", "".join(",".join(map(str, row)) + "\n" for row in rows))

    return save


def cycle(values, rows):
    return [values[n % len(values)] for n in range(rows)]


LABELS, ITEMS = cycle([0, 1], EARLY + LATE), cycle("abc", EARLY + LATE)


@pytest.mark.parametrize(
    ("early", "late", "dense", "sparse"),
    [
        ([""], [0.5, 1.5], ["x"], []),
        ([1, 2, 3], [1] * 99 + [2.5], ["x"], []),
        ([""], [1, 2, 3], ["x"], ["x"]),
        ([1, 2], list("uvwxyz"), [], ["x"]),
        ([1, 2, 3], [1] * 99 + ["1|2"], [], ["x"]),
        ([""], ["2024-05-01"], [], []),
    ],
)
def test_late_rows_count_for_a_role(early, late, dense, sparse, log):
    path = log(label=LABELS, item=ITEMS, x=cycle(early, EARLY) + cycle(late, LATE))
    found, named = open_data(path), open_data(path, dense=dense, sparse=["item", *sparse])
    assert (found.encoding, found.checksum) == (named.encoding, named.checksum)


def test_late_rows_count_for_the_label(log):
    rare, count = [0] * EARLY + cycle([0, 1], LATE), LABELS[:EARLY] + [2] * LATE
    with pytest.raises(DataError, match="--label with one of bought, mobile"):
        open_data(log(bought=rare, mobile=LABELS, item=ITEMS))
    assert open_data(log(bought=rare, visits=count)).encoding.labels[0].name == "bought"
    with pytest.raises(DataError, match="line 2102, column visits: the label is 2"):
        open_data(log(visits=count, item=ITEMS))


def test_a_late_bad_cell_is_reported_with_its_line(log):
    with pytest.raises(DataError, match="line 2201, column x: 'oops' is not a number"):
        open_data(log(label=LABELS, x=[*cycle([0.5, 1, 2], EARLY + LATE - 1), "oops"]))


def test_a_second_outcome_gets_a_warning():
    click, chance = np.random.default_rng(0).integers(2, size=(2, 400))
    after = {"purchase": click * chance, "order": np.where(click * chance, "o", "")}
    said = str(open_data({"click": click, "mobile": chance, **after}))
    for name in after:
        assert f"warning: {name} is other than 0 or empty only where click is 1" in said
    assert "warning: mobile" not in said


def histories(form, mark):
    random = np.random.default_rng(0)
    bags = [random.integers(101, 130, random.integers(1, 4)) for _ in range(100)]
    return {"label": [0, 1] * 50, "history": [mark.join(map(form.format, bag)) for bag in bags]}


@pytest.mark.parametrize(("form", "mark"), [("t{}", " "), ("t{}", ";"), ("{}", ","), ("{}", " ")])
def test_another_bag_separator_is_suspected_and_can_be_given(form, mark):
    try:
        said = str(open_data(histories(form, mark)))
    except DataError as error:
        said = str(error)
    assert f"--bag-separator {'space' if mark == ' ' else repr(mark)}" in said
    data = open_data(histories(form, mark), bag_separator=mark)
    assert contents(data) == contents(histories(form, "|"))
    assert contents(histories(form, mark), like=data.encoding) == contents(data)


def test_names_and_thousands_are_no_bags(tmp_path):
    towns = ["New York", "San Jose", "Los Angeles", "Las Vegas", "El Paso", "Rome"]
    rows = "".join(f'{n % 2},{towns[n % 6]},"{n * 791:,}"\n' for n in range(1, 60))
    assert "--bag" not in str(open_data(write(tmp_path / "log", "label,town,views\n" + rows)))


def test_the_items_of_a_list_stay_whole():
    for cells in ([["a b", "c"], ["d|e"]], ["['a b', 'c']", "d|e"]):
        assert contents({"label": [0, 1], "x": cells}, bag_separator=" ")[4] == [2, 1]


def test_the_words_for_an_empty_cell():
    table = {"label": [0, 1, 0, 1], "region": ["NA", "", "EU|unknown", "-1.0"]}
    assert contents(table)[4] == [0, 0, 2, 1] and "--missing" in str(open_data(table))
    assert contents(table, missing=[])[4] == [1, 0, 2, 1]
    prices = {"price": ["?", "-1", "2.5", "3"], "age": [-1, -1, 20, 30]}
    data = open_data({**table, **prices}, missing=["unknown", "?", "-1"])
    assert contents(data)[4] == [1, 0, 1, 0]
    assert [row[2:] for row in contents(data)[2]] == [[1, 1], [1, 1], [0, 0], [0, 0]]
    assert contents({**table, **prices}, like=data.encoding) == contents(data)
    with pytest.raises(DataError, match="Leave missing out"):
        open_data(table, like=data.encoding, missing=[])
