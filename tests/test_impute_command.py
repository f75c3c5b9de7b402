import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

import latentry as lt
from latentry.cli import main
from latentry.data import files, grids, reading, writing
from latentry.data.reading import TableFile


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def survey():
    rng = np.random.default_rng(0)
    trait = rng.standard_normal(60)
    frame = pd.DataFrame(
        {
            "id": [f"{i:03}" for i in range(60)],
            "note": ["=1+1", "a; b", 'say "hi"', "#N/A"] * 15,
            "score": (trait + 0.3 * rng.standard_normal(60)).round(2),
            "income": np.exp(trait).round(2),
            "rating": np.clip(np.round(3 + trait), 1, 5),
        }
    )
    frame.loc[[3, 9], "score"] = frame.loc[[4, 9], "rating"] = np.nan
    frame.to_csv("in.csv", index=False)
    return frame


def impute(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["impute", *arguments])
    return stop.value.code


def rewritten(tmp_path, text, **options):
    """The file with every gap set to 2.5."""
    (tmp_path / "in.csv").write_bytes(text.encode(options.get("encoding", "utf-8")))
    source = TableFile("in.csv", **options)
    writing.write_filled(source, "out.csv", [(b, b.fillna(2.5)) for b in source.blocks()])
    return (tmp_path / "out.csv").read_bytes().decode(options.get("encoding", "utf-8"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_the_gaps_change(tmp_path, encoding):
    text = (
        'Títle\r\n\r\nid;"note";a;b\r\n"007";"x;\r\n""y""";{};1,50\r\n\r\n'
        ";;{};{}\r\n008; NA ;007;{}\r\n009;z; 1e1 ;+3\r\n;;;\r\nSource: us"
    )
    text = "\ufeff" * (encoding == "utf-8") + text
    filled = rewritten(tmp_path, text.format("NA", "", "", '"n/a"'), encoding=encoding)
    assert filled == text.format(*["2,5"] * 4)


def test_a_fill_is_spelt_like_its_column(tmp_path):
    assert rewritten(tmp_path, "a,b\n$1.5,4%\n,\n$3\n") == "a,b\n$1.5,4%\n$2.5,2.5%\n$3,2.5%\n"
    assert rewritten(tmp_path, 'a,b\n"1,5",\n2,3\n') == 'a,b\n"1,5","2,5"\n2,3\n'


def test_the_command_writes_fills_intervals_and_copies(survey, capsys):
    assert impute("in.csv", "-o", "out.csv", "-m", "3", "--interval", "0.8", "--json") == 0
    printed = capsys.readouterr()
    reply = json.loads(printed.out)
    assert reply["filled"] == 4
    assert reply["not_modelled"] == {"id": "identifier", "note": "text"}
    assert "id (identifier), note (text)" in printed.err
    X = lt.read_table("in.csv")
    imputer = lt.Imputer().fit(X)
    expected = [imputer.impute(X), *imputer.impute_interval(X, 0.8), *imputer.impute_multiple(X, 3)]
    assert reply["files"] == [f"out{t}.csv" for t in ("", "_lower", "_upper", "_01", "_02", "_03")]
    typed = pd.read_csv("in.csv", dtype=str, keep_default_na=False)
    for name, values in zip(reply["files"], expected, strict=True):
        np.testing.assert_allclose(lt.read_table(name), values, rtol=1e-5)
        again = pd.read_csv(name, dtype=str, keep_default_na=False)
        assert ((again == typed) | (typed == "")).all(axis=None)


def test_bounds_and_diagnosis(survey, capsys):
    assert impute("in.csv", "-o", "out.csv", "--bounds", "score=7:", "--diagnose") == 0
    assert lt.read_table("out.csv").score[[3, 9]].tolist() == [7, 7]
    assert "intervals cover" in capsys.readouterr().out


def test_text_never_becomes_a_formula(survey):
    survey.rename(columns={"note": "=HEAD"}).to_csv("in.csv", index=False)
    assert impute("in.csv", "-o", "out.xlsx") == 0
    book = openpyxl.load_workbook("out.xlsx")
    book.active["C2"] = None
    book.create_sheet("Other")["A1"] = "=1+2"
    book.save("second.xlsx")
    assert impute("second.xlsx", "-o", "third.xlsx") == 0
    for name in ("out.xlsx", "third.xlsx"):
        sheet = openpyxl.load_workbook(name).active
        assert {cell.data_type for cell in sheet["A"] + sheet["B"]} == {"s"}
        assert [sheet[place].value for place in ("A9", "B1", "B2")] == ["007", "=HEAD", "=1+1"]
        assert {cell.data_type for cell in sheet["C"][1:]} == {"n"}
        assert lt.read_table(name).notna().all(axis=None)
    assert openpyxl.load_workbook("third.xlsx")["Other"]["A1"].data_type == "f"


def test_parquet_keeps_its_types_and_index(survey):
    frame = survey.astype({"rating": "Int64"}).assign(age=np.arange(60) % 7 + 20).set_index("id")
    frame.to_parquet("in.parquet")
    assert impute("in.parquet", "-o", "out.parquet") == impute("in.parquet", "-o", "out.tsv") == 0
    filled = pd.read_parquet("out.parquet")
    whole = ["note", "income", "age"]
    pd.testing.assert_frame_equal(filled[whole], frame[whole])
    assert filled.notna().all(axis=None)
    np.testing.assert_allclose(pd.read_csv("out.tsv", sep="\t").rating, filled.rating, rtol=1e-5)


def test_a_large_file_is_streamed(survey, monkeypatch):
    pd.concat([survey] * 3).to_csv("in.csv", index=False)
    assert impute("in.csv", "-o", "whole.csv") == 0
    for module, name in [
        (files, "STREAM_BYTES"),
        (reading, "STREAM_BYTES"),
        (grids, "BLOCK_BYTES"),
    ]:
        monkeypatch.setattr(module, name, 1000)
    monkeypatch.setattr(grids, "BLOCK_ROWS", 10)
    for name in ("out.csv", "out.parquet"):
        assert impute("in.csv", "-o", name) == 0
        np.testing.assert_allclose(lt.read_table(name), lt.read_table("whole.csv"), rtol=1e-4)


def test_a_large_file_is_fitted_on_a_sample_and_never_held_whole(monkeypatch):
    rng = np.random.default_rng(0)
    truth = pd.DataFrame(rng.normal(size=(4000, 1)) + 0.3 * rng.normal(size=(4000, 3)))
    given = truth.add_prefix("x").round(3).assign(rare=np.nan)
    given.loc[::4, "x0"], given.loc[3990:, "rare"] = np.nan, rng.normal(size=10)
    given.to_csv("in.csv", index=False)
    for module, name in [
        (files, "STREAM_BYTES"),
        (reading, "STREAM_BYTES"),
        (grids, "BLOCK_BYTES"),
    ]:
        monkeypatch.setattr(module, name, 20_000)
    monkeypatch.setattr("latentry.cli.impute.SAMPLE_CELLS", 4000)
    monkeypatch.setattr(TableFile, "frame", None)
    assert impute("in.csv", "-o", "out.csv", "-m", "2") == 0
    sd = np.sqrt(0.09 + 1 / (1 + 2 / 0.09))  # of x0, given x1 and x2
    for name, expected in [("out", sd), ("out_01", sd * 2**0.5), ("out_02", sd * 2**0.5)]:
        filled = pd.read_csv(f"{name}.csv")
        assert filled.notna().all(axis=None)
        assert (filled.x0 - truth[0])[::4].std() == pytest.approx(expected, rel=0.1)


def test_captions_pass_through_and_an_empty_row_is_named(survey, tmp_path, capsys):
    lines = (tmp_path / "in.csv").read_text().splitlines()
    lines[1:1], lines[6:6] = [",,points,EUR,stars"], [",,,,"]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    assert impute("in.csv", "-o", "out.csv") == 0
    assert (tmp_path / "out.csv").read_text().splitlines()[:4] == lines[:4]
    printed = capsys.readouterr().err
    assert "line 2 is taken for units" in printed
    assert "line 7 (data row 5) has nothing observed" in printed


def test_the_input_is_not_overwritten_by_accident(survey, tmp_path, capsys):
    before = (tmp_path / "in.csv").read_bytes()
    (tmp_path / "link.csv").symlink_to("in.csv")
    (tmp_path / "a_01.csv").hardlink_to("in.csv")
    for arguments in (["./in.csv"], ["link.csv"], ["a.csv", "-m", "2", "--overwrite-input"]):
        assert impute("in.csv", "-o", *arguments) == 2
        assert "is the input" in capsys.readouterr().err
    assert (tmp_path / "in.csv").read_bytes() == before
    assert impute("in.csv", "-o", "in.csv", "-m", "2", "--overwrite-input") == 0
    assert lt.read_table("in.csv").notna().all(axis=None)
    assert not lt.read_table("in_01.csv").equals(lt.read_table("in_02.csv"))


def test_a_failed_run_leaves_no_file(survey, tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("the disk is full")

    (tmp_path / "out.csv").write_text("older")
    monkeypatch.setattr(lt.Imputer, "samplers", fail)
    assert impute("in.csv", "-o", "out.csv", "--interval", "0.9", "-m", "2") == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]
    assert (tmp_path / "out.csv").read_text() == "older"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "no/out.csv"], "does not exist"),
        (["-o", "out.csv", "--scheduler", "unused"], "omit --scheduler"),
        (["-o", "out.xls"], "not supported"),
        (["-o", "out.csv", "--interval", "90"], "between 0 and 1"),
        (["-o", "out.csv", "--bounds", "score"], "COLUMN=LOW:HIGH"),
        (["-o", "out.csv", "--bounds", "height=1:2"], "'height'"),
        (["-o", "out.csv", "--columns", "note,score"], "column 'note': '=1+1'"),
    ],
)
def test_bad_options_are_one_line(survey, capsys, arguments, message):
    assert impute("in.csv", *arguments) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
