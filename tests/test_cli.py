import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from jdimred import LDA, PCA, cross_validate
from jdimred.cli import outputs
from jdimred.cli.commands import app
from jdimred.io import load, save
from tests.helpers import ROOT, close, data_file, frame, reference, values

IRIS = frame("iris")
X, Y = IRIS.iloc[:, :4], IRIS["Species"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, *more, status=0):
    result = CliRunner().invoke(app, [*line.split(), *map(str, more)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def summary(folder="out"):
    with open(f"{folder}/summary.json") as file:
        return json.load(file)


def listing(folder="out"):
    return sorted(os.listdir(folder))


def test_lda_of_iris_gives_the_textbook_figures_and_every_file():
    output = run("lda iris --cv 5 --out out")
    assert re.search(r"LD1 +32.19 +0.9912", output)
    assert "Training accuracy: 98.0%" in output
    assert 0.96 <= summary()["results"]["cross_validated_accuracy"] <= 0.99
    figures = ["biplot", "histograms", "loadings", "regions", "scores", "scree"]
    others = ["coefficients.csv", "loadings.csv", "model.npz", "scores.csv", "summary.json"]
    assert listing() == sorted([f"{name}.png" for name in figures] + others)
    scores, weights = (
        pd.read_csv("out/scores.csv"),
        pd.read_csv("out/coefficients.csv", index_col=0),
    )
    close(scores[["LD1", "LD2"]], (X - X.mean()) @ weights)
    close(scores[["LD1", "LD2"]], load("out/model.npz").transform(X))
    assert scores["row"][scores["predicted"] != scores["Species"]].tolist() == [71, 84, 134]


def test_pca_keeps_row_names_and_agrees_with_r():
    assert "such as Assault, decide the result" in run("pca usarrests")
    output = run("pca usarrests --standardize -k 0.8 --out out --no-figures")
    assert "Set aside, as names or IDs: State" in output
    assert re.search(r"PC1 +2.480 +0.6201", output)
    scores = pd.read_csv("out/scores.csv", index_col="State")
    assert list(scores) == ["PC1", "PC2"]
    close(scores.loc["Alabama"].abs(), [0.9756604, 1.1220012], 1e-7)


def test_factors_of_a_correlation_matrix_agree_with_r():
    path = data_file("harman74.csv")
    assert "--n-samples" in run("fa", path, status=1)
    assert "Parallel analysis finds 3 factor" in run("fa --n-samples 145", path)
    run("fa -k 4 --n-samples 145 --out out", path)
    expected = values(reference("harman74", "factanal_4_tight")["uniquenesses"])
    close(pd.read_csv("out/loadings.csv")["Uniqueness"], expected, 1e-4)
    assert listing() == ["loadings.csv", "loadings.png", "model.npz", "scree.png", "summary.json"]


@pytest.mark.parametrize("triangle", [False, True])
def test_a_matrix_is_not_taken_for_observations(triangle):
    loadings = np.array([0.8, 0.7, 0.6, 0.5])
    matrix = np.where(np.eye(4), 1, np.outer(loadings, loadings))
    shown = np.where(np.tri(4), matrix, np.nan) if triangle else matrix
    pd.DataFrame(shown, [*"abcd"], [*"abcd"]).to_csv("r.csv")
    assert "fa FILE --n-samples" in run("fa r.csv", status=1)
    assert f"{np.linalg.eigvalsh(matrix)[-1] / 4:.4f}" in run("pca r.csv")
    run("fa r.csv --n-samples 200 --no-figures --out out")
    close(pd.read_csv("out/loadings.csv")["F1"], loadings, 1e-5)


def test_slight_residual_correlations_are_not_counted_as_factors(rng):
    loadings = np.kron(np.eye(4), np.full((6, 1), 0.6))
    matrix = loadings @ (0.3 + 0.7 * np.eye(4)) @ loadings.T
    for at in (0, 2, 6, 12, 18):
        matrix[[at, at + 1], [at + 1, at]] += 0.12
    x = rng.multivariate_normal(np.zeros(24), np.where(np.eye(24), 1, matrix), 2500)
    np.save("items.npy", x)
    assert "finds 4 factor" in run("fa items.npy")


def test_factors_use_pairs_of_cells_rather_than_fill_gaps(rng):
    x = rng.standard_normal((400, 1)) + 0.5 * rng.standard_normal((400, 4))
    x[rng.random(x.shape) < 0.3] = np.nan
    pd.DataFrame(x, columns=[*"abcd"]).assign(same=1).to_csv("gaps.csv", index=False)
    assert "Set aside, as constant: same" in run("fa gaps.csv -k 1 --out out --no-figures")
    # Filling with the mean would shrink them to 0.75.
    close(pd.read_csv("out/loadings.csv")["F1"], np.full(4, 0.8**0.5), 0.07)
    run("apply out gaps.csv --out new")
    assert pd.read_csv("new/scores.csv").equals(pd.read_csv("out/scores.csv"))


def test_apply_repeats_every_step_on_columns_in_any_order():
    table = IRIS.assign(site=["north", "south"] * 75, tag=[f"plant {at}" for at in range(150)])
    table.loc[3, "Sepal.Width"] = table.loc[5, "Species"] = None
    table.to_csv("old.csv", index=False)
    output = run("gda old.csv --label Species --standardize --out out --no-figures")
    assert "Scored but not fitted, for want of a label: 1 row(s)" in output
    table.iloc[:10, ::-1].drop(columns="Species").to_csv("new.csv", index=False, sep=";")
    assert "setosa" in run("apply out/model.npz new.csv --out new")
    old, new = (pd.read_csv(f"{name}/scores.csv", index_col="tag") for name in ("out", "new"))
    assert len(old) == 150
    pd.testing.assert_frame_equal(new, old.drop(columns="Species")[:10], check_dtype=False)
    # Outside the command nothing would scale the columns, so they must not be accepted.
    assert load("out/model.npz").feature_names_in_[0] == "Sepal.Length (standardised)"
    table.drop(columns="site").to_csv("short.csv")
    assert "no column 'site'" in run("apply out short.csv", status=1)


def test_apply_takes_a_model_from_python():
    save(LDA().fit(X, Y), "named.npz")
    assert "Accuracy: 98.0%" in run("apply named.npz iris --label Species")
    save(LDA().fit(X.to_numpy(), pd.factorize(Y)[0]), "bare.npz")
    np.savez("rows.npz", x=X, y=pd.factorize(Y)[0] * 1.0)
    assert "Accuracy: 98.0%" in run("apply bare.npz rows.npz --label y")
    assert "exactly its 4 columns" in run("apply bare.npz rows.npz", status=1)
    save(PCA(), "empty.npz")
    assert "has not been fitted" in run("apply empty.npz iris", status=1)


def test_pls_and_cca_take_several_targets():
    path, targets = data_file("savings.csv"), "--target sr --target dpi --target ddpi"
    assert re.search(r"CV1 +0.8248", run(f"cca {targets}", path))
    assert "chosen by cross-validation: 1" in run(f"pls {targets} --cv 10", path)
    run(f"pls {targets} -k 2 --out out --no-figures", path)
    run("apply out --out again", path)
    for folder in ("out", "again"):
        found = pd.read_csv(f"{folder}/scores.csv").filter(like="predicted")
        assert list(found) == ["predicted sr", "predicted dpi", "predicted ddpi"]
        close(found, values(reference("savings", "plsr")["fitted"]), 1e-6)


@pytest.mark.parametrize("line", ["qda", "plsda -k 4", "slda -k 4"])
def test_further_classifiers(line):
    assert "Training accuracy: 98.0%" in run(f"{line} iris --out out --no-figures")
    assert "Accuracy: 98.0%" in run("apply out iris")


def test_svd_gives_the_singular_values():
    run("svd iris -k 2 --out out --no-figures")
    found = [axis["singular_value"] for axis in summary()["axes"]]
    close(found, np.linalg.svd(X, compute_uv=False)[:2])


@pytest.mark.parametrize("command", ["tsne", "umap"])
@pytest.mark.exhaustive
def test_a_map_places_its_own_rows_where_they_were(command):
    run(f"{command} iris --out out")
    assert summary()["results"]["trustworthiness"] > 0.95
    assert listing() == ["embedding.png", "model.npz", "scores.csv", "summary.json"]
    run("apply out iris --out again")
    assert pd.read_csv("again/scores.csv").equals(pd.read_csv("out/scores.csv"))


@pytest.mark.parametrize("method", ["forward", "backward", "rfe", "score"])
def test_select_finds_the_columns_that_make_the_outcome(method, rng):
    table = pd.DataFrame(rng.standard_normal((150, 4)), columns=[*"abcd"])
    table.assign(y=table["b"] - table["d"]).sort_values("y").to_csv("t.csv", index=False)
    output = run(f"select t.csv --label y -k 2 --method {method} --out out --no-figures")
    assert re.search(r"[bd] +yes.*\n +[bd] +yes", output)
    assert pd.read_csv("out/selection.csv")["Kept"].tolist() == ["no", "yes", "no", "yes"]
    run("apply out t.csv --out again")
    for folder in ("out", "again"):
        assert pd.read_csv(f"{folder}/scores.csv").iloc[:, 2:].equals(pd.read_csv("t.csv")[[*"bd"]])


def test_a_batch_goes_on_past_a_bad_file():
    os.mkdir("in")
    IRIS.to_csv("in/a.csv", index=False)
    IRIS.replace(4.9, "about 5").to_csv("in/b.csv", index=False)
    IRIS.iloc[10:].to_parquet("in/a.parquet")
    IRIS.to_json("in/c.json")
    output = run("lda in --label Species --out out --no-figures", status=1)
    assert "not known to be tables: c.json" in output
    assert re.search(r"^Error: in/b.csv: Row 3, column 'Sepal.Length': 'about 5'", output, re.M)
    assert re.search(r"in/a.csv +150 +4 +2 +99.1% +100.0% +98.0%", output)
    assert listing() == ["a", "a-2", "comparison.csv"]
    compared = pd.read_csv("out/comparison.csv")
    close(compared["training_accuracy"], [0.98, 137 / 140, np.nan])
    assert compared["error"].notna().tolist() == [False, False, True]
    run("lda in/a.csv iris --label Species")


def test_compare_ranks_methods_over_a_folder():
    os.mkdir("in")
    IRIS.to_csv("in/a.csv", index=False)
    IRIS.iloc[:, 1:].to_csv("in/b.csv", index=False)
    X.to_csv("in/c.csv", index=False)
    output = run("compare in --label Species --method lda --method shrunk-lda --out out", status=1)
    assert re.search(r"^Error: in/c.csv: There is no column 'Species'", output, re.M)
    assert listing() == ["comparison.csv", "comparison.png", "pairwise.csv"]
    found = pd.read_csv("out/comparison.csv")
    close(found["score"][0], cross_validate(LDA(), X, Y, random_state=0).mean_score)
    assert found["error"].notna().tolist() == [False] * 4 + [True] * 2
    assert "no method 'svm'" in run("compare in --label Species --method svm", status=1)


def test_results_are_not_overwritten_unasked_or_left_half_written(monkeypatch):
    run("lda iris --out out --no-figures")
    os.mkdir("out/mine")
    before = listing()
    assert "--overwrite" in run("lda iris -k 1 --out out", status=1)
    assert "would replace" in run("pca out/scores.csv --out out --overwrite", status=1)
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "draw", lambda *_: open("/nowhere/figure.png").close())
        for folder in ("out", "fresh"):
            assert "No such file" in run(f"pca iris --out {folder} --overwrite", status=1)
    assert (listing(), summary()["command"], listing(".")) == (before, "lda", ["out"])
    run("pca iris --out out --overwrite --no-figures")
    assert listing() == [name for name in before if name != "coefficients.csv"]


def test_text_from_a_file_stays_text():
    names = {"setosa": "=HYPERLINK(1)", "versicolor": "[/red]:cat:\x1b[2J"}
    IRIS.replace(names).to_csv("odd.csv", index=False)
    assert r"[/red]:cat:\x1b[2J" in run("lda odd.csv --label Species --out out --no-figures")
    assert pd.read_csv("out/scores.csv").loc[0, "predicted"] == "'=HYPERLINK(1)"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pca nothing.csv", "no such file.*iris"),
        ("lda usarrests", "--label"),
        ("pca iris -k 9", "-k 9 is more than"),
        ("lda usarrests --label Murder", "continuous"),
        ("pca iris --drop Petal", "no column 'Petal'"),
        ("pca .", "holds no tables"),
        ("apply nothing.npz iris", "No such file"),
    ],
)
def test_an_error_is_one_line(line, message):
    assert re.fullmatch(f"Error: .*{message}.*\n", run(line, status=1))


def process(*arguments, cache):
    environment = {name: own for name, own in os.environ.items() if "CACHE" not in name}
    environment["XDG_CACHE_HOME"] = str(cache)
    options = {"check": True, "capture_output": True, "text": True, "env": environment}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, **options)


def test_help_does_not_load_jax(tmp_path):
    done = process("-X", "importtime", "-m", "jdimred", "lda", "--help", cache=tmp_path)
    assert "--label" in done.stdout
    assert not re.search(r"\| +(jax|numpy)$", done.stderr, re.MULTILINE)


@pytest.mark.exhaustive
def test_compiled_programs_are_kept_in_the_users_cache(tmp_path):
    done = process("-m", "jdimred", "pca", "iris", cache=tmp_path)
    assert ("PC1" in done.stdout, done.stderr) == (True, "")
    assert listing(tmp_path / "jdimred/programs")
    assert re.search(r"jax +0\.\d+.*Device +\d+ x ", run("info"), re.DOTALL)
