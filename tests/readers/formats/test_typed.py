"""Tables in memory, Parquet and JSON Lines give what the same values in a CSV file give."""

import datetime
import json
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from embedline.readers import DataError, Encoding, open_data
from embedline.readers.formats import byte_stream, parquet
from tests.support.logs import clicks, contents, write

FRAME = clicks(30)


@pytest.mark.parametrize(
    "table",
    [
        FRAME,
        FRAME.set_index("user_id"),
        FRAME.astype({"city": "category"}).set_axis(range(60, 0, -2)),
        FRAME.to_dict("list"),
        pa.concat_tables([pa.table(FRAME[:7]), pa.table(FRAME[7:])]),
        pa.record_batch(FRAME),
        {**FRAME, "label": torch.tensor(FRAME.label.tolist()), "price": FRAME.price.to_numpy()},
    ],
)
def test_a_table_is_its_parquet_file(table, tmp_path):
    stored, data = open_data(write(tmp_path / "log", FRAME.to_parquet())), open_data(table)
    assert contents(pickle.loads(pickle.dumps(data))) == contents(stored)
    assert data.checksum == stored.checksum


def test_a_single_row_with_empty_cells():
    like = open_data(FRAME).encoding
    row = {"User ID": [3], "price": [None], "tags": [[]], "city": [None]}
    _, labels, dense, ids, lengths = contents(row, like=like, labelled=False)
    assert (labels, dense, lengths) == ([0], [[0, 1]], [0, 0, 1])
    assert ids == contents({**row, "User ID": ["0003"]}, like=like, labelled=False)[3]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"label": 1, "user": "a"}, "column label is one value"),
        ({"label": [0, 1], "user": ["a"]}, "column user has 1 rows, and label has 2"),
        ({"label": [0, 1], "user": ["a", 2]}, "column user has values of several types"),
        ({"label": [0, None], "user": ["a", "b"]}, "the table, row 2, column label"),
        (pd.DataFrame([[0, 1, 2]], columns=["label", "a", "a"]), "'a' twice"),
        ({}, "no column"),
        ({"label": [0, 1], "user": {"a", "b"}}, "column user is a set"),
    ],
)
def test_a_bad_table(table, message):
    with pytest.raises(DataError, match=message):
        open_data(table)


def test_categories_of_intervals_are_left_out():
    data = open_data(pd.DataFrame({"label": [0, 1], "user": ["a", "b"], "age": pd.cut([1, 9], 2)}))
    assert data.encoding.features == ["user"] and "column age is left out" in str(data)


VECTORS = [[0.5, -1.0], [2.0, 0.25], None, [1.0, 3.0]]


@pytest.mark.parametrize("cells", [VECTORS, [str(each or "") for each in VECTORS]])
def test_floats_of_one_length_are_a_vector(cells):
    data = open_data({"label": [0, 1, 0, 1], "v": cells})
    apart = {"a": [0.5, 2, None, 1], "b": [-1, 0.25, None, 3]}
    assert contents(data) == contents({"label": [0, 1, 0, 1], **apart})
    assert [(c.name, c.position) for c in data.encoding.dense] == [("v", 0), ("v", 1)]
    like = Encoding.from_dict(json.loads(json.dumps(data.encoding.to_dict())))
    row = contents({"v": np.array([[2, 0.25]])}, like=like, labelled=False)
    assert row[2] == contents(data)[2][1:2] and "v (a vector of 2)" in str(data)
    with pytest.raises(DataError, match="row 2, column v: the vector has 3 numbers, not 2"):
        open_data({"v": [[1, 2], [1, 2, 3]]}, like=like, labelled=False)


@pytest.mark.parametrize("mark", ["-", ".", ",", " "])
def test_a_bag_separator_splits_no_number_of_a_vector(mark):
    table = {"label": [0, 1, 0, 1], "v": [str(each or "") for each in VECTORS]}
    assert contents(table, bag_separator=mark) == contents({**table, "v": VECTORS})


@pytest.mark.parametrize("cell", ["0,5 1,5", "2|-1,5", "[0,5 2]"])
def test_a_vector_with_decimal_commas(cell):
    with pytest.raises(DataError, match=r"row 1, column v: .* has commas within its numbers"):
        open_data({"label": [0, 1], "v": [cell, cell]}, dense=["v"])


@pytest.mark.parametrize("last", [[1, 2], [1.0, 2.0], "1|2"])
def test_lists_that_mostly_have_one_id_are_bags(last):
    cells = [str(n) if isinstance(last, str) else [n] for n in range(1, 10)]
    data = open_data({"label": [0, 1] * 5, "opened": [*cells, last]})
    assert contents(data)[4] == [1] * 9 + [2] and not data.encoding.dense


TIME = datetime.datetime(2024, 5, 1, 10, 30)


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (TIME, pa.timestamp("ns"), "2024-05-01 10:30:00"),
        (TIME.replace(microsecond=250000), pa.timestamp("us"), "2024-05-01 10:30:00.25"),
        (TIME, pa.timestamp("ms", "UTC"), "2024-05-01 10:30:00+00:00"),
        (TIME.time(), pa.time64("us"), "10:30:00"),
        (Decimal("1.5"), pa.decimal128(38, 18), "1.5"),
        (Decimal("1e-7"), pa.decimal128(38, 18), "0.0000001"),
        (Decimal(10**19), pa.decimal128(38, 2), str(10**19)),
    ],
)
def test_times_and_decimals_are_the_ids_of_their_text(value, kind, text):
    typed = {"label": [0, 1], "at": pa.array([value, None], kind)}
    assert contents(typed, sparse=["at"]) == contents({**typed, "at": [text, ""]}, sparse=["at"])


def test_an_encoding_of_format_1_keeps_the_zeros():
    typed = {"label": [0, 1], "at": pa.array([TIME, None], pa.timestamp("ms"))}
    stored = {**open_data(typed, sparse=["at"]).encoding.to_dict(), "format_version": 1}
    for key in ("bag_separator", "missing", "trims_fractions"):
        del stored[key]
    like = Encoding.from_dict(Encoding.from_dict(stored).to_dict())
    padded = {**typed, "at": ["2024-05-01 10:30:00.000", "NA"]}
    assert contents(typed, like=like) == contents(padded, like=like)


@pytest.mark.parametrize("in_lists", [False, True])
def test_a_repeated_long_cell_is_unpacked_a_few_at_a_time(in_lists, tmp_path, monkeypatch):
    def saved(size):
        ids = pa.DictionaryArray.from_arrays([0, 1] * 4, ["a" * size, "b"])
        ids = pa.ListArray.from_arrays(range(9), ids) if in_lists else ids
        pq.write_table(pa.table({"label": [0, 1] * 4, "user": ids}), path, store_schema=False)
        return path

    path = tmp_path / "log"
    monkeypatch.setattr(parquet, "_BLOCK_BYTES", 25_000)
    data = open_data(saved(10_000))
    assert [entry.rows for entry in data._index] == [2] * 4 and contents(data)[4] == [1] * 8
    with pytest.raises(DataError, match=r"row 1, column user: .* longer than 1,048,576 bytes"):
        open_data(saved(2**20 + 1))


@pytest.mark.parametrize("block_bytes", [byte_stream.MAX_LINE_BYTES, 120])
def test_json_lines_with_lists_late_keys_and_mixed_types(block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(byte_stream, "MAX_LINE_BYTES", block_bytes)
    rows = [
        {"label": True, "user": 7, "seen": [1, 2], "on": "2024-05-01T10:00:00"},
        {"label": False, "user": 2**64 + 1, "seen": [], "on": "2024-05-02", "more": {"a": 1}},
        {"label": 1, "user": "x", "seen": ["a", 3], "v": [1, 0.5]},
        {"label": 0, "user": None, "seen": 4, "v": [2, 3]},
    ]
    text = f"""label,user,seen,on,v
1,7,1|2,2024-05-01T10:00:00,
0,{2**64 + 1},,2024-05-02,
1,x,a|3,,"[1.0, 0.5]"
0,,4,,"[2.0, 3.0]"
"""
    data = open_data(write(tmp_path / "a", "\r\n\n".join(map(json.dumps, rows))), sparse=["on"])
    assert contents(data) == contents(write(tmp_path / "b", text), sparse=["on"])
    assert "column more is left out" in str(data)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"label": 1, "us', "line 4: .* is no JSON object"),
        ("[1]", "line 4: .* is no JSON object"),
        ('{"user": "a"}', "line 4, column label: the label is empty"),
    ],
)
def test_a_bad_json_line(line, message, tmp_path):
    text = '{"label": 1, "user": "a"}\n\n{"label": 0, "user": "b"}\n' + line
    with pytest.raises(DataError, match=message):
        open_data(write(tmp_path / "log", text))


def test_a_remark_above_json_lines(tmp_path):
    with pytest.raises(DataError, match="line 1: '# May' is no JSON object"):
        open_data(write(tmp_path / "log", '# May\n{"label": 1, "user": "a"}\n'))
