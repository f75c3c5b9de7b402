import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentry as lt
from latentry.data import grids, reading
from latentry.data.reading import TableFile

NAN = np.nan
CLEAN = pd.DataFrame({"a": [1.5, NAN, 3.0], "b": [-2.0, 1250.25, NAN]})


@pytest.fixture
def read(tmp_path):
    def read(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return lt.read_table(tmp_path / name, **options)

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    """A file of a few kilobytes then takes the route of a large one."""
    for module in (grids, reading):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(grids, "BLOCK_ROWS", 10)
    monkeypatch.setattr(reading, "STREAM_BYTES", 2000)


FORMS = {
    "clean": "a,b\n1.5,-2\n,1250.25\n3,\n",
    "tabs": "a\tb\n1.5\t-2\n\t1250.25\n3\t\n",
    "semicolons": "a;b\n1,5;-2\n;1250,25\n3;\n",
    "semicolons and points": "a;b\n1.5;-2\n;1250.25\n3;\n",
    "quoted decimal commas": 'a,b\n"1,5",-2\n,"1250,25"\n3,\n',
    "bom and crlf": "\ufeffa,b\r\n1.5,-2\r\n,1250.25\r\n3,\r\n",
    "cr": "a,b\r1.5,-2\r,1250.25\r3,",
    "words for gaps": "a,b\n1.5,-2\nNA,1250.25\n3,n/a\n",
    "spaces": "a , b\n 1.5 , -2\n , 1250.25\n3, NA\n",
    "blank lines": "\na,b\n\n1.5,-2\n  \n,1250.25\n3,\n\n",
    "title": "Survey of 2024\n\na,b\n1.5,-2\n,1250.25\n3,\n",
    "padded title": "Survey, wave 2;\n;\na;b\n1,5;-2\n;1250,25\n3;\n;\n;\n",
    "title of two lines": '"Survey\nof 2024",\na,b\n1.5,-2\n,1250.25\n3,\n',
    "excel's hint": "sep=;\na;b\n1,5;-2\n;1250,25\n3;\n",
    "unnamed index": ",a,b\n0,1.5,-2\n1,,1250.25\n2,3,\n",
    "pandas index": "Unnamed: 0,a,b\n4,1.5,-2\n7,,1250.25\n9,3,\n",
    "r's row names": '"a" "b"\n"1" 1.5 -2\n"2" NA 1250.25\n"3" 3 NA\n',
    "closing separators": "a,b,\n1.5,-2,\n,1250.25,\n3,,\n",
    "short rows": "a,b\n1.5,-2\n,1250.25\n3\n",
    "footer": "a,b\n1.5,-2\n,1250.25\n3,\n\nSource: the 2024 wave\n",
    "thousands": 'a,b\n1.5,\u22122\n,"1,250.25"\n3,\n',
    "german thousands": "a;b\n1,5;-2\n;1.250,25\n3;\n",
    "trailing minus": "a,b\n1.5,2-\n,1250.25\n3,\n",
    "units": 'a,b\n1.5%,($2)\n,"$1,250.25"\n3%,\n',
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_table(read, form):
    pd.testing.assert_frame_equal(read(FORMS[form]), CLEAN)


@pytest.mark.parametrize("rows", ["kg,cm", "-,-", '"How much\nis it?",Why?\n{a},{b}'])
def test_units_and_questions_below_the_names_are_no_data(read, rows):
    with pytest.warns(lt.DataWarning, match="is taken for units or captions"):
        pd.testing.assert_frame_equal(read(FORMS["clean"].replace("\n", f"\n{rows}\n", 1)), CLEAN)


def test_a_first_row_of_gaps_or_with_one_word_is_no_caption(read):
    assert read("a,b\n-,-\n1.5,-\n2,3\n").shape == (3, 2)
    with pytest.raises(ValueError, match="column 'a': 'oops'"):
        read("a,b\noops,\n1.5,4\n2,3\n")


def test_a_sheet_may_mix_numbers_with_decimal_commas_in_text(tmp_path):
    path = tmp_path / "mixed.xlsx"
    pd.DataFrame({"a": ["1,5", "2,5", 1.234], "b": [3.125, "4,5", 5]}).to_excel(path, index=False)
    for options in ({}, {"decimal": ","}):
        assert lt.read_table(path, **options).values.tolist() == [
            [1.5, 3.125],
            [2.5, 4.5],
            [1.234, 5],
        ]


def test_a_row_of_separators_is_a_row_with_nothing_observed(read):
    np.testing.assert_array_equal(read("a,b\n1,2\n,\n3,4\n,\n"), [[1, 2], [NAN, NAN], [3, 4]])
    assert len(read("a,b\n1,2\n3,4\nNA,NA\n")) == 3
    assert len(read("name,a\nAnn,1\nBob,2\nCy,\n")) == 3


def test_identifiers_dates_and_text_are_listed(read):
    frame = read(
        "userId,zone,when,note,age,month\n"
        "17,007,2024-01-05,fine,31,01\n17,120,5/2/2024,,45,02\n4,033,,=1+1,28,11\n"
    )
    assert list(frame) == ["age", "month"]
    reasons = {"userId": "identifier", "zone": "identifier", "when": "date", "note": "text"}
    assert frame.attrs["not_modelled"] == reasons


def test_a_counter_is_an_identifier_unless_it_is_chosen(read):
    text = "n,x\n" + "".join(f"{i + 1},{i % 3}\n" for i in range(30))
    assert list(read(text)) == ["x"]
    assert list(read(text, columns=["n"])) == ["n"]
    with pytest.raises(ValueError, match=r"no column 'y'.*'n', 'x'"):
        read(text, columns=["y"])


@pytest.mark.parametrize("value", ["twelve", "inf", "#DIV/0!", "12 kg", "2,5", "4%"])
def test_a_stray_cell_is_named(read, value):
    with pytest.raises(ValueError, match=r"line 6 \(data row 3\), column 'b'") as error:
        read(f'Title\na,b\n1,2.5\n\n2,3.5\n3,"{value}"\n4,1.5\n')
    assert repr(value) in str(error.value)


def test_missing_codes_match_as_numbers_and_as_words(read):
    frame = read("a;b\n-99;1,5\n2;-99,0\n3;refused\n", missing=[-99, "refused"])
    np.testing.assert_array_equal(frame, [[NAN, 1.5], [2, NAN], [3, NAN]])


def test_an_ambiguous_mark_is_refused_until_it_is_given(read):
    text = "a\tb\n1,234\t5\n2,500\t6\n"
    with pytest.raises(ValueError, match=r"'1,234'.*--decimal"):
        read(text)
    assert read(text, decimal=",").a.tolist() == [1.234, 2.5]
    assert read(text, decimal=".").a.tolist() == [1234, 2500]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(read, encoding):
    text = "größe,b\n1,2\n3,4\n".encode(encoding)
    with pytest.raises(ValueError, match="--encoding"):
        read(text)
    assert read(text, encoding=encoding).to_dict("list") == {"größe": [1, 3], "b": [2, 4]}


def test_headers_of_numbers_and_none(read):
    assert list(read("0,1,2\n1.5,2,3\n4,5,6\n")) == ["0", "1", "2"]
    assert list(read("country,2001,2002\nPeru,1,2\nChad,3,4\n")) == ["2001", "2002"]
    with pytest.warns(lt.DataWarning, match="without a header"):
        assert read("1.5,2\n3,4\n").shape == (2, 2)
    assert list(read("7,2\n3,4\n", header=1)) == ["7", "2"]
    assert list(read("x,x,x.1\n1,2,3\n")) == ["x", "x.2", "x.1"]
    assert read("x\n1,5\n2,5\n").x.tolist() == [1.5, 2.5]


def test_a_row_of_totals_is_not_an_observation(read):
    with pytest.warns(lt.DataWarning, match="Total"):
        assert read("who,a\nAnn,1\nBob,2\nTotal,3\n").a.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table"),
        ("a,b\n", "no rows"),
        ("a,b\nx,y\nz,w\n", "no numeric columns"),
        ("a,b\n1,2\n1,2,3\n4,5\n", "line 3 .* has 3 cells"),
        ('a,b\n1,"x\n2,y\n3,z\n', "line 2: a quotation mark"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_other_formats(read, tmp_path):
    pd.testing.assert_frame_equal(read(gzip.compress(FORMS["title"].encode()), "t.csv.gz"), CLEAN)
    typed = CLEAN.assign(day=pd.date_range("2024-01-01", periods=3), who=list("xyz"))
    typed.set_axis(pd.Index([5, 9, 2], name="k")).to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["a cover sheet"]}).to_excel(book, sheet_name="Cover", index=False)
        typed.to_excel(book, sheet_name="Data", startrow=2, startcol=1)
        book.sheets["Data"]["A1"] = "A title"
    for name in ("t.parquet", "t.xlsx"):
        frame = lt.read_table(tmp_path / name)
        pd.testing.assert_frame_equal(frame, CLEAN)
        assert frame.attrs["not_modelled"]["day"] == "date"
    with pytest.raises(ValueError, match="'Cover', 'Data'"):
        lt.read_table(tmp_path / "t.xlsx", sheet="Other")
    for name in ("bad.xlsx", "bad.parquet", "old.xls"):
        with pytest.raises(ValueError, match=r"not a readable|not supported"):
            read("a,b\n1,2\n", name)


def test_a_formula_with_no_saved_value_is_not_taken_for_a_gap(tmp_path):
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, 2], [3, "=A3*2"], [5, 6]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match=r"row 3, column 'b': '=A3\*2'"):
        lt.read_table(tmp_path / "t.xlsx")


def test_size_limits(read, tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD100000"] = "a", 1
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(ValueError, match="spans more than"):
        lt.read_table(tmp_path / "far.xlsx")
    monkeypatch.setattr(reading, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="too large"):
        read(FORMS["clean"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["", ";;\n" * 900, "\nNotes\n", "zed;1 000,5\n", "zed;NA;NA\n"])
def test_large_files_and_streams_agree_with_small_ones(tmp_path, request, stream, ending):
    rows = "".join(f"r{i};{i},5;{'' if i % 7 else i}\n" for i in range(600))
    (path := tmp_path / "t.csv").write_text("Title\nwho;a;b\n" + rows + ending)
    expected = lt.read_table(path)
    assert len(expected) == 600 + ending.startswith("zed")
    request.getfixturevalue("small_blocks")
    table = TableFile(path, stream=stream)
    pd.testing.assert_frame_equal(table.frame(), expected)
    assert (len(list(table.blocks())) > 1) == stream


@pytest.mark.parametrize("stream", [False, True])
def test_a_late_stray_word_in_a_large_file_is_placed(tmp_path, small_blocks, stream):
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1.5,2\n" * 900 + "3,oops\n" + "1.5,2\n")
    with pytest.raises(ValueError, match=r"line 902 .* 'oops'"):
        TableFile(path, stream=stream).frame()


@given(
    st.lists(st.tuples(st.floats(allow_infinity=False), st.floats(-1, 1)), min_size=1, max_size=9),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("|", ".")]),
    st.booleans(),
)
def test_whatever_pandas_writes_reads_back_exactly(tmp_path_factory, rows, marks, index):
    frame = pd.DataFrame([*rows, (0.5, 0.25)], columns=["x", "y"])
    path = tmp_path_factory.mktemp("written") / "t.csv"
    frame.to_csv(path, sep=marks[0], decimal=marks[1], index=index)
    pd.testing.assert_frame_equal(lt.read_table(path), frame, check_exact=True)
