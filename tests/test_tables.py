import csv
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jdimred.io import tables
from jdimred.io.tables import Choices, Options
from scripts import write_springleaf
from tests.helpers import data_file, frame

IRIS = data_file("iris.csv").read_text()
HEAD, BODY = IRIS.split("\n", 1)
FRAME = frame("iris")
GERMAN = HEAD.replace(",", ";") + "\n" + BODY.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        path = tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tables.read(path, Options(**options))

    return read


def is_iris(table, label="Species"):
    data = tables.prepare(table, Choices(label))
    same_labels = data.labels.tolist() == FRAME["Species"].tolist()
    return same_labels and np.array_equal(data.features, FRAME.iloc[:, :4])


def csv_of(**columns):
    return pd.DataFrame(columns).to_csv(index=False)


def workbook(**sheets):
    def write(path):
        book = openpyxl.Workbook(write_only=True)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(path)

    return write


ROWS = [list(FRAME), *FRAME.to_numpy().tolist()]
AS_SAVED = {
    "decimal-commas": GERMAN,
    "quoted-decimal-commas": FRAME.to_csv(index=False, decimal=","),
    "tabs-and-decimal-commas": GERMAN.replace(";", "\t"),
    "bars": IRIS.replace(",", "|"),
    "aligned": FRAME.to_string(index=False),
    "from-r": FRAME.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "from-pandas": FRAME.to_csv(),
    "padded": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "windows": "\ufeff" + IRIS.replace("\n", "\r\n"),
    "old-mac": IRIS.replace("\n", "\r"),
    "title": "Iris, as measured\n\n" + IRIS,
    "details": "Exported,2024-05-01,by,me\n" + "# note\n" * 40 + IRIS,
    "padded-title-and-blanks": "Iris,,,,\n,,,,\n"
    + IRIS.replace("setosa\n", "setosa\n \n,,,,\n", 1),
    "groups-and-units": f"Sepal,Sepal,Petal,Petal,\n{HEAD}\ncm,cm,cm,cm,\n{BODY}",
    "rule": f"{HEAD}\n-,-,-,-,\n{BODY}",
    "trailing-separator": f"{HEAD}\n" + BODY.replace("\n", ",\n"),
    "total-and-footnotes": IRIS + "876.5,458.6,563.7,179.9,\nSource: Anderson\nSee text,,,,\n",
    "header-in-capitals": f"{HEAD.upper()}\n{BODY}",
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_clean_table(form, read):
    assert is_iris(read(AS_SAVED[form]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("iris.tsv.gz", gzip.compress(IRIS.replace(",", "\t").encode())),
        ("iris.parquet", lambda path: FRAME.astype({"Species": "category"}).to_parquet(path)),
        ("iris.XLSX", workbook(Cover=[["Iris"]], Data=[["Title"], [], *ROWS])),
        ("text.xlsx", workbook(Data=list(csv.reader(io.StringIO(GERMAN), delimiter=";")))),
        ("iris.npz", lambda p: np.savez(p, x=FRAME.iloc[:, :4], Species=[*FRAME["Species"]])),
        ("iris.npy", lambda p: np.save(p, FRAME.to_records(False, {"Species": "U10"}))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_format(name, content, read):
    assert is_iris(read(content, name))


@pytest.mark.parametrize(
    ("content", "name", "message", "options"),
    [
        (IRIS.encode("utf-16"), "a.csv", "not utf-8.*--encoding", {"encoding": "utf-16"}),
        (workbook(A=ROWS[:9], B=ROWS), "a.xlsx", "--sheet.*'A', 'B'", {"sheet": "B"}),
        (IRIS.replace(",", "~"), "a.csv", "no column 'Species'", {"separator": "~"}),
        ("1,2,4,9,made\n" + IRIS, "a.csv", "Row 1 holds numbers.*--header", {"header": 2}),
    ],
    ids=["encoding", "sheet", "separator", "header"],
)
def test_an_option_settles_what_the_file_does_not(content, name, message, options, read):
    with pytest.raises(ValueError, match=message):
        is_iris(read(content, name))
    assert is_iris(read(content, name, **options))


def test_a_row_of_gaps_is_kept_and_a_heading_is_not(read):
    table = read("a,b,c\n1,5,3\nNA,NA,NA\n\nSecond day,,\n2,,\n7,1,1\n")
    assert table.rows.tolist() == [2, 3, 6, 7]
    assert table.steps == {"Left out, as titles or remarks": ["row 5"]}


@pytest.mark.exhaustive
def test_separators_inside_cells_and_very_wide_rows(read, rng):
    assert list(read(csv_of(a=[3, 1, 4] * 9, tags="x|y;z", b=0.5)).columns) == ["a", "tags", "b"]
    wide = pd.DataFrame(rng.random((3, 8000))).add_prefix("g; ")
    assert np.array_equal(tables.prepare(read(wide.to_csv(index=False))).features, wide)


def test_a_first_row_of_data_is_never_taken_for_names(read):
    for text in (BODY, "x,o,b\no,x,x\nx,b,b\nb,o,x\n"):
        with pytest.raises(ValueError, match="--header 0"):
            read(text)
    assert is_iris(read(BODY, header=0), "x4")
    years = read("name,2019,2020,2021\na,5,3,8\nb,1,7,2\nc,4,4,0\n")
    assert list(tables.prepare(years).features) == ["2019", "2020", "2021"]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('a,b\n"1,234",0.5\n"2,345,678",1.5\n', [1234, 2345678]),
        ("a;b\n1.234;0,5\n987;1,5\n", [1234, 987]),
        ("a;b\n1\u00a0234,5;1\n\u22122;3\n", [1234.5, -2]),
        ("a\tb\n" + "7\t1\n" * 300 + "2,5\t3\n", [7] * 300 + [2.5]),
    ],
    ids=["thousands", "dots-for-thousands", "spaces-and-minus", "late-comma"],
)
def test_the_rest_of_the_file_shows_what_a_mark_means(text, values, read):
    assert tables.prepare(read(text)).features["a"].tolist() == values


@pytest.mark.parametrize("text", ['a,b\n"1,234",7\n"2,345",9\n', "a;b\n1.234;7\n2.345;9\n"])
def test_a_mark_that_could_mean_either_is_asked_about(text, read):
    with pytest.raises(ValueError, match=r"Row 2, column 'a': '1.234' may be thousands.*--decimal"):
        tables.prepare(read(text))
    both = {tables.prepare(read(text, decimal=mark)).features["a"][0] for mark in ".,"}
    assert both == {1.234, 1234}


BAD = {
    "Row 2, column 'Sepal.Length': 'about 5' is not a": IRIS.replace("5.1,", "about 5,", 1),
    "Row 6, column 'Sepal.Length': '#DIV/0!'": "Title\n\n" + IRIS.replace("4.9,", "\n#DIV/0!,", 1),
    "Row 3.*infinite": IRIS.replace("4.9,", "inf,", 1),
    "Row 3 has 6 cell": IRIS.replace("4.9,", "4,9,", 1),
    "Row 151 has 3 cell": IRIS[:-16],
    "Row 2 opens a quotation mark": IRIS.replace("setosa", '"setosa', 1),
    r"'\$5' is not a plain number": "a,Species\n$5,x\n$6,y\n",
    "'<LOD' is not a plain": csv_of(a=["<LOD"] * 9 + [1, 2, 3, 4], Species=["x"] * 13),
    "no column 'Species'.*Kind": IRIS.replace("Species", "Kind"),
    "Row 2.*'Setosa' looks like another spelling of 'setosa'": IRIS.replace("setosa", "Setosa", 1),
    "no rows": HEAD,
    "is empty": "\n",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_its_cause(message, read):
    with pytest.raises(ValueError, match=message):
        tables.prepare(read(BAD[message]), Choices("Species"))


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.npz", "a.npy", "a.csv.gz"])
def test_a_file_that_is_not_what_its_name_says(name, read):
    with pytest.raises(ValueError, match="damaged, or is not what its name says"):
        read(IRIS, name)


@pytest.mark.parametrize("gap", ["", "NA", "n/a", " N/A ", "#N/A", "NaN", "null", "?", "-", "None"])
def test_a_gap_is_filled_with_the_mean_of_the_others(gap, read):
    data = tables.prepare(read(f"a,b\n1,5\n{gap},7\n4,6\n"))
    assert data.features["a"].tolist() == [1, 2.5, 4]
    assert data.steps == {"Missing values filled with the mean": ["a (1)"]}


def test_columns_that_are_not_measurements_are_set_aside(read, rng):
    days = pd.date_range("2020-01-01", periods=4).repeat(20)
    text = csv_of(
        name=[f"person {at}" for at in range(80)],
        subjectID=rng.integers(9, size=80),
        day=days.strftime("%d.%m.%Y"),
        coded=days.strftime("%Y%m%d"),
        remark=[f"{at // 2} " + "word " * 20 for at in range(80)],
        nothing=np.nan,
        NO=rng.integers(9, size=80),
        acid=rng.integers(9, size=80),
        site=rng.integers(3, size=80),
    )
    data = tables.prepare(read(text))
    assert list(data.features) == ["NO", "acid", "site"]
    assert data.row_names[3] == "person 3"
    assert data.steps == {
        "Set aside, as names or IDs": ["name", "subjectID"],
        "Set aside, as dates": ["day", "coded"],
        "Set aside, as free text": ["remark"],
        "Set aside, as empty": ["nothing"],
    }
    told = tables.prepare(
        read(text), Choices(drop=["NO", "acid"], text=["site"], numbers=["subjectID"])
    )
    assert list(told.features) == ["subjectID", "site=0", "site=1", "site=2"]


def test_levels_are_one_hot_encoded_and_remembered(read):
    old = csv_of(
        side=["left"] * 5 + ["LEFT"] + ["right"] * 2,
        kind=[*"aaabb", "", "", "odd"],
        size=[3, 1, 2, 2, 2, 2, 2, 2],
    )
    data = tables.prepare(read(old))
    kinds = ["kind=(missing)", "kind=a", "kind=b", "kind=(other)"]
    assert list(data.features) == ["side=left", "side=right", *kinds, "size"]
    assert data.features.sum().tolist() == [6, 2, 2, 3, 2, 1, 16]
    new = csv_of(Size=[None, 7], extra=1, kind=["new", "b"], side=["middle", "Right"])
    again = tables.prepare_like(read(new), data.preparation).features
    assert again.to_numpy().tolist() == [[0.75, 0.25, 0, 0, 0, 1, 2], [0, 1, 0, 0, 1, 0, 7]]
    with pytest.raises(ValueError, match="no column 'size'"):
        tables.prepare_like(read(old.replace("size", "weight")), data.preparation)


def test_case_that_carries_meaning_is_kept(read):
    data = tables.prepare(read(csv_of(genes=["AaBb", "aabb", "AABB"] * 2, size=[3, 1] * 3)))
    assert list(data.features) == ["genes=AABB", "genes=AaBb", "genes=aabb", "size"]


def test_a_file_of_springleafs_form(tmp_path):
    path = write_springleaf.write(tmp_path / "train.csv", 4000, 240)
    data = tables.prepare(tables.read(path), Choices("target"))
    original = pd.read_csv(path, low_memory=False)
    numbers = original.select_dtypes("number").dropna(axis=1, how="all").iloc[:, 1:-1]
    np.testing.assert_allclose(data.features[numbers.columns], numbers.fillna(numbers.mean()))
    assert data.labels.tolist() == original["target"].tolist()
    assert data.row_names.tolist() == original["ID"].astype(str).tolist()
    assert len(data.steps["Set aside, as dates"]) == 16
    cities = original.select_dtypes(exclude="number").columns[0]
    assert original[cities].nunique() > 1000
    assert data.features.filter(like=f"{cities}=").shape[1] == 31


def test_written_text_cannot_run_as_a_formula(tmp_path):
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " \t=1", 'a,"b"', "-1"]
    tables.write_csv(tmp_path / "out.csv", [("=x", cells), ("=x", -np.arange(7) / 3)])
    rows = list(csv.reader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert rows[0] == ["'=x", "'=x (2)"]
    assert [row[0] for row in rows[1:]] == [f"'{cell}" for cell in cells[:5]] + cells[5:]
    assert float(rows[2][1]) == -1 / 3
