"""Separators, headers that are short, numbered or typed, short rows, empty and wide files."""

import gzip

import pytest

from embedline.readers import DataError, open_data
from embedline.readers.formats import byte_stream
from tests.support.logs import clicks, contents, write


@pytest.mark.parametrize("mark", ["^", "\x01", "||", "¦"])
def test_a_given_separator(mark, tmp_path):
    path = write(tmp_path / "log", "label^who\n0^a, b\n1^c\n".replace("^", mark))
    assert contents(path, separator=mark) == contents({"label": [0, 1], "who": ["a, b", "c"]})
    for options in [{"separator": ";"}, {"separator": ""}] + [{}] * (mark != "||"):
        with pytest.raises(DataError, match="--separator"):
            open_data(path, **options)


@pytest.mark.parametrize(
    ("prefix", "first"), [("_", 1), ("_c", 0), ("V", 1), ("column", 0), ("", 1)]
)
def test_numbered_headers_match_by_position(prefix, first, tmp_path):
    def saved(name, rows):
        header = [f"{prefix}{first + at}" for at in range(len(rows[0]))]
        return write(tmp_path / name, "".join(",".join(row) + "\n" for row in [header, *rows]))

    rows = [[str(n % 2), f"u{n % 3}", f"i{n % 4}", "2025-03-18", "2025-03-19"] for n in range(9)]
    data = open_data(saved("train", rows))
    options = {"like": data.encoding, "labelled": False}
    for kept in (rows, [row[1:] for row in rows]):
        assert contents(saved("test", kept), **options)[2:] == contents(data)[2:]
    with pytest.raises(DataError, match="not clear which are missing"):
        open_data(saved("test", [row[1:4] for row in rows]), **options)


def test_made_up_names_stand_for_real_ones_and_real_numbered_ones_for_themselves(tmp_path):
    data = open_data({"f2": ["a", "b"], "label": [0, 1], "f1": ["c", "d"]})
    for text in ("_c0,_c1\na,c\nb,d\n", "f1,f2\nc,a\nd,b\n"):
        found = contents(write(tmp_path / "log", text), like=data.encoding, labelled=False)
        assert found[2:] == contents(data)[2:]


@pytest.mark.parametrize("name", ["{}".format, "row {}".format, lambda n: 900 - n * 7])
def test_a_short_header_stands_over_row_names(name, tmp_path):
    rows = [f"{n % 2},{n // 3 % 2},s{n % 5}\n" for n in range(20)]
    named = "".join(f"{name(n)},{row}" for n, row in enumerate(rows))
    data = open_data(write(tmp_path / "a", "mobile,clicked,shop\n" + named))
    assert contents(data) == contents(
        write(tmp_path / "b", "mobile,clicked,shop\n" + "".join(rows))
    )
    assert "first cell is its name" in str(data)
    ended = ("mobile,clicked,shop\n" + named).replace("\n", ",\n")
    assert contents(write(tmp_path / "c", ended)) == contents(data)


def test_a_short_header_may_lack_its_last_name_or_be_unclear(tmp_path):
    rows = "".join(f"{n % 2},u{n % 3},i{n % 4}\n" for n in range(20))
    assert "no name for column 3" in str(open_data(write(tmp_path / "a", "label,user\n" + rows)))
    with pytest.raises(DataError, match="the header has 2 names, and the rows have 3 cells"):
        open_data(write(tmp_path / "b", "a,b\n" + rows))


@pytest.mark.parametrize("block_bytes", [byte_stream.MAX_LINE_BYTES, 60])
@pytest.mark.parametrize("mark", "\t,")
@pytest.mark.parametrize("every", [2, 9, 29])
def test_missing_last_cells_are_empty(every, mark, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(byte_stream, "MAX_LINE_BYTES", block_bytes)
    rows = [f"{n % 2},s{n % 3}," + ("," if n % every else f"b{n % 4},{n}.5") for n in range(32)]
    whole = "\n".join(["label,shop,badge,price", *rows, ""]).replace(",", mark)
    cut = whole.replace(f"{mark}{mark}\n", "\n")
    data = open_data(write(tmp_path / "cut", cut))
    assert contents(data) == contents(write(tmp_path / "whole", whole))
    assert "missing last cells are taken as empty" in str(data)
    with pytest.raises(DataError, match=r"line 33: found 2 columns, not 4.* cut short"):
        open_data(write(tmp_path / "cut off", cut[:-2]))


@pytest.mark.parametrize(
    "rows", ["a,b,0\nc,d,1\ne,f", "a,b,0\nc,d,1\ne,f\n", "a,b,0\n2 rows\nc,d,1"]
)
def test_one_short_row_is_damage(rows, tmp_path):
    with pytest.raises(DataError, match="cut short, or is no row"):
        open_data(write(tmp_path / "log", "user,item,label\n" + rows))


def test_recboles_types_give_the_roles(tmp_path):
    text = (
        "user_id:token\titem_id:token\tseen:token_seq\tlevel:float\tv:float_seq\trating:float\t"
        "timestamp:float\n1\t20\t4 5\t1\t1 200\t5\t1604279348\n2\t30\t6\t2\t3 400\t2\t1604279349\n"
    )
    data = open_data(path := write(tmp_path / "log.inter", text))
    plain = {
        "user_id": [1, 2], "item_id": [20, 30], "seen": ["4|5", "6"], "level": [1, 2],
        "v": [[1, 200], [3, 400]], "label": [1, 0],
    }  # fmt: skip
    options = {"dense": ["level", "v"], "sparse": ["user_id", "item_id", "seen"]}
    assert contents(data) == contents(plain, **options) == contents(path, like=data.encoding)
    assert "timestamp (a time)" in str(data)
    added = write(tmp_path / "added", text.replace("\n", "\tweb\n"))
    assert contents(added) == contents(data)
    typed = open_data(path, label="rating:float", positive_from=4).encoding
    assert contents(path, like=typed)[1] == [1, 0]


def test_empty_parts_are_passed_over(tmp_path):
    write(tmp_path / "part-0", "")
    write(tmp_path / "part-2.gz", gzip.compress(b"\n"))
    with pytest.raises(DataError, match="part-0 is empty, and so are the others"):
        open_data(tmp_path)
    part = write(tmp_path / "part-1", clicks(40).to_csv(index=False))
    data = open_data(tmp_path)
    assert contents(data) == contents(part) == contents(tmp_path, like=data.encoding)
    assert len(list(data.cells(["city"]))) == 40 and "part-0 is empty" in str(data)


def test_a_wide_file_has_no_more_blocks_than_a_narrow_one(tmp_path, monkeypatch):
    """Each column of each block has a fixed cost, so more blocks would make the time quadratic."""
    monkeypatch.setattr(byte_stream, "MAX_LINE_BYTES", 4096)

    def blocks(width):
        header = ",".join(["label", *(f"f{at}" for at in range(1, width))]) + "\n"
        rows = "".join(",".join([str(n % 2)] * width) + "\n" for n in range(40))
        return len(
            open_data(write(tmp_path / "log", header + rows), dense=["f1"], sparse=[])._index
        )

    assert blocks(640) <= blocks(128)
