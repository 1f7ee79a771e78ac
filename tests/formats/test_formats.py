"""Each format gives the rows that its own writer, or its documentation, says that it holds."""

import gzip
import io
import json
import zipfile
from datetime import datetime

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
from event_tables import read_tuples
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from thinstream import InputError
from thinstream.formats import sources
from thinstream.formats.chunks import ReadOptions
from thinstream.formats.readers import usual_modes
from thinstream.formats.schema import Schema

EVENTS = Schema(("src", "dst"), "when", "n")
NOON = 1_704_110_400.0
COLUMNS = {
    "junk": [1.5, None, 2.5],
    "Src": ["São Paulo", "NA", "007"],
    "dst": [7, 80, 7],
    "when": [datetime(2024, 1, 1, hour) for hour in (12, 13, 12)],
    "n": [1.5, 1200, 2],
}
ROWS = [("São Paulo", "7", NOON, 1.5), ("NA", "80", NOON + 3600, 1200), ("007", "7", NOON, 2)]
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


@pytest.fixture
def read(tmp_path):
    def read(content, schema=EVENTS, bad=None, name="events", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if schema is None:
            schema = Schema(usual_modes(str(tmp_path / name), ReadOptions(**options)))
        return read_tuples([tmp_path / name], schema, bad, **options)

    return read


def written(write, *arguments, **options):
    write(*arguments, file := io.BytesIO(), **options)
    return file.getvalue()


def arrow_stream(table, file):
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, 2)


def workbook(sheets, file):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)


def zipped(members, file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def json_lines(records, **options):
    return "".join(json.dumps(record, default=str, **options) + "\n" for record in records)


SHEET = [["Trips"], [], list(COLUMNS), *(list(record.values()) for record in RECORDS)]
FORMS = {
    "parquet": lambda: written(parquet.write_table, pa.table(COLUMNS), row_group_size=2),
    "gzipped parquet": lambda: gzip.compress(FORMS["parquet"]()),
    "feather": lambda: written(feather.write_feather, pa.table(COLUMNS)),
    "arrow stream": lambda: written(arrow_stream, pa.table(COLUMNS)),
    "xlsx": lambda: written(workbook, {"notes": [["nothing here"]], "trips": SHEET}),
    "json": lambda: json_lines(RECORDS),
    "tight json": lambda: json_lines(RECORDS, separators=",:", ensure_ascii=False),
    "utf-16 json": lambda: ("\r\n" + json_lines(RECORDS).replace("\n", "\r\n\r\n")).encode(
        "utf-16"
    ),
    "zip": lambda: written(
        zipped,
        {
            "a.json.gz": gzip.compress(json_lines(RECORDS[:1]).encode()),
            "__MACOSX/._a": b"\0\5",
            "b.parquet": written(parquet.write_table, pa.table(COLUMNS)[1:]),
        },
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_format_is_known_by_its_content(read, form):
    assert read(FORMS[form]()) == ROWS


@pytest.mark.parametrize("form", ["parquet", "feather", "arrow stream", "xlsx", "zip"])
def test_a_truncated_file_is_named(read, form):
    with pytest.raises(InputError, match="events is damaged or truncated"):
        read(FORMS[form]()[:-30])


@pytest.mark.parametrize("form", ["parquet", "json", "xlsx"])
def test_a_missing_value_is_a_bad_row_unless_it_is_given_a_label(read, form):
    bad, labels, weights = [], Schema(("src", "junk")), Schema(("src",), weight="junk")
    assert read(FORMS[form](), labels, bad) == [("São Paulo", "1.5"), ("007", "2.5")]
    assert len(read(FORMS[form](), weights, bad)) == 2
    assert [(row.line, row.column) for row in bad] == [(5 if form == "xlsx" else 2, "junk")] * 2
    assert read(FORMS[form](), labels, missing="none")[1] == ("NA", "none")
    assert read(FORMS[form](), weights, missing="none")[1] == ("NA", 0)
    with pytest.raises(InputError, match=r"no column 'to'; its columns are junk, Src, dst"):
        read(FORMS[form](), Schema(("src", "to")))


def test_two_sheets_with_the_columns_are_not_guessed_between(read):
    book = written(workbook, {"May": SHEET, "June": SHEET[:4]})
    with pytest.raises(InputError, match="May, June; give --sheet"):
        read(book)
    assert read(book, sheet="june") == ROWS[:1]


def test_what_would_expand_without_bound_is_refused(read, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1000000"] = "src"
    with pytest.raises(InputError, match="1,000,000 x 16,384 cells"):
        read(written(book.save))
    monkeypatch.setattr(sources, "FREE_EXPANSION", 1 << 20)
    blank = b"\n" * (3 << 20)
    for content in (gzip.compress(blank), written(zipped, {"a.csv": blank})):
        with pytest.raises(InputError, match="expands to over 500 times"):
            read(content)
    with pytest.raises(InputError, match="more than 2 times over"):
        read(gzip.compress(gzip.compress(gzip.compress(b"src,dst\n"))))


def test_json_faults_are_bad_rows(read):
    bad, good = [], '{"a": {"b": 1e3, "c": [{"b": 2}]}, "b": "\\u00e9\\"", "é": true}\n'
    faults = ['{"a": {"b": [1]}, "b": 1}', '{"b": 1', "[1]", good[:-1] * 2, '{"x":' + "[" * 99]
    rows = read(good + "\n".join(faults) + "\n" + good, Schema(("a.b", "b")), bad)
    assert rows == [("1e3", 'é"')] * 2
    assert [(row.line, row.text) for row in bad] == list(enumerate(faults, 2))
    assert (bad[0].column, "nested over" in bad[4].reason) == ("a.b", True)
    with pytest.raises(InputError, match="an object a line"):
        read(json.dumps([{"a": 1}], indent=1))


names = st.text('ab"\\é{},:\t😀', min_size=1, max_size=12).map(str.strip).filter(bool)
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
)


@given(st.lists(st.tuples(values, names, st.integers(), values), min_size=1), st.booleans())
def test_json_lines_read_as_the_json_module_wrote_them(tmp_path_factory, rows, escaped):
    records = [{"x": x, "é": label, "in": {"y": y, "n": n}} for x, label, n, y in rows]
    path = tmp_path_factory.getbasetemp() / "written.json"
    path.write_bytes(json_lines(records, ensure_ascii=escaped).encode())
    assert read_tuples([path], Schema(("é", "in.n"))) == [(row[1], str(row[2])) for row in rows]


ZEEK = (
    "#separator \\x09\n#set_separator\t,\n#empty_field\t(empty)\n#unset_field\t-\n#path\tconn\n"
    "#fields\tuid\tts\tid.orig_h\tid.resp_h\n#types\tstring\ttime\taddr\taddr\n"
    'C1\t9.5\t"a\tb\\x09c\\\\\nC2\t7.25\t-\tb\nC3\t8.0\ta-1\t(empty)\n#close\t2024-01-01-00-00-00\n'
)


def test_zeek_logs_may_be_joined_and_change_their_fields(read):
    other = "#separator \\x09\n#unset_field\t?\n#fields\tid.resp_h\tid.orig_h\tts\n-\ty\t1.000\n"
    bad, schema = [], Schema(("id.orig_h", "id.resp_h"), "ts")
    first = ('"a', "b\tc\\", 9.5)
    assert read(ZEEK + ZEEK + other, schema, bad) == [first, first, ("y", "-", 1)]
    assert [row.line for row in bad] == [9, 10, 20, 21]
    assert read(ZEEK, None, missing="?")[1:] == [("?", "b"), ("a-1", "?")]


@pytest.mark.parametrize("block", [40, 1000])
@pytest.mark.parametrize(
    "header", ["ts,te,td,sa,da,dp", "firstSeen,duration,proto,srcAddr,dstAddr,dstPort"]
)
def test_nfdump_ends_with_totals(read, monkeypatch, header, block):
    monkeypatch.setattr(sources, "BLOCK_BYTES", block)
    monkeypatch.setattr("thinstream.formats.delimited.SAMPLE_LINES", 2)
    totals = "Summary\nflows,bytes,packets,avg_bps,avg_pps,avg_bpp\n2,120,2,0,0,60\n"
    dump = f"{header}\n0,0,0,  10.0.0.1,10.0.0.2,3.1\n0,0,0,10.0.0.2,10.0.0.1,3.10\n{totals}"
    assert read(dump * 2, None) == [("10.0.0.1", "10.0.0.2"), ("10.0.0.2", "10.0.0.1")] * 2
    assert read(dump, Schema((header.split(",")[-1],))) == [("3.1",), ("3.10",)]


@pytest.mark.parametrize("separator", ",\t")
def test_argus_management_records_are_no_flows(read, separator):
    log = "StartTime,Proto,SrcAddr,DstAddr,Dport\nx,  man,0,0,\n"
    log += "x, icmp,  a,b,0x0303\nx,tcp,a,c,http\n"
    rows = read(log.replace(",", separator), Schema(("srcaddr", "dport")))
    assert rows == [("a", "0x0303"), ("a", "http")]


@pytest.mark.parametrize("comments", ["", "# Nodes: 3 Edges: 2\r\n# FromNodeId\tToNodeId\r\n"])
def test_an_edge_list_needs_no_flag(read, comments):
    assert read(comments + "1\t2\r\n1\t2\r\n30\t1\r\n", None) == [
        ("1", "2"),
        ("1", "2"),
        ("30", "1"),
    ]


def test_a_tns_file_takes_its_names_from_maps(read, tmp_path):
    bad, tns = (
        [],
        "# cells\n1 2 1 1.500\n\n1  2 01\t-2e0\n9000000000000 1 3 4\n1 3 1 1\n1.5 1 1 1\n",
    )
    (tmp_path / "mode-2-days.map").write_text("Mon\nTue\n")
    (tmp_path / "x.mode-3.map.gz").write_bytes(gzip.compress(b"same\nother\nsame\n"))
    assert read(tns, None, bad, "x.tns") == [
        ("1", "Tue", "same (1)", 1.5),
        ("1", "Tue", "same (1)", -2),
        ("9000000000000", "Mon", "same (3)", 4),
    ]
    assert [(row.line, row.column) for row in bad] == [(6, "2"), (7, "1")]
    assert read("0 1 5\n", Schema(("2",), "1"), format="tns") == [("1", 0, 5)]


def dense(rows, shape):
    array = np.zeros(shape)
    for *indices, value in rows:
        array[tuple(int(index) - 1 for index in indices)] += value
    return array


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("form", ["real", "integer", "pattern", "array"])
def test_matrix_market_reads_as_scipy_reads_it(read, rng, symmetry, form):
    matrix = rng.integers(-2, 3, (5, 5)) * (1 if form == "integer" else 0.5)
    matrix = {"general": matrix[:4], "symmetric": matrix + matrix.T}.get(
        symmetry, matrix - matrix.T
    )
    given = matrix if form == "array" else scipy.sparse.coo_array(matrix)
    field = None if form == "array" else form
    scipy.io.mmwrite(file := io.BytesIO(), given, "a comment", field, symmetry=symmetry)
    expected = scipy.sparse.coo_array(
        scipy.io.mmread(io.BytesIO(file.getvalue()), spmatrix=False)
    ).toarray()
    np.testing.assert_array_equal(dense(read(file.getvalue(), None), matrix.shape), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sptensor\n2\n2 3\n2\n1 3 1.5\n2 1 2\n", [[0, 0, 1.5], [2, 0, 0]]),
        ("tensor\n2\n2 3\n1\n2\n3\n4\n5\n0\n", [[1, 3, 5], [2, 4, 0]]),
        ("matrix\n2\n2 3 \n1 2 3\n4 5 6\n", [[1, 2, 3], [4, 5, 6]]),
        ("matrix\n2\n2 3\n1\n2\n3\n4\n5\n6\n", [[1, 2, 3], [4, 5, 6]]),  # as pyttb writes it
        ("matrix\n2 \n2 3 \n1\n2\n3\n4\n5\n6\n", [[1, 3, 5], [2, 4, 6]]),  # as MATLAB does
        (
            "ktensor\n2\n2 3\n1\n2\nmatrix\n2\n2 1\n1\n2\nmatrix\n2\n3 1\n1\n0\n3\n",
            [[2, 0, 6], [4, 0, 12]],
        ),
    ],
)
def test_tensor_toolbox_text(read, text, expected):
    assert dense(read(text, None), (2, 3)).tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sptensor\n2\n2 2\n3\n1 1 1\n", "1 entries, but its header says 3"),
        ("sptensor indices-start-at-one\n2\n2 2\n1\n0 1 1\n", "line 5, column 1: '0' is no index"),
        ("sptensor\n2\n2 2\n2\n0 1 1\n1 2 1\n", "line 6, column 2: '2' is no index from 0 to 1"),
        ("sptensor\n2\n2\n1\n1 1 1\n", "header that is damaged"),
        ("tensor\n2\n2 2\n1 2 3\n", "3 values, but its header says 4"),
        ("tensor\n2\n2 2\n1 2\nx 4\n", "line 5, column 3"),
        ("tensor\n2\n900000 900000\n1\n", "the limit is"),
        ("%%MatrixMarket matrix coordinate complex general\n1 1 1\n1 1 1 1\n", "only real"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 1\n3 1 1\n", "from 1 to 2"),
    ],
)
def test_a_tensor_that_contradicts_its_header_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, Schema(("1", "2")))


def test_indices_from_zero_stay_as_written(read):
    assert read("sptensor\n2\n2 2\n1\n0 1 2.5\n", None) == [("0", "1", 2.5)]
