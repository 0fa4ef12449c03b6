import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist

from jdimred import (
    GDA,
    LDA,
    PCA,
    RFE,
    Batched,
    VarianceThreshold,
    control_limits,
    parallel_analysis,
    plot,
)
from tests.helpers import close, frame

IRIS = frame("iris")
X, Y = IRIS.iloc[:, :4], IRIS["Species"]


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def pca():
    return PCA(standardize=True).fit(X)


@pytest.fixture(scope="module")
def lda():
    return LDA().fit(X, Y)


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_scree_shows_shares_their_total_and_noise(pca, ax):
    assert plot.scree(pca, ax=ax) is ax
    shares = np.linalg.eigvalsh(X.corr())[::-1] / 4
    close([bar.get_height() for bar in ax.patches], shares)
    cumulative, noise = (line.get_ydata() for line in ax.lines)
    close(cumulative, shares.cumsum())
    close(noise, parallel_analysis(X).thresholds / 4)
    assert (shares > noise).tolist() == [True, False, False, False]


def test_scores_are_drawn_by_class_with_ellipses_that_hold_their_share(lda, ax, rng):
    y = np.repeat(["setosa", "virginica"], 75)
    plot.scores(lda, X, y, ax=ax)
    close(np.vstack([own.get_offsets() for own in ax.collections]), lda.transform(X))
    assert ax.get_xlabel() == "LD1 (99.1% of separation)"
    assert texts(ax.get_legend().get_texts()) == ["setosa", "versicolor", "virginica"]
    z = lda.transform(X)[:75]
    normal = rng.multivariate_normal(z.mean(axis=0), np.cov(z.T), 20_000)
    assert ax.patches[0].get_path().contains_points(normal).mean() == pytest.approx(0.95, abs=0.005)


def test_a_measurement_gets_a_colour_scale_and_a_gap_its_own_entry(pca, ax):
    plot.scores(pca, X, X["Petal.Width"], ax=ax)
    assert ax.figure.axes[1].get_ylabel() == "Petal.Width"
    other = plot.scores(pca, X, Y.where(Y != "setosa"), ax=Figure().subplots())
    assert texts(other.get_legend().get_texts()) == ["versicolor", "virginica", "no label"]


def test_biplot_arrows_are_the_loadings_on_one_scale(pca, ax):
    plot.biplot(pca, X, Y, ax=ax)
    tips = {own.get_text(): own.xy for own in ax.texts if own.get_text()}
    stretch = np.array([tips[name] for name in X]) / pca.loadings_[:, :2]
    close(stretch, np.full((4, 2), abs(stretch[0, 0])))


def test_the_heat_map_holds_the_strongest_variable_of_each_axis(lda, ax):
    plot.loadings(lda, most=2, ax=ax)
    assert texts(ax.get_yticklabels()) == ["Petal.Length", "Sepal.Width"]
    correlations = np.corrcoef(X.T, lda.transform(X).T)[:4, 4:]
    close(ax.images[0].get_array(), correlations[[2, 1]])


def test_each_histogram_has_unit_area(lda, ax):
    plot.histograms(lda, X, Y, ax=ax)
    steps = [patch.get_data() for patch in ax.patches[::2]]
    close([own.values @ np.diff(own.edges) for own in steps], np.ones(3))


@pytest.mark.parametrize(("method", "columns"), [(LDA, 4), (GDA, 4), (LDA, 2)])
def test_each_row_lies_in_the_region_of_its_prediction(method, columns, ax):
    x = X.iloc[:, :columns]
    model = method(priors=[0.1, 0.1, 0.8]).fit(x, Y)
    image = plot.regions(model, x, Y, ax=ax).images[0]
    z, codes = x.to_numpy() if columns == 2 else model.transform(x), image.get_array()
    low, high = np.reshape(image.get_extent(), (2, 2)).T
    across, up = ((z - low) / (high - low) * len(codes)).astype(int).T
    assert np.sum(model.classes_[codes[up, across]] != model.predict(x)) <= 1


def test_a_large_map_is_shuffled_and_named_where_each_class_is_dense(ax, rng):
    y = np.repeat([0, 1], 50_000)
    z = rng.standard_normal((100_000, 2)) + 20 * y[:, None]
    z[:20_000, 0] += 40
    (points,) = plot.embedding(z, y, ax=ax).collections
    assert points.get_sizes() < 1
    assert len(np.unique(points.get_facecolors()[-20:], axis=0)) == 2
    close([own.xy for own in ax.texts], [[0, 0], [20, 20]], 0.05)


def test_a_selection_path_names_each_step(ax):
    selector = RFE(n_features_to_select=2).fit(X, Y)
    path, kept = plot.selection_path(selector, ax=ax).lines
    close(path.get_xydata(), np.column_stack([[4, 3, 2], selector.scores_]))
    first, second = X.columns[selector.order_]
    assert texts(ax.get_xticklabels()) == [
        "all  (4)",
        f"\u2212 {first}  (3)",
        f"\u2212 {second}  (2)",
    ]
    assert kept.get_xdata() == [2, 2]


def test_importances_are_sorted_and_show_what_was_kept(ax):
    plot.importances(VarianceThreshold(0.6).fit(X), ax=ax)
    variances = X.var(ddof=0).sort_values(ascending=False)
    assert texts(ax.get_yticklabels()) == variances.index.tolist()
    close([bar.get_width() for bar in ax.patches], variances)
    assert [(bars.get_label(), len(bars)) for bars in ax.containers] == [
        ("Kept", 2),
        ("Dropped", 2),
    ]


def test_names_are_never_read_as_mathematics(ax):
    x = X.set_axis([r"$\bad{$", "_hidden", "a\nb", "long " * 50], axis=1)
    y = Y.replace({"setosa": "$5^$", "virginica": "_v"})
    plot.biplot(PCA(standardize=True).fit(x), x, y, ax=ax).figure.savefig(io.BytesIO())
    assert texts(ax.get_legend().get_texts()) == [r"\$5^\$", "_v", "versicolor"]


def test_a_figure_that_cannot_be_drawn_says_why(pca, lda, ax):
    with pytest.raises(ValueError, match="has 2 axis or axes"):
        plot.scores(lda, X, axes=(0, 2), ax=ax)
    with pytest.raises(ValueError, match="one label for each of 150 rows"):
        plot.scores(lda, X, Y[:9], ax=ax)
    with pytest.raises(TypeError, match="needs a model with classes_"):
        plot.regions(pca, X, Y, ax=ax)
    with pytest.raises(ValueError, match="standardize=True"):
        plot.scree(lda, parallel=True, ax=ax)
    with pytest.raises(ValueError, match="not fitted"):
        plot.scree(Batched(PCA()), ax=ax)


def test_loadings_of_wavelengths_are_lines(ax, rng):
    x = pd.DataFrame(rng.standard_normal((60, 5)), columns=[900, 902, 904, 906, 1670])
    for table in (x, x.rename(columns=str)):
        model = PCA(2).fit(table)
        close(
            plot.loadings(model, ax=ax).lines[-1].get_xydata().T, [x.columns, model.loadings_[:, 1]]
        )


def test_categories_keep_their_order_and_25_get_keys_of_their_own(ax, rng):
    y = pd.Series(pd.Categorical(np.arange(5000) % 25, np.arange(25)[::-1]))
    legend = plot.embedding(rng.standard_normal((5000, 2)), y, ax=ax).get_legend()
    assert texts(legend.get_texts()) == [*map(str, range(24, -1, -1))]
    assert min(pdist([to_rgb(own.get_color()) for own in legend.legend_handles])) > 0.15
    assert all((own.arrow_patch is None) == (own.xy == own.xyann) for own in ax.texts)
    assert any(own.arrow_patch for own in ax.texts)
    assert not plot.embedding(
        X, Y.factorize()[0], color="scale", ax=Figure().subplots()
    ).get_legend()


def test_a_control_chart_and_the_cause_of_an_alarm(ax):
    limits, new = control_limits(PCA(2, standardize=True), X[:50]), X[:9].copy()
    new.loc[4, "Petal.Width"] = 2
    line = plot.control_chart(limits, new, ax=ax).lines[1]
    close(line.get_ydata(), limits.pca.residual(new) / limits.residual)
    assert np.flatnonzero(line.get_markevery()).tolist() == [4]
    bars = plot.contributions(limits, new, 4, ax=Figure().subplots()).containers[1]
    close(sum(bar.get_width() for bar in bars), line.get_ydata()[4])
