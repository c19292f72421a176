"""libsvm and libffm files give what a table of their pairs gives."""

import pytest

from embedline.readers import DataError, open_data
from embedline.readers.formats import byte_stream
from tests.support.logs import contents, write

EVEN = "+1 1:1 11:1 20:0.5\n-1 2:1 12:1 # a remark\n\n+1 1:1 12:1 20:-2e1\n"
CASES = {
    "even": (EVEN, {"id 1": [1, 2, 1], "id 2": [11, 12, 12], "value 20": [0.5, 0, -20]}),
    "ragged": ("1 1:1 5:1\n0\n1 2:1 3:0\n", {"ids": [[1, 5], [], [2]]}),
    "moving": ("1 1:1 5:1\n0 5:1 6:1\n1 1:1 6:1\n", {"ids": [[1, 5], [5, 6], [1, 6]]}),
    "queries": ("1 qid:4 1:.5\n0 qid:4 1:1\n1 qid:9\n", {"qid": [4, 4, 9], "value 1": [0.5, 1, 0]}),
    "libffm": (
        "1 0:1:1 1:7:1 1:8:1 2:9:0.5\n0 1:7:1 0:2:1\n1 0:1:1 2:9:3\n",
        {"field 0": [[1], [2], [1]], "field 1": [[7, 8], [7], []], "value 2:9": [0.5, 0, 3]},
    ),
}


@pytest.mark.parametrize("block_bytes", [byte_stream.MAX_LINE_BYTES, 30])
@pytest.mark.parametrize("case", CASES)
def test_the_columns_of_pairs(case, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(byte_stream, "MAX_LINE_BYTES", block_bytes)
    text, columns = CASES[case]
    dense = [name for name in columns if name.startswith("value")]
    sparse = [name for name in columns if name not in dense]
    expected = contents({"label": [1, 0, 1], **columns}, dense=dense, sparse=sparse)
    assert contents(write(tmp_path / "log", text)) == expected


def test_a_later_file_gets_the_columns_of_the_training(tmp_path):
    data = open_data(write(tmp_path / "train", EVEN))
    options = {"like": data.encoding, "labelled": False}
    row = contents(write(tmp_path / "row", "2:1 12:1\n"), **options)
    assert row[2:4] == [contents(data)[2][1:2], contents(data)[3][1::3]]
    with pytest.raises(DataError, match=r"line 2: the row has 1 ids, and each row .* had 2"):
        open_data(write(tmp_path / "short", "2:1 12:1\n2:1\n"), **options)


def test_a_bad_pair_and_a_run_that_read_pairs_as_a_table(tmp_path):
    with pytest.raises(DataError, match="line 5: '3:' is not index:value"):
        open_data(write(tmp_path / "bad", EVEN + "1 1:1 3:"))
    path = write(tmp_path / "log", "1 1:1 5:1\n0 2:1 6:1\n" * 2)
    table = open_data(path, separator=" ")
    assert contents(path, like=table.encoding) == contents(table)
