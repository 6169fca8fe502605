import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest

from pyrometer.data import cells, tables
from pyrometer.data.columns import as_dates, as_ids, as_numbers, as_yes_no, column
from pyrometer.data.tables import read_table
from pyrometer.data.writing import write_table
from pyrometer.errors import InputError

CLEAN = """id,city,price,sold,day
007,Zürich,1200.5,yes,2024-01-25
7,None,-950,no,2024-02-01
12,NA,13000,yes,2024-03-02
"""
SPELLINGS = {
    "semicolons": "id;city;price;sold;day\n007;Zürich;1.200,5;JA;25.01.2024\n"
    "7;None;-950;nein;01.02.2024\n12;NA;13.000;ja;02.03.2024",
    "money": 'id,city,price,sold,day\n007,Zürich,"$1,200.50",TRUE,1/25/2024\n'
    '7,None,($950),FALSE,2/1/2024\n12,NA,"$13,000",TRUE,3/2/2024',
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Sales report,,,,\nExported,2024-05-01\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\r\n,,,,\r\n\r\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "header case": CLEAN.replace("id,city,price", " ID,City ,PRICE"),
}


def check_clean(table):
    assert as_ids(column(table, "id")).tolist() == ["007", "7", "12"]
    assert as_ids(column(table, "city")).tolist() == ["Zürich", "None", "NA"]
    assert as_numbers(column(table, "price")).tolist() == [1200.5, -950, 13000]
    assert as_yes_no(column(table, "sold")).tolist() == [1, 0, 1]
    assert as_dates(column(table, "day")).tolist() == [19747, 19754, 19784]
    assert table.shape == (3, 5)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(tmp_path, name):
    check_clean(read(tmp_path, SPELLINGS[name]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    check_clean(read(tmp_path, CLEAN, encoding))


def test_chinese_headers(tmp_path):
    assert read(tmp_path, "面积,价格,城市\n90,300,北京\n70,210,上海\n", "gbk")["城市"].tolist() == ["北京", "上海"]


@pytest.mark.parametrize(
    "name", ["t.csv", "t.tsv", "t.CSV.GZ", "t.csv.bz2", "t.csv.xz", "t.zip", "t.parquet", "t.xlsx"]
)
def test_written_tables_read_back(tmp_path, name):
    write_table(read(tmp_path, CLEAN), tmp_path / name)
    check_clean(read_table(str(tmp_path / name)))


def test_a_workbook_with_a_cover_sheet_and_numbers_typed_as_text(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
        pd.DataFrame({"Sales report": []}).to_excel(writer, sheet_name="cover", index=False)
        pd.DataFrame({"a": [0.125, -2.5], "b": ["1.200", "950,5"]}).to_excel(writer, sheet_name="data", index=False)
    assert read_table(tmp_path / "t.xlsx").to_dict("list") == {"a": [0.125, -2.5], "b": [1200, 950.5]}


def test_row_labels_are_no_column(tmp_path):
    assert read(tmp_path, ",a,b\n0,1,2\n1,3,4\n").columns.tolist() == ["a", "b"]


def test_a_word_beside_codes_stays_a_level(tmp_path):
    assert as_ids(read(tmp_path, "a,b\n1,1\nNone,2\n2,3\n").a).tolist() == ["1", "None", "2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("1,2\n3,4\n", "header"),
        ("a,a\n1,2\n", "more than one column called 'a'"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "line 4 has 2 cells"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4 has 3 cells"),
        ('a,b\n1,2\n3,"x\n4,y\n', "quotes"),
        ("a;b\n1,234;2\n5,678;3\n", "decimals or thousands"),
        ("a,b\n1,2\n3,4\nTotal,6\n", "totals"),
        ("id,a,b\n1,x,2\n2,y,4\n,Total,6\n", "totals"),
        ("a,b\n1,x\0y\n", "not text"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("name", ["t.gz", "t.zip", "t.xz", "t.bz2", "t.parquet", "t.xlsx"])
def test_damaged_and_absent_files(tmp_path, name):
    with pytest.raises(InputError, match="No such file"):
        read_table(tmp_path / name)
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        read_table(tmp_path / name)


def test_limits(tmp_path, monkeypatch):
    table = pd.DataFrame(np.ones((500, 4)), columns=list("abcd"))
    monkeypatch.setattr(cells, "MOST_CELLS", 1000)
    for name in ("t.csv", "t.parquet", "t.xlsx"):
        write_table(table, tmp_path / name)
        with pytest.raises(InputError, match="limit"):
            read_table(tmp_path / name)
    monkeypatch.setattr(tables, "MOST_BYTES", 10_000)
    (tmp_path / "t.gz").write_bytes(gzip.compress(b"a" * 20_000))
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet", "a" * 20_000)
    for name in ("t.gz", "t.xlsx"):
        with pytest.raises(InputError, match="unpacks to more"):
            read_table(tmp_path / name)


def test_formulas_are_written_as_text(tmp_path):
    table = pd.DataFrame({"=name": pd.Categorical(["=1+1", "@x", "ok"]), "x": [-1.5, 2, 3]})
    write_table(table, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == ["'=name,x", "'=1+1,-1.5", "'@x,2.0", "ok,3.0"]
    write_table(table, stream := io.StringIO())
    assert stream.getvalue() == (tmp_path / "t.csv").read_text()
    write_table(table, tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx")["=name"].tolist() == ["=1+1", "@x", "ok"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "t.parquet"
    path.write_text("old")
    with pytest.raises(InputError, match="Cannot write"):
        write_table(pd.DataFrame({"a": [1, "x"]}), path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_too_many_rows_for_excel(tmp_path):
    with pytest.raises(InputError, match="too many for Excel"):
        write_table(pd.DataFrame({"a": np.zeros(2**20)}), tmp_path / "t.xlsx")


def test_an_error_counts_rows_from_one_in_a_file_with_rs_labels(tmp_path):
    table = read(tmp_path, '"","price"\n"1",10\n"2",tbc\n"3",30\n')
    with pytest.raises(InputError, match="in row 2,"):
        as_numbers(table.price)
