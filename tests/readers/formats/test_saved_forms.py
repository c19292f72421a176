"""A file as people save it gives what the clean one does, or an error with its place."""

import bz2
import codecs
import gzip
import io
import re
import unicodedata
import uuid

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedline.readers import DataError, open_data
from embedline.readers.formats import byte_stream
from tests.support.logs import clicks, contents, criteo_lines, write

FRAME = clicks()
CLEAN = FRAME.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines(keepends=True)
FIRST, SECOND = HEADER + "".join(LINES[:25]), HEADER + "".join(LINES[25:])


def saved(frame=FRAME, **options):
    return frame.to_csv(**{"index": False, **options})


def with_prices(form, **options):
    return saved(FRAME.assign(price=FRAME.price.map(form, na_action="ignore")), **options)


FORMS = {
    "semicolons, decimal commas": saved(sep=";", decimal=","),
    "decimal commas in quotes": saved(decimal=","),
    "tabs": saved(sep="\t"),
    "bars": saved(sep="|"),
    "double colons": saved(sep="\x1e", quoting=3).replace("\x1e", "::"),
    "all quoted": saved(quoting=1),
    "spaces after separators": saved(sep="\x1e", quoting=1).replace("\x1e", ", "),
    "spaces round cells": saved(sep=";", quoting=3).replace(";", " ; "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled returns": CLEAN.replace("\n", "\r\r\n"),
    "no final line end": CLEAN.rstrip("\n"),
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16": saved(sep="\t").encode("utf-16"),
    "utf-16, no mark": CLEAN.encode("utf-16-be"),
    "utf-16, no mark, little-endian": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows": CLEAN.encode("cp1252"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode("utf-16"), 1),
    "zstd": pa.compress(FIRST.encode(), "zstd", True) + pa.compress(SECOND.encode(), "zstd", True),
    "json lines": FRAME.to_json(orient="records", lines=True),
    "header case and spaces": " Label ,USER ID,Price ,tags, City\n" + "".join(LINES),
    "other order": saved(FRAME[FRAME.columns[::-1]]),
    "titles": "Clicks in May\n\nExported,2024,,,\n,,,,\n" + CLEAN,
    "separator line": "sep=;\n" + saved(sep=";"),
    "empty rows": CLEAN.replace("\n", "\n,,,,\n  \n", 9) + "\n,,,,\n\x1a",
    "empty last column": CLEAN.replace("\n", ",\n"),
    "index as a column": saved(FRAME.reset_index()),
    "units": HEADER + ",,EUR,,\n" + "".join(LINES),
    "index": saved(index=True),
    "read and saved twice": saved(pd.read_csv(io.StringIO(saved(index=True))), index=True),
    "floats for whole numbers": saved(FRAME.astype({"label": float, "user_id": float})),
    "true and false": saved(FRAME.astype({"label": bool})).replace("True", "TRUE"),
    "marks for missing": saved(FRAME.replace("", None), na_rep="NaN"),
    "printed lists": saved(FRAME.assign(tags=FRAME.tags.map(lambda t: re.findall(r"\w", t)))),
    "thousands": with_prices("{:,.2f}".format),
    "thousands points": with_prices(lambda x: f"{x:,.2f} €".translate({44: 46, 46: 44}), sep=";"),
    "exponents": with_prices("{:.10e}".format),
    "joined": FIRST + SECOND,
    "joined with titles": f"\ufeffMay\n{FIRST}\ufeffMay\n" + SECOND.replace("label", "LABEL"),
    "joined without a line end": FIRST.rstrip() + SECOND,
    "joined from two encodings": FIRST.encode() + SECOND.encode("cp1252"),
    "joined gzip": gzip.compress(FIRST.encode()) + gzip.compress(SECOND.encode()),
}  # fmt: skip


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return contents(write(tmp_path_factory.mktemp("clean") / "log", CLEAN))


@pytest.mark.slow
@pytest.mark.parametrize("block_bytes", [byte_stream.MAX_LINE_BYTES, 150])
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, block_bytes, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(byte_stream, "MAX_LINE_BYTES", block_bytes)
    assert contents(write(tmp_path / "log", FORMS[form])) == expected


def test_several_files_and_globs(expected, tmp_path):
    write(tmp_path / "a.csv", FIRST)
    write(tmp_path / "b.csv", HEADER)
    write(tmp_path / "c.csv", "".join(LINES[25:40]))  # as `split` leaves it
    FRAME[40:][FRAME.columns[::-1]].rename(columns={"user_id": "UserId"}).to_parquet(tmp_path / "d")
    write(tmp_path / "_SUCCESS", "")
    assert contents(tmp_path) == contents([tmp_path / "*.csv", tmp_path / "d"]) == expected


@pytest.mark.parametrize("ids", [int, float, "category"])
def test_parquet_with_lists(ids, expected, tmp_path):
    frame = FRAME.assign(tags=FRAME.tags.map(lambda t: t.split("|") if t else None))
    table = pa.Table.from_pandas(
        frame.astype({"user_id": ids, "label": bool}).set_axis(range(5, 65)), preserve_index=True
    )
    pq.write_table(table.append_column("more", pa.array([{"a": 1}] * 60)), tmp_path / "log", 7)
    assert contents(data := open_data(tmp_path / "log")) == expected
    assert "column more is left out" in str(data)


def test_uuids_and_bytes_are_the_ids_of_their_text(tmp_path):
    users = [uuid.UUID(int=2**127 + n) for n in range(2)]
    binary = {
        "user": pa.array([each.bytes for each in users], pa.uuid()),
        "item": [b"AB", b"\xff\x01"],
    }
    text = {"user": list(map(str, users)), "item": ["AB", "ff01"]}
    for name, columns in {"binary": binary, "text": text}.items():
        pq.write_table(pa.table({"label": [0, 1], **columns}), tmp_path / name)
    assert contents(tmp_path / "binary") == contents(tmp_path / "text")


def test_lists_of_numbers_are_the_bags_of_their_text(tmp_path):
    pq.write_table(
        pa.table({"label": [0, 1, 1], "seen": [[1, 20], [], [20, None, 3]]}), tmp_path / "a"
    )
    assert contents(tmp_path / "a") == contents(
        write(tmp_path / "b", "label,seen\n0,1|20\n1,\n1,20||3\n")
    )


CRITEO = "".join(line + "\n" for line in criteo_lines())
RATINGS = "".join(f"{n % 3 + 1}::{n % 5:07}::{n % 10 + 1}::13650291{n:02}\n" for n in range(20))


@pytest.mark.parametrize(
    "save",
    [
        lambda frame: frame.to_csv(),
        lambda frame: frame.to_csv(index=False),
        lambda frame: frame.to_csv(header=False, sep=";", decimal=","),
        lambda frame: (
            "Export\n" + frame.to_csv(header=False, index=False, sep="\t").replace("\n", "\t\n")
        ),
        lambda frame: frame.rename(columns=str).to_parquet(),
    ],
)
@pytest.mark.parametrize(
    ("text", "separator", "layout"),
    [(CRITEO, "\t", "Criteo"), (RATINGS, "::", "MovieLens")],
    ids=["criteo", "ratings"],
)
def test_known_layouts_without_a_header_after_pandas(text, separator, layout, save, tmp_path):
    frame = pd.read_csv(io.StringIO(text), sep=separator, header=None, engine="python")
    data = open_data(write(tmp_path / "saved", save(frame)))
    assert contents(data) == contents(write(tmp_path / "clean", text))
    assert f"({layout} layout)" in str(data)


def test_what_is_skipped_or_guessed_is_said(tmp_path):
    said = str(open_data(write(tmp_path / "log", ("Clicks in May\n" + CLEAN).encode("cp1252"))))
    assert "line 1 is no row of the table: 'Clicks in May'" in said and "Windows-1252" in said


def test_another_encoding_by_name(tmp_path):
    text = "label,city\n0,Москва\n1,Киев\n"
    given = contents(write(tmp_path / "a", text.encode("cp1251")), encoding="cp1251")
    assert given == contents(write(tmp_path / "b", text))


def numbers(*cells, separator=";"):
    return f"label{separator}x\n" + "".join(
        f"{at % 2}{separator}{cell}\n" for at, cell in enumerate(cells)
    )


ERRORS = [
    ("", "is empty"),
    (HEADER, "has no rows"),
    (CLEAN + "1,0003\n", "line 62: found 2 columns, not 5"),
    (CLEAN + "1,0003,1.5,c,Paris, FR\n", "line 62: found 6 columns.*lacks its quotes"),
    (CLEAN + "Total,,99,,\n", "line 62 holds totals"),
    (CLEAN + "\n\n,0003,1.5,c,Bern\n", "line 64, column label: the label is empty"),
    (CLEAN + "2,0003,1.5,c,Bern\n", "line 62, column label: the label is 2.*--positive-from"),
    (FIRST + SECOND + "1,0003,abc,c,Bern\n", "line 63, column price: 'abc' .*--sparse"),
    (CLEAN + '1,0003,"1,5",c,Bern\n', "line 62, column price: '1,5' does not fit the decimal mark"),
    (CLEAN + "1,0003,1e99,c,Bern\n", "line 62, column price: '1e99' is too large"),
    (CLEAN + "1,1.23457E+15,1,c,Bern\n", "line 62, column user_id: .* rounded by a spreadsheet"),
    (CLEAN + "1,3,1,[1 2 ... 9],Bern\n", "line 62, column tags: .* cut short"),
    (CLEAN + '1,3,1,c,"Bern\n0,3,1,c,Bern\n1,3,1,c,Bern"\n', "line 62: a quote opens here"),
    (CLEAN + saved(FRAME[FRAME.columns[::-1]]), "line 62: the header .* in another order"),
    (numbers("12", "1,234", "7"), "line 3, column x: '1,234' may be 1234 or 1.234.*--decimal"),
    (numbers("12", "1.234", "7"), "line 3, column x: '1.234' may be 1.234 or 1234"),
    (numbers("1 kg", "2 kg", "3 kg", "4 kg"), "column x: .* numbers with a unit"),
    ("label,x,X\n0,1,2\n", "the header has 'x' twice"),
    ("0,1,2\n1,5,7\n0,3,3\n", "line 1: 0, 1, 2, ... may be a row"),
    ("a,b,c\n0,1,u\n1,0,v\n", "not clear which column is the label.*a, b"),
    ("label,x\n0,1\n1,1\n", r"No column is left to learn from: x \(constant\)"),
    (CRITEO.replace("0\t", "x\t", 1), "line 1, column label: 'x' is not a number"),
    (gzip.compress(CLEAN.encode())[:-20], "Cannot read"),
    (pa.compress(CLEAN.encode(), "zstd", True)[:-20], "Cannot read"),
    (FRAME.to_parquet()[:-9], "Cannot read the Parquet file"),
    (b"PK\x03\x04" + bytes(40), "a workbook"),
    (bytes(range(256)) * 9, "neither text nor Parquet"),
    (FRAME.to_json(orient="records"), "is JSON"),
    (codecs.BOM_UTF16_LE + b"a\0\0\xd8b\0", "Cannot read"),
    ("x" * (2**20 + 9), "line 1: the line is longer than 1,048,576 bytes"),
    (CLEAN + '1,3,1,c,"' + "x\n" * 2**20, "line 62: .* longer than 1,048,576 bytes, or a quote"),
    (CLEAN + "1,3,1," + "a|" * 16385 + ",Bern\n", "line 62, column tags: .* limit of 16,384 ids"),
    (",".join(["1"] * 4097) + "\n", "4,097 columns, and the limit is 4,096"),
]  # fmt: skip


@pytest.mark.parametrize(("content", "message"), ERRORS, ids=[message for _, message in ERRORS])
def test_errors_name_the_place_and_the_cause(content, message, tmp_path):
    with pytest.raises(DataError, match=message) as error:
        open_data(write(tmp_path / "the log", content))
    assert "the log" in str(error.value) or "No column" in message


def test_the_decimal_mark_can_be_given(tmp_path):
    path = write(tmp_path / "a", numbers("12", "1.234", "7"))
    assert contents(path, decimal=",") == contents(
        write(tmp_path / "b", numbers("12", "1234", "7"))
    )


def test_a_line_break_within_quotes_keeps_later_line_numbers(tmp_path):
    text = CLEAN + '1,3,1,c,"two\nlines"\n'
    assert open_data(write(tmp_path / "a", text)).rows == 61
    with pytest.raises(DataError, match="line 64, column price"):
        open_data(write(tmp_path / "b", text + "1,3,x,c,Bern\n"))


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(CLEAN)),
            st.binary(max_size=2) | st.sampled_from([b'"', b",", b"\n", b"|", b"\r", b"\0"]),
        ),
        max_size=4,
    )
)
def test_any_damage_gives_rows_or_a_data_error(tmp_path_factory, edits):
    content = bytearray(CLEAN.encode())
    for at, replacement in edits:
        content[at : at + 1] = replacement
    try:
        found = contents(write(tmp_path_factory.getbasetemp() / "damaged", bytes(content)))
    except DataError:
        return
    assert abs(len(found[1]) - len(FRAME)) <= len(edits)


IDS = "".join(f"u{n % 7},i{n % 5}\n" for n in range(30))


@pytest.fixture
def like(tmp_path):
    rows = "".join(f"{line},{at % 2}\n" for at, line in enumerate(IDS.split()))
    return open_data(write(tmp_path / "train", f"user_id,größe,label\n{rows}")).encoding


@pytest.mark.parametrize(
    "content",
    [
        f"User ID,Größe\n{IDS}",
        "Größe,userId\n" + re.sub(r"(.*),(.*)", r"\2,\1", IDS),
        f"user_id,Größe\n{IDS[:60]}user_id,Größe\n{IDS[60:]}",
        f'user_id,größe\n{IDS[:59]}"USER_ID","größe"\n{IDS[60:]}',
    ],
)
def test_a_header_over_nothing_but_text(content, like, tmp_path):
    options = {"like": like, "labelled": False}
    plain = open_data(write(tmp_path / "plain", IDS), **options)
    assert contents(write(tmp_path / "log", content), **options) == contents(plain)
    assert plain.rows == 30 and "columns are taken as user_id, grösse" in str(plain)


def test_a_first_row_that_looks_like_a_title_is_a_row(like, tmp_path):
    assert (
        open_data(write(tmp_path / "log", f"#u,i1\n{IDS}#u,i1\n"), like=like, labelled=False).rows
        == 32
    )


def test_a_first_column_that_counts_up_may_be_ambiguous(like, tmp_path):
    with pytest.raises(DataError, match="may be the rows' numbers or user_id"):
        open_data(write(tmp_path / "log", "".join(f"{n},i{n},1\n" for n in range(9))), like=like)


@pytest.mark.parametrize("header", ["user,item,0", "user,2024,label"])
def test_a_header_may_have_a_number(header, tmp_path):
    rows = "".join(f"u{n % 7},{n % 5 + 10},{n % 2}\n" for n in range(30))
    assert open_data(write(tmp_path / "log", f"{header}\n{rows}")).rows == 30


def test_a_review_of_several_lines_with_commas(tmp_path):
    text = 'label,user,review\n0,a,fine\n1,b,"Good, cheap.\nWould, I think, buy"\n0,a,fine\n'
    assert open_data(write(tmp_path / "log", text)).rows == 3


def test_decimal_commas_in_one_file_put_anothers_points_in_doubt(tmp_path):
    first = write(tmp_path / "a", numbers("12,5", "1.382"))
    second = write(tmp_path / "b", numbers("1.301", "1.302"))
    for paths, options in [(tmp_path, {}), (second, {"like": open_data(first).encoding})]:
        with pytest.raises(DataError, match=r"b, line 2, column x: '1\.301' may be"):
            open_data(paths, **options)


def test_a_first_row_with_few_values_is_no_row_of_units(tmp_path):
    like = open_data(write(tmp_path / "train", CLEAN)).encoding
    text = "user_id,price,tags,city\nguest,,a,Bern\n3,1.5,a,Bern\n4,2.5,c,Bern\n,,,\n"
    data = open_data(write(tmp_path / "log", text), like=like, labelled=False)
    assert data.rows == 3 and "nothing but separators are left out" in str(data)


def test_a_partitions_column_comes_from_its_folder(tmp_path):
    frame = FRAME.assign(city=["A b"] * 30 + ["c"] * 30)
    frame.to_parquet(tmp_path / "parts", partition_cols=["city"])
    assert contents(tmp_path / "parts") == contents(write(tmp_path / "log", saved(frame)))
