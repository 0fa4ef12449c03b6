"""Surveys, and files other than plain tables."""

import numpy as np
import pandas as pd
import pytest
from scipy import io, sparse
from sklearn.datasets import dump_svmlight_file

from jdimred.io import tables
from tests.helpers import close

RANDOM = np.random.default_rng(0)
ANSWERS = pd.DataFrame(RANDOM.integers(1, 6, (24, 4)), columns=["Q1", "Q2", "Q3", "Q4"])
X = RANDOM.standard_normal((20, 4)).round(2)
AGREE = "Strongly disagree,disagree,Neither agree nor disagree,AGREE,Agree strongly"


@pytest.fixture
def prepared(tmp_path):
    def prepare(content, name="table.csv", choices=None, **options):
        path = tmp_path / name
        path.write_text(content) if isinstance(content, str) else content(path)
        return tables.prepare(tables.read(path, tables.Options(**options)), choices)

    return prepare


def in_words(scale):
    return ANSWERS.map(lambda rank: scale.split(",")[rank - 1])


def lines(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    "scale",
    [
        AGREE,
        "Never,Rarely,Sometimes,Often,Always",
        "Very dissatisfied,Somewhat dissatisfied,Neutral,Somewhat satisfied,Very satisfied",
        "1 - Strongly disagree,2,3,4,5 - Strongly agree",
        "1,2,3,4,5",
    ],
)
@pytest.mark.parametrize("n_headers", [1, 3])
def test_a_survey_export_gives_its_numbers(scale, n_headers, prepared):
    table = in_words(scale).assign(site=["north", "south"] * 12, Progress=[100, 50] * 12)
    further = [[f"About {name}" for name in table], [f"{{ImportId:{name}}}" for name in table]]
    text = lines([table.columns, *further[: n_headers - 1], *table.to_numpy()])
    data = prepared(text, choices=tables.Choices(for_correlations=True))
    pd.testing.assert_frame_equal(data.features, ANSWERS.astype(float))


def test_further_headers_above_words_alone(prepared):
    text = lines([ANSWERS.columns, "abcd", *in_words(AGREE).to_numpy()])
    close(prepared(text).features, ANSWERS)


def test_own_levels_refusals_and_slips(prepared, tmp_path):
    table, choices = (
        in_words("e,d,c,b,a"),
        tables.Choices(levels=["e,d,c,b,a"], for_correlations=True),
    )
    table.iloc[3, 1] = "Don't know"
    data = prepared(table.to_csv(index=False), choices=choices)
    close(data.features, ANSWERS.mask(table == "Don't know"))
    close(
        tables.prepare_like(tables.read(tmp_path / "table.csv"), data.preparation).features,
        data.features,
    )
    table.iloc[3, 1] = "f"
    with pytest.raises(ValueError, match="Row 5, column 'Q2': 'f' is not on this column's scale"):
        prepared(table.to_csv(index=False), choices=choices)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pandas.csv", pd.DataFrame(X).to_csv()),
        ("notes.csv", "% By: Smith, Jones, Lee, and Wu\na,b,c,d\n" + lines(X)),
        ("numpy.csv", "# a,b,c,d\n" + lines(X)),
        ("ragged.txt", "a\tb\tc\td\n" + lines(X[:9], "\t") + lines(X[9:], "\t\t ")),
        (
            "notes.arff",
            "% A, B, C, D\n@relation t\n"
            + lines([["@attribute", own, "real"] for own in "abcd"], " ")
            + "@data\n"
            + lines(X),
        ),
        ("a1a", lambda path: dump_svmlight_file(X, np.arange(20) % 2, str(path), zero_based=False)),
        ("table.mtx", lambda path: io.mmwrite(path, sparse.coo_array(X))),
        ("table.npz", lambda path: sparse.save_npz(path, sparse.csr_array(X))),
        (
            "table.sav",
            lambda path: pytest.importorskip("pyreadstat").write_sav(
                pd.DataFrame(X, columns=[*"abcd"]), path
            ),
        ),
        ("table.h5ad", lambda path: pytest.importorskip("anndata").AnnData(X).write_h5ad(path)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_each_form_gives_the_table(name, content, prepared):
    close(prepared(content, name).features, X)


def test_samples_in_columns(prepared):
    data = prepared(pd.DataFrame(X.T, [*"abcd"]).add_prefix("s").to_csv(), transpose=True)
    close(data.features[[*"abcd"]], X)
    assert data.row_names[19] == "s19"


def test_a_large_sparse_file_stays_sparse(prepared):
    matrix = sparse.eye_array(20_000, 100, format="csr")
    data = prepared(
        lambda path: sparse.save_npz(path, matrix), "a.npz", tables.Choices(sparse=True)
    )
    assert not (data.features.sparse.to_coo() - matrix).count_nonzero()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("answers.csv", "2,3,4\n" + lines(ANSWERS.to_numpy()[:, :3]), "--header 0"),
        ("notes.csv", "% By: Smith, Jones, Lee, and Wu\n" + lines(X), "--header 0"),
        ("table.mat", "", "MATLAB"),
        ("table.dat", lambda path: path.write_bytes(bytes(range(256))), "binary file"),
    ],
    ids=["answers", "notes", "named", "binary"],
)
def test_what_cannot_be_read_is_named(name, content, message, prepared):
    with pytest.raises(ValueError, match=message):
        prepared(content, name)


def test_a_code_for_missing_is_pointed_out_and_can_be_declared(prepared, tmp_path):
    coded = ANSWERS.mask(np.eye(24, 4, dtype=bool) | np.eye(24, 4, -5, bool), -127.0)
    assert (
        "Q3=-127"
        in prepared(coded.to_csv(index=False)).steps[
            "A far value repeats; if it means missing, pass --na"
        ]
    )
    assert not prepared(ANSWERS.to_csv(index=False)).steps
    data, known = prepared(coded.to_csv(index=False), na=["-127"]), coded.where(coded > 0)
    close(data.features, known.fillna(known.mean()))
    close(
        tables.prepare_like(tables.read(tmp_path / "table.csv"), data.preparation).features,
        data.features,
    )
