import numpy as np
import pytest

from benchmarks.data import questionnaires
from jdimred import bartlett_sphericity, kmo, parallel_analysis, vif
from tests.helpers import close, frame, reference, values


@pytest.mark.parametrize("name", ["iris", "harman74", "bfi"])
def test_equal_r(name):
    data = frame(name).select_dtypes("number").dropna()
    given, size = {"x": data}, {}
    if name == "harman74":
        given, size = {"correlation": data}, {"n_samples": 145}
    close(vif(**given), values(reference(name, "vif")["vif"]))
    found, expected = kmo(**given), reference(name, "kmo")
    close(found.overall, expected["overall"])
    close(found.per_variable, values(expected["per_variable"]))
    test = reference(name, "bartlett")
    expected = [test["chi_square"], test["dof"], test["p_value"]]
    np.testing.assert_allclose(bartlett_sphericity(**given, **size), expected, rtol=1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vif_is_infinite_only_where_dependence_is_exact(dtype, rng):
    x = rng.standard_normal((200, 7)) + 10
    x[:, 2], x[:, 3], x[:, 5] = x[:, 0] - 0.01 * x[:, 1], 0.1, x[:, 4] + 1e-3 * x[:, 5]
    found = vif(x.astype(dtype))
    assert found.dtype == dtype
    assert np.isinf(found).tolist() == [True] * 4 + [False] * 3
    regular = np.diag(np.linalg.inv(np.corrcoef(x[:, [0, 1, 4, 5, 6]].T)))[2:]
    np.testing.assert_allclose(found[4:], regular, rtol=2e-2 if dtype == np.float32 else 1e-6)


@pytest.mark.parametrize(
    "check", [kmo, bartlett_sphericity, lambda x: parallel_analysis(x, kind="factors")]
)
def test_what_is_undefined_names_the_columns(check, rng):
    x = rng.standard_normal((50, 4))
    with pytest.raises(ValueError, match="dependence in columns 1, 4"):
        check(np.column_stack([x, x[:, 1]]))
    with pytest.raises(ValueError, match="Nothing varies in column 4"):
        check(np.column_stack([x, np.ones(50)]))


@pytest.mark.parametrize(
    ("kind", "shape"), [("components", (60, 8)), ("factors", (60, 8)), ("components", (6, 20))]
)
@pytest.mark.exhaustive
def test_the_replicates_are_those_of_simulated_tables(kind, shape, rng):
    def eigenvalues(x):
        matrix = np.corrcoef(x.T)
        if kind == "factors":
            np.fill_diagonal(matrix, 1 - 1 / np.diag(np.linalg.inv(matrix)))
        return np.linalg.eigvalsh(matrix)[::-1][: shape[0] - 1]

    tables = rng.standard_normal((2000, *shape))
    found, brute = (
        parallel_analysis(tables[0], kind=kind, n_replicates=2000),
        [*map(eigenvalues, tables)],
    )
    close(found.eigenvalues, brute[0])
    assert (np.abs(found.simulated.mean(0) - np.mean(brute, 0)) < 0.15 * np.std(brute, 0)).all()
    assert (np.abs(found.thresholds - np.quantile(brute, 0.95, 0)) < 0.4 * np.std(brute, 0)).all()


def test_parallel_analysis_counts_planted_components():
    x = questionnaires(1, 300, 18, 3)[0][0]
    assert parallel_analysis(x).n_components == 3
    assert parallel_analysis(correlation=np.eye(18), n_samples=300).n_components == 0
