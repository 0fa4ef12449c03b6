"""PLS and CCA against R, scikit-learn and closed forms."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import linalg, stats
from sklearn import cross_decomposition, model_selection

from jdimred import CCA, LDA, PLSDA, Batched, PLSRegression, bootstrap, cka, cross_validate, plot
from tests.helpers import close, frame, labelled, reference, rows, signed_like, values


def tables(name):
    data = frame(name)
    if name == "gasoline":
        return data.iloc[:, 1:].to_numpy(), data[["octane"]].to_numpy()
    return data[["pop15", "pop75"]].to_numpy(), data[["sr", "dpi", "ddpi"]].to_numpy()


def related(rng, n_rows=60, n_features=5):
    x = labelled(rng, n_rows, n_features)[0]
    return x, x[:, :4] @ rng.standard_normal((4, 3)) + 3 * rng.standard_normal((n_rows, 3))


@pytest.mark.parametrize(("block", "scale"), [("plsr", False), ("plsr_scaled", "x")])
@pytest.mark.parametrize("name", ["savings", "gasoline"])
@pytest.mark.usually("gasoline")
def test_pls_and_its_leave_one_out_curve_equal_r(name, block, scale):
    (x, y), expected = tables(name), reference(name, block)
    count, weights = expected["n_components"], values(expected["loading_weights"])
    model = PLSRegression(count, scale=scale).fit(x, y)
    close(signed_like(model.x_weights_, weights), weights, 1e-6)
    scores = values(expected["scores"])
    close(signed_like(model.x_scores_[rows(expected["scores"])], scores), scores, 1e-6)
    close(model.predict(x), values(expected["fitted"]), 1e-6)
    close(model.explained_variance_ratio_, expected["x_variance_explained"], 1e-6)
    grid = {"n_components": range(1, count + 1)}
    found = cross_validate(model, x, y, "loo", grid, "neg_mean_squared_error")
    assert found.route == ("closed form" if name == "gasoline" else "moments")
    squares = np.mean(values(expected["rmsecv"]) ** 2, axis=0)
    np.testing.assert_allclose(-found.grid_scores.mean(axis=1), squares, 1e-6)
    close(plot.validation_curve(found, ax=Figure().subplots()).lines[0].get_ydata(), squares, 1e-6)


@pytest.mark.parametrize("shape", [(60, 5), (20, 70), (40_000, 5)])
def test_pls_has_the_attributes_of_scikit_learn(shape, rng):
    x, y = related(rng, *shape)
    ours = PLSRegression().fit(x, y)
    theirs = cross_decomposition.PLSRegression(tol=1e-22, max_iter=10_000).fit(x, y)
    for name in ("weights_", "loadings_", "rotations_", "scores_"):
        for side in "xy":
            close(getattr(ours, f"{side}_{name}"), getattr(theirs, f"{side}_{name}"), 1e-7)
    close(x @ ours.coef_.T + ours.intercept_, theirs.predict(x), 1e-7)
    close(ours.transform(x, y), theirs.transform(x, y), 1e-7)
    squares = np.sum(theirs.x_scores_**2, axis=0) * np.sum(theirs.y_loadings_**2, axis=0)
    close(ours.y_explained_variance_ratio_, squares / (3 * (len(x) - 1)), 1e-7)
    close(ours.vip_**2, shape[1] * theirs.x_weights_**2 @ squares / squares.sum(), 1e-7)


def test_the_closed_form_of_several_targets_equals_refits(rng):
    x, y = related(rng, 20, 70)
    x[3, 0] = 1e9
    expected = model_selection.cross_val_predict(PLSRegression(), x, y, cv=20)
    np.testing.assert_allclose(cross_validate(PLSRegression(), x, y, "loo").predictions, expected)


def test_pls_stops_where_nothing_is_left_and_keeps_a_far_target(rng):
    x = rng.standard_normal((60, 2)) @ rng.standard_normal((2, 5))
    y = x[:, 0] + 1e9
    model = PLSRegression(4).fit(x.astype(np.float32), y)
    assert model.rank_ == 2
    close(model.predict(x) - 1e9, x[:, 0], 1e-5)


@pytest.mark.parametrize("kind", [PLSRegression, CCA])
@pytest.mark.usually("PLS")
def test_a_batch_a_stream_and_the_bootstrap(kind, rng):
    x, y = related(rng)
    y += 9 * x[:, :1]
    expected = kind(1).fit(x, y[:, 0]).predict(x)
    close(Batched(kind(1)).fit([x, x], y[:, 0]).predict(x)[1], expected)
    close(
        kind(1).partial_fit(x[:25], y[:25, 0]).partial_fit(x[25:], y[25:, 0]).predict(x), expected
    )
    found = bootstrap(kind(1), x, y[:, 0], 32)
    scores = (x - x.mean(0)) @ np.hstack(
        [found.estimates["x_weights"], *found.replicates["x_weights"]]
    )
    assert 0.5 < np.corrcoef(scores.T)[0].min() < 1


@pytest.mark.parametrize("shape", [(60, 5), (20, 70)])
def test_plsda_is_lda_of_the_scores_of_indicators(shape, rng):
    x, y = labelled(rng, *shape)
    x += 3 * rng.standard_normal(shape)
    model = PLSDA(3).fit(x, y)
    theirs = cross_decomposition.PLSRegression(3, scale=False, tol=1e-22, max_iter=10_000)
    z = theirs.fit_transform(stats.zscore(x, ddof=1), np.eye(3)[y])[0]
    close(model.transform(x), z, 1e-7)
    close(model.predict_log_proba(x), LDA().fit(z, y).predict_log_proba(z), 1e-6)


def test_cca_equals_cancor():
    (x, y), expected = tables("savings"), reference("savings", "cancor")
    model, correlations = CCA().fit(x, y), np.array(expected["correlations"])
    close(model.correlations_, correlations, 1e-6)
    for found, name in ((model.x_weights_, "x_coef"), (model.y_weights_, "y_coef")):
        # R's scores have unit length.
        weights = values(expected[name])[:, :2] * 7
        np.testing.assert_allclose(signed_like(found, weights), weights, 1e-6)
    u, v = model.transform(x, y)
    close(np.cov(u.T, v.T)[:2], np.hstack([np.eye(2), np.diag(correlations)]))
    close(model.y_structure_, np.corrcoef(y.T, v.T)[:3, 3:])
    wilks = np.cumprod(1 - correlations[::-1] ** 2)[::-1]
    np.testing.assert_allclose(model.p_values_, stats.chi2.sf(-46 * np.log(wilks), [6, 2]), 1e-6)
    doubled = CCA().fit(np.float32(x @ [[1, 0, 0.3], [0, 1, 0.7]]), y)
    close(doubled.correlations_, correlations, 1e-5)
    assert doubled.dof_.tolist() == [6, 2]


def test_cca_shrinks_by_itself_where_rows_are_few(rng):
    x, y = related(rng, 20, 70)
    model = CCA().fit(x, y)
    assert (model.shrinkage_ > 0).all()
    assert np.isnan(model.p_values_).all()
    r = np.corrcoef(x.T, y.T)
    blocks = zip(model.shrinkage_, (r[:70, :70], r[70:, 70:]), strict=True)
    xx, yy = ((1 - s) * own + s * np.eye(len(own)) for s, own in blocks)
    axes = linalg.eigh(r[:70, 70:] @ np.linalg.solve(yy, r[70:, :70]), xx)[1][:, :-3:-1]
    scores = stats.zscore(stats.zscore(x) @ axes, ddof=1)
    close(signed_like(model.transform(x), scores), scores)


@pytest.mark.parametrize("n_rows", [4, 60])
def test_cka_is_the_cosine_of_centred_gram_matrices(n_rows, rng):
    layers = [rng.standard_normal((n_rows, size)) + 1e4 for size in (3, 6, 5)]
    grams = np.array([((x - x.mean(0)) @ (x - x.mean(0)).T).ravel() for x in layers])
    grams /= np.linalg.norm(grams, axis=1, keepdims=True)
    close(cka(layers), grams @ grams.T)
    close(cka(layers[0], layers[1]), grams[0] @ grams[1])
