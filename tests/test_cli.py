import gzip
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from jdimred.cli.commands import app
from tests.helpers import ROOT, data_file

IRIS = data_file("iris.csv").read_text()


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def lda_of(tmp_path):
    def lda(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return run("lda", path, "--label", "Species")

    return lda


def test_lda_of_iris_gives_the_textbook_figures():
    result = run("lda", "iris")
    assert result.exit_code == 0
    assert re.search(r"LD1 +32.19 +0.9912", result.output)
    assert "98.0% (147 of 150)" in result.output


def test_pca_sets_row_names_aside():
    output = run("pca", "usarrests", "--standardize", "-k", 2).output
    assert "Set aside, as row names or free text: State" in output
    assert re.search(r"PC1 +2.480 +0.6201", output)
    assert "PC3" not in output


def test_gda():
    assert "(149 of 150)" in run("gda", "iris").output


def test_text_columns_are_encoded():
    output = run("lda", data_file("tictactoe.csv"), "--label", "class").output
    assert "One-hot encoded" in output
    assert "(942 of 958)" in output


@pytest.mark.parametrize(
    "text",
    [
        IRIS.replace(",", ";").replace(".", ",").replace("l,", "l."),
        IRIS.replace(",", "\t"),
        IRIS.replace(",", ", "),
        "\ufeff" + IRIS.replace("\n", "\r\n"),
        "Iris, as measured\n\n" + IRIS,
        "Iris,,,,\n,,,,\n" + IRIS.replace("setosa\n", "setosa\n\n,,,,\n", 1),
    ],
    ids=["decimal-commas", "tabs", "spaces", "windows", "title", "padded-title-and-blanks"],
)
def test_a_file_as_people_save_it_gives_the_same_result(text, lda_of):
    assert lda_of(text).output == run("lda", "iris").output


def test_gzip(lda_of):
    assert lda_of(gzip.compress(IRIS.encode()), "iris.csv.gz").output == run("lda", "iris").output


def test_gaps_are_filled_and_reported(lda_of):
    output = lda_of(IRIS.replace("4.9,", "n/a,", 1).replace(",virginica", ",", 1)).output
    assert "Gaps filled with the mean: Sepal.Length" in output
    assert "for want of a label: 1 row(s)" in output
    assert "149 rows, 4 columns" in output


def test_a_total_and_a_footnote_are_not_observations(tmp_path):
    path = tmp_path / "arrests.csv"
    path.write_text(
        data_file("usarrests.csv").read_text() + "All,389.4,8538,3277,1061.6\nSource: FBI\n"
    )
    output = run("pca", path).output
    assert "total of the others: line 52" in output
    assert output.split("Axis")[1] == run("pca", "usarrests").output.split("Axis")[1]


def test_names_are_not_read_as_markup(lda_of):
    assert "[/red]:cat:" in lda_of(IRIS.replace("setosa", "[/red]:cat:")).output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (IRIS.replace("4.9,", "about 5,", 1), "Line 3, column 'Sepal.Length': 'about 5'"),
        (IRIS.replace("4.9,", "inf,", 1), "Line 3.*infinite"),
        (IRIS.replace("4.9,", "4,9,", 1), "Expected 5 fields in line 3"),
        ('a,Species\n"1,234",x\n"2,345",y\n', "thousands or decimals"),
        ("a,Species\n$5,x\n$6,y\n", "not a plain number"),
        (IRIS.replace("Species", "Kind"), "no column 'Species'.*Kind"),
        (IRIS.split("\n", 1)[1], "row of column names"),
        (IRIS.split("\n", 1)[0], "no rows"),
        (IRIS.encode("utf-16"), "not UTF-8"),
        (IRIS.replace("setosa", "Setosa", 1), "Line 2.*'Setosa' is another spelling"),
        ("", "no columns"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_gets_one_line(content, message, lda_of):
    result = lda_of(content)
    assert result.exit_code == 1
    assert re.fullmatch(f"Error: .*{message}.*\n", result.output)


def test_a_missing_file_or_label():
    assert "neither a file nor a bundled table" in run("pca", "nothing.csv").output
    assert "--label" in run("lda", "usarrests").output


def test_help_does_not_load_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jdimred", "--help"]
    done = subprocess.run(command, check=True, capture_output=True, text=True, cwd=ROOT)
    assert "lda" in done.stdout
    assert not re.search(r"\| +jax$", done.stderr, re.MULTILINE)
