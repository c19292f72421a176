"""Which rows are set apart, and the cache that later epochs read."""

import tempfile

import pytest

from embedline.readers import Batches, DataError, open_data
from embedline.readers.formats import byte_stream
from embedline.readers.formats.text import TextFile
from tests.support.logs import write


def numbered(rows, **columns):
    """Return data whose labels are the rows' numbers."""
    table = {"label": range(rows), "user": ["a", "b"] * (rows // 2), **columns}
    return open_data(table, binary=False)


def rows_of(data, **options):
    return [int(row) for batch in Batches(data, 64, **options) for row in batch.labels]


def test_a_random_holdout_follows_no_period():
    data, options = numbered(500), {"holdout": 0.2, "split": "random"}
    held = rows_of(data, held_out=True, **options)
    assert [row // 5 for row in held] == list(range(100))
    assert min(sum(row % 5 == place for row in held) for place in range(5)) > 10
    others = [row for rank in range(3) for row in rows_of(data, rank=rank, ranks=3, **options)]
    assert sorted(held + others) == list(range(500))
    assert rows_of(data, held_out=True, seed=1, **options) == held


@pytest.mark.parametrize(
    "form",
    ["{}", "2024-05-1{}", "2024-05-01T1{}:00:00+02:00", "2024/05/1{}", "2024-05-01 1{}:00:00 UTC"],
)
def test_the_latest_rows_are_set_apart(form):
    data = numbered(200, date=[form.format(row * 3 % 10) for row in range(200)])
    held = rows_of(data, holdout=0.2, split_by="date", held_out=True)
    assert held == [row for row in range(200) if row * 3 % 10 >= 8]


@pytest.mark.parametrize(
    ("dates", "message"),
    [(["2024-05-01", "May"], "row 2, column date: 'May' is no time"), ([1, 1], "has one value")],
)
def test_a_column_that_cannot_split(dates, message):
    with pytest.raises(DataError, match=message):
        Batches(numbered(2, date=dates), 1, holdout=0.5, split_by="date")


def test_dates_in_one_file_and_numbers_in_another(tmp_path):
    files = [
        write(tmp_path / date, f"label,user,date\n0,a,{date}\n1,b,{date}\n")
        for date in ("2024-05-01", "20240502")
    ]
    with pytest.raises(DataError, match="dates in some rows and numbers in others"):
        Batches(open_data(files), 1, holdout=0.5, split_by="date")


@pytest.mark.parametrize("room", ["all", "some", "none", "no folder"])
def test_later_epochs_parse_only_what_the_cache_lacks(room, tmp_path, monkeypatch):
    monkeypatch.setattr(byte_stream, "MAX_LINE_BYTES", 200)
    text = "label,user\n" + "".join(f"{row},u{row % 3}\n" for row in range(100))
    data = open_data(write(tmp_path / "log", text), binary=False)
    parsed, parse = [], TextFile._parse
    monkeypatch.setattr(TextFile, "_parse", lambda *given: parsed.append(1) or parse(*given))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("gone" * (room == "no folder"))))
    size = {"some": 1500, "none": 0}.get(room, 1 << 20)
    first = Batches(data, 100, cache_bytes=size)
    assert [batch.labels.tolist() for batch in first] == [list(range(100))]
    blocks = len(parsed)
    assert rows_of(data, cache_bytes=size) == list(range(100))
    assert len(parsed) - blocks in {"all": [0], "some": range(1, blocks)}.get(room, [blocks])
    assert [path.name for path in tmp_path.iterdir()] == ["log"]
    del first  # the cache goes with the last loader
    parsed.clear()
    assert rows_of(data, cache_bytes=size) == list(range(100)) and len(parsed) == blocks
