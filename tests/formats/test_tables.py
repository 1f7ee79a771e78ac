"""Text tables, as people save them, give the clean table's rows or a message with the cause."""

import bz2
import csv
import gzip
import io
import lzma

import pyarrow as pa
import pytest
from event_tables import read_tuples
from hypothesis import given
from hypothesis import strategies as st

from thinstream import InputError
from thinstream.formats import delimited, sources
from thinstream.formats.outputs import BadRowsFile
from thinstream.formats.schema import Schema

CLEAN = "src,dst,n\nSão Paulo,007,1.5\nNA,7,1200\nZürich,007,2\n"
ROWS = [("São Paulo", "007", 1.5), ("NA", "7", 1200), ("Zürich", "007", 2)]
WEIGHTED = Schema(("src", "dst"), weight="n")
NUMBERED = Schema(("1", "2"), weight="3")


@pytest.fixture
def read(tmp_path):
    def read(content, schema=WEIGHTED, bad=None, **options):
        path = tmp_path / "events.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_tuples([path], schema, bad, **options)

    return read


SAVED = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "two gzip members": gzip.compress(CLEAN[:25].encode()) + gzip.compress(CLEAN[25:].encode()),
    "bzip2": bz2.compress(CLEAN.encode(), 9),
    "small bzip2 blocks": bz2.compress(CLEAN.encode(), 1),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr crlf": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace("1.5", "1,5"),
    "thousands points": CLEAN.replace(",", ";").replace("1.5", "1,5").replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.encode("cp1252"),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
    "title": "Trips by src and dst\n\n" + CLEAN,
    "title as a spreadsheet saves it": "Trips,,\n,,\nexported,today,\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "commented header": "# made by hand\n# " + CLEAN + "# the end\n",
    "empty rows": "\n" + CLEAN.replace("\nNA", '\n\n,,\n   \n"","",""\nNA') + "\n,,\n",
    "header case and spaces": CLEAN.replace("src,dst,n", " SRC , Dst,N "),
    "space after separator": CLEAN.replace(",", ", ").replace("007", '"007"'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace("n,\n", "n\n", 1),
    "joined files": CLEAN.replace("\nNA", "\n\ufeffsrc,dst,n\nNA"),
    "aligned": 'src  dst n\n "São Paulo"  007\t1.5 \nNA   7  1200\nZürich 007 2\n',
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_gives_the_clean_rows(read, form):
    assert read(SAVED[form]) == ROWS


@pytest.mark.parametrize("label", ["Tië Fölé-Duçfâdä", "Rina 👩‍🎨 ✅", "a\0", "\x1b[32mZoë"])
def test_valid_utf8_is_never_taken_for_another_encoding(read, label):
    assert read(f"src,dst,n\n{label},José,1\n") == [(label, "José", 1)]


def test_the_first_accent_may_come_late(read, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 1000)
    content = "src,dst,n\n" + "ann,bob,1\n" * 500 + "Müller,Zürich,2\n"
    assert read(content.encode("cp1252"))[-1] == ("Müller", "Zürich", 2)


def test_encoding_can_be_given(read):
    assert read("src,dst,n\nŁódź,b,1\n".encode("cp1250"), encoding="cp1250") == [("Łódź", "b", 1)]
    with pytest.raises(InputError, match=r"line 2: not utf-8 text"):
        read(CLEAN.encode("cp1252"), encoding="utf-8")


@pytest.mark.parametrize(
    "content",
    ["1 2 3\n4 5 6\n", "# a graph\n# From\tTo\n1\t2\t3\r\n# more\n4\t5\t6\r\n", "1;2;3,0\n4;5;6,0"],
)
def test_without_a_header_columns_go_by_position(read, content):
    assert read(content, NUMBERED, header=False) == [("1", "2", 3), ("4", "5", 6)]


def test_a_hash_can_begin_a_label(read):
    assert read("#a,b,1\n#c,d,2\n", NUMBERED, header=False) == [("#a", "b", 1), ("#c", "d", 2)]


def test_numbers_can_name_columns_when_the_header_is_certain(read):
    assert read("3,2,1\n5,b,a\n", NUMBERED, header=True) == [("a", "b", 5)]


def test_a_point_is_decimal_where_nothing_suggests_a_comma(read):
    assert read("src\tdst\tn\na\tb\t1.234\n") == [("a", "b", 1.234)]


def test_a_later_row_settles_the_decimal_mark(read, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 1000)
    rows = read("src;dst;n\n" + "a;b;1.200\n" * 1000 + "a;b;0,5\n")
    assert [row[2] for row in rows] == [1200] * 1000 + [0.5]


@pytest.mark.parametrize(("decimal", "value"), [(",", 1.234), (".", 1234)])
def test_the_decimal_mark_can_be_given(read, decimal, value):
    assert read("src;dst;n\na;b;1,234\n", decimal=decimal) == [("a", "b", value)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("from,dst,n\na,b,1\n", "no column 'src'; its columns are from, dst, n$"),
        ("Title\n\nfrom;dst;n\na;b;1,5\n", "its columns are from, dst, n$"),
        ("src,dst,n,src\na,b,1,c\n", "2 columns named 'src'"),
        ("src,dst,n\na,b,1\n\na,b\n", "line 4: the row has 2 cells, not 3"),
        ("src,dst,n\na,b,1,2\n", "line 2: the row has 4 cells, not 3"),
        ('src,dst,n\n"a\nb",c,1\na,b,x\n', "line 4, column n: 'x' is not a finite number"),
        ("src,dst,n\na,b,inf\n", "line 2, column n: 'inf'"),
        ("src,dst,n\na, ,1\n", "line 2, column dst: the cell is empty"),
        ('src,dst,n\na,"b,1\nc,d,2\ne,"f,3\n', "line 2: a quote is never closed"),
        ("src;dst;n\na;b;2\na;b;1,234\n", "line 3, column n: .* give --decimal"),
        ("src;dst;n\na;b;1.234\n", "give --decimal"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged or truncated"),
        (b"PK\x03\x04", "damaged or truncated"),
        ("," * 20_000 + "src,dst,n\n", "more than 16,384 columns"),
        pytest.param("x|" * 20_000 + "src|dst|n\n", "more than 16,384 columns", id="bars"),
    ],
)
def test_a_fault_is_named(read, content, message):
    with pytest.raises(InputError, match=f"events.csv.*{message}"):
        read(content)


def test_positions_need_no_header_to_be_said(read):
    with pytest.raises(InputError, match="--no-header"):
        read("5,6,7\n1,2,3\n4,5,6\n", NUMBERED)
    with pytest.raises(InputError, match=r"no column '3'.*its columns are 1, 2$"):
        read("a,b\n", NUMBERED, header=False)


def test_two_likely_separators_are_not_guessed_between(read):
    for content in ("a,b;c\nd,e;f\n", "a b 1,5\nc d 2\n"):
        with pytest.raises(InputError, match="--separator"):
            read(content, Schema(("1", "2")), header=False)
    assert read("a,b;c\n", Schema(("1", "2")), header=False, separator=",") == [("a", "b;c")]


def test_an_endless_line_is_refused(read):
    with pytest.raises(InputError, match="line 2: it is over 4 MiB"):
        read("src,dst,n\n" + "x" * (7 << 20))


def test_bad_rows_are_set_aside_in_order_and_the_rest_kept(read):
    bad = []
    content = 'src,dst,n\na,b,x\na,b\na,"b,1\n5" disk,b,2\n,b,3\nc,d,4\n'
    assert read(content, bad=bad) == [('5" disk', "b", 2), ("c", "d", 4)]
    assert [(row.line, row.column, row.text) for row in bad] == [
        (2, "n", "a,b,x"),
        (3, None, "a,b"),
        (4, None, 'a,"b,1'),
        (6, "src", ",b,3"),
    ]


def test_a_bad_row_does_not_become_a_formula(read, tmp_path):
    bad = []
    read("src,dst,n\n=cmd(),b,x\n", bad=bad)
    with BadRowsFile(tmp_path / "bad.csv") as aside:
        aside.write(bad[0])
    (row,) = csv.DictReader((tmp_path / "bad.csv").read_text().splitlines())
    assert (row["line"], row["column"], row["text"]) == ("2", "n", "'=cmd(),b,x")


def test_files_may_differ_in_form(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN, encoding="utf-8")
    (tmp_path / "b.csv").write_text("")
    (tmp_path / "c.csv").write_text("N;dst;src\n0,5;y;x\n3;y;z\n")
    rows = read_tuples(sorted(tmp_path.iterdir()), WEIGHTED)
    assert rows == [*ROWS, ("x", "y", 0.5), ("z", "y", 3)]


labels = (
    st.text('ab"é,;\t \n#', min_size=1, max_size=6).map(str.strip).filter(lambda s: s.strip('"'))
)


@given(
    st.lists(
        st.tuples(labels, labels, st.sampled_from(["1", "2.5", "x"])), min_size=1, max_size=30
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(12, 200),
)
def test_any_cut_into_blocks_reads_what_csv_wrote(
    tmp_path_factory, rows, separator, ending, quoting, block
):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerow(["src", "dst", "n"])
    bad_lines = []
    for row in rows:
        bad_lines += [out.getvalue().count("\n") + 1] * (row[2] == "x")
        writer.writerow(row)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(out.getvalue().encode())
    bad = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "BLOCK_BYTES", block)
        patch.setattr(delimited, "SAMPLE_LINES", 8)
        assert read_tuples([path], WEIGHTED, bad) == [
            (a, b, float(n)) for a, b, n in rows if n != "x"
        ]
    assert [row.line for row in bad] == bad_lines


@given(st.text('a1,;"\n\r \t#\0é', max_size=60), st.booleans())
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, noise, header):
    path = tmp_path_factory.getbasetemp() / "noise.csv"
    path.write_bytes(("src,dst,n\n" * header + noise).encode())
    try:
        rows = read_tuples([path], WEIGHTED if header else NUMBERED, [], header=header)
    except InputError as error:
        assert "noise.csv" in str(error)
    else:
        assert all(src and dst for src, dst, _ in rows)
