"""Roles, hashes, scaling and table sizes."""

import json
import math

import numpy as np
import pytest

from embedline.readers import DataError, Encoding, open_data
from tests.support.logs import clicks, contents, reference_hash, write


def test_values(tmp_path):
    data = open_data(write(tmp_path / "log", "label,x,who\n1,3.5,a|b\n0,,\n1,-1.5,b\n"))
    keys, labels, dense, ids, lengths = contents(data)
    rows = data.encoding.sparse[0].rows
    a, b = ((reference_hash(text) >> 32) * rows >> 32 for text in "ab")
    assert (keys, labels, ids, lengths) == (["who"], [1, 0, 1], [a, b, b], [2, 0, 1])
    np.testing.assert_allclose(dense, [[1, 0], [0, 1], [-1, 0]], rtol=1e-6)
    assert data.encoding.dense[0].mean == pytest.approx((math.log(4.5) - math.log(2.5)) / 2)


def names(columns):
    return [column.name for column in columns]


@pytest.mark.slow
def test_roles_are_inferred_and_printed(tmp_path):
    frame = clicks(400).assign(
        age=lambda f: f.index % 50, level=lambda f: f.index % 4,
        row=lambda f: [f"r{n}" for n in f.index],
        when="2024-05-01 10:00", timestamp=lambda f: f.index, source="web", unused="",
    )  # fmt: skip
    path = write(tmp_path / "log", frame.to_csv(index=False))
    data = open_data(path)
    assert names(data.encoding.dense) == ["age", "level", "price"]
    assert names(data.encoding.sparse) == ["city", "level", "tags", "user_id"]
    for said in (
        "row (its values hardly",
        "when (a time)",
        "timestamp (a time)",
        "source (constant)",
        "unused (empty)",
    ):
        assert said in str(data)
    chosen = open_data(path, label="LEVEL", dense=[], sparse=["row", "2"], positive_from=2).encoding
    assert (names(chosen.sparse), chosen.dense, chosen.dense_features) == (
        ["row", "user_id"],
        (),
        1,
    )
    assert "age" in names(open_data(path, sparse=["age"], ignore=["city"]).encoding.sparse)
    assert contents(path, dense=["age"], sparse=[])[0] == ["none"]
    with pytest.raises(DataError, match=r"no column 'prize'\. It has price"):
        open_data(path, dense=["prize"])
    with pytest.raises(DataError, match="label is named for two roles"):
        open_data(path, dense=["label"])


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ("-1 1 1", {}, [0, 1, 1]),
        ("yes No yes", {}, [1, 0, 1]),
        ("3.5 4 5", {}, [0, 1, 1]),
        ("7 8 10", {}, [0, 1, 1]),
        ("7 8 10", {"positive_from": 9}, [0, 0, 1]),
        ("7 8 10", {"binary": False}, [7, 8, 10]),
    ],
)
def test_labels(values, options, expected, tmp_path):
    rows = "".join(f"{at},{at},{value}\n" for at, value in enumerate(values.split()))
    assert (
        contents(write(tmp_path / "log", "userId,movieId,rating\n" + rows), **options)[1]
        == expected
    )


def test_leading_zeros_count_only_where_they_tell_ids_apart(tmp_path):
    data = open_data(write(tmp_path / "log", "label,user\n0,007\n1,7\n0,07\n"))
    assert len(set(contents(data)[3])) == 3 and "leading zeros count" in str(data)


def test_table_sizes_follow_the_distinct_ids(tmp_path):
    rows = "".join(f"{n % 2},u{n % 20000},{n % 300}x\n" for n in range(60000))
    few, many = open_data(write(tmp_path / "log", "label,many,few\n" + rows)).encoding.sparse
    assert few.rows == 32 * 300 and many.rows == pytest.approx(32 * 20000, rel=0.05)


def test_other_files_get_the_same_encoding(tmp_path):
    frame = clicks()
    data = open_data(write(tmp_path / "train", frame.to_csv(index=False)))
    like, whole = (
        Encoding.from_dict(json.loads(json.dumps(data.encoding.to_dict()))),
        contents(data),
    )
    assert like == data.encoding
    for header in (True, False):
        path = write(
            tmp_path / "part", frame[:1].drop(columns="label").to_csv(index=False, header=header)
        )
        assert contents(path, like=like, labelled=False)[2] == whole[2][:1]
        with pytest.raises(DataError, match="lacks the column label"):
            open_data(path, like=like)
    with pytest.raises(DataError, match="line 2, column label: the label is 3, where training"):
        open_data(write(tmp_path / "odd", frame.assign(label=3).to_csv(index=False)), like=like)
    with pytest.raises(DataError, match="format version 3"):
        Encoding.from_dict({**like.to_dict(), "format_version": 3})


def test_paths(tmp_path):
    path = write(tmp_path / "log [1].csv", clicks().to_csv(index=False))
    data = open_data(path)
    for paths, message in [
        (tmp_path / "*.tsv", "no file"),
        ([path, tmp_path], "given twice"),
        ("/dev/null", "no regular file"),
    ]:
        with pytest.raises(DataError, match=message):
            open_data(paths)
    write(path, clicks(9).to_csv(index=False))
    with pytest.raises(DataError, match="has changed since"):
        contents(data)


@pytest.mark.slow
def test_the_real_log(criteo_file):
    _, labels, _, ids, _ = contents(criteo_file)
    lines = [line.split("\t") for line in criteo_file.read_text().splitlines()]
    assert labels == [int(cells[0]) for cells in lines]
    assert len(ids) == sum(bool(cell) for cells in lines for cell in cells[14:])
