"""Sequential search and recursive elimination, beside real refits."""

import numpy as np
import pytest
from sklearn import feature_selection as peers
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as PeerLDA
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GroupKFold, LeaveOneOut, TimeSeriesSplit, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.tree import DecisionTreeRegressor

from jdimred import LDA, RFE, SequentialFeatureSelector
from jdimred._numerics.models import Status
from jdimred._runtime import programs
from jdimred._tables import placement
from jdimred.core import selection
from jdimred.estimators.selection import _task, sequential
from tests.helpers import close

UNITS = np.logspace(-9, 9, 7)


def problem(rng, n_classes, n_rows=120, n_features=7):
    """Correlated columns that all matter a little, so that every choice is a close one."""
    mixing = np.eye(n_features) + 0.4 * rng.standard_normal((n_features, n_features))
    x = rng.standard_normal((n_rows, n_features)) @ mixing + 3
    y = x @ rng.standard_normal(n_features) + 2 * rng.standard_normal(n_rows)
    return x, np.digitize(y, np.quantile(y, [0.35, 0.6][: n_classes - 1])) if n_classes else y


def peer_for(n_classes):
    return PeerLDA() if n_classes else LinearRegression()


def by_refits(scoring):
    """The same score, in a form that the updates do not know."""
    return get_scorer(scoring)


def same_path(found, expected, tolerance=1e-9):
    assert found.order_.tolist() == expected.order_.tolist()
    assert found.sizes_.tolist() == expected.sizes_.tolist()
    close(found.scores_, expected.scores_, tolerance)
    assert np.array_equal(found.support_, expected.support_)


@pytest.fixture
def refits(monkeypatch):
    """The number of columns of each real refit."""
    seen, refit = [], _task.Task.refit
    monkeypatch.setattr(
        _task.Task, "refit", lambda task, x, *rows: seen.append(x.shape[1]) or refit(task, x, *rows)
    )
    return seen


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.usually("^0")
def test_a_search_picks_what_scikit_learns_picks(n_classes, direction, rng, refits):
    for _ in range(2):
        (x, y), model = problem(rng, n_classes), peer_for(n_classes)
        settings = {"n_features_to_select": 4, "direction": direction, "cv": 3}
        found = SequentialFeatureSelector(model, **settings).fit(x * UNITS, y)
        peer = peers.SequentialFeatureSelector(model, **settings).fit(x, y)
        assert np.array_equal(found.support_, peer.support_)
        steps = zip(found.sizes_, found.scores_, found.score_stds_, strict=True)
        for size, *summary in steps:
            kept = found.order_[:size]
            if direction == "backward":
                kept = np.delete(np.arange(7), found.order_[: 7 - size])
            scores = cross_val_score(model, x[:, kept], y, cv=3)
            close(summary, [scores.mean(), scores.std()])
    assert not refits


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_elimination_is_scikit_learns_on_standardised_columns(n_classes, rng, refits):
    (x, y), model = problem(rng, n_classes), peer_for(n_classes)
    for step in (1, 2):
        found = RFE(model, n_features_to_select=2, step=step).fit(x * UNITS, y)
        peer = peers.RFE(model, n_features_to_select=2, step=step).fit(scale(x), y)
        assert np.array_equal(found.ranking_, peer.ranking_)
        close(found.scores_[-1], peer.score(scale(x), y))
    found = RFE(model, n_features_to_select="best", cv=3).fit(x, y)
    assert not refits
    scaled = make_pipeline(StandardScaler(), model)
    peer = peers.RFECV(scaled, cv=3, importance_getter=lambda fitted: fitted[-1].coef_).fit(x, y)
    assert np.array_equal(found.ranking_, peer.ranking_)
    close(found.scores_[::-1], peer.cv_results_["mean_test_score"])
    close(found.predict(x), peer.predict(x))
    assert found.n_features_ == peer.n_features_


@pytest.mark.parametrize("model", [None, LDA(shrinkage=0.4, priors=[0.2, 0.3, 0.5])])
def test_updates_equal_refits_with_weights_outliers_and_copies(model, rng):
    (x, y), weights = problem(rng, 3), rng.integers(3, size=120)
    x[:, 1], x[:, 5], x[5, 2], weights[5] = 8, x[:, 0], 999999999, 1
    x[weights == 0] = np.nan
    for direction in ("forward", "backward"):
        search = SequentialFeatureSelector(model, direction=direction, cv=3)
        search.set_params(n_features_to_select="best")
        found = clone(search).fit(x, y, weights)
        same_path(found, search.set_params(scoring=by_refits("accuracy")).fit(x, y, weights))


def test_elimination_goes_on_past_duplicates(rng):
    x, y = problem(rng, 0)
    x[:, 1], x[:, 5], x[:, 6] = 8, 3 * x[:, 0], x[:, 2] - x[:, 3]
    found = RFE(n_features_to_select=1).fit(x, y)
    assert found.order_[0] == 1
    for done, score in enumerate(found.scores_):
        kept = np.delete(x, found.order_[:done], axis=1)
        close(score, LinearRegression().fit(kept, y).score(kept, y))


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.usually("^3")
def test_the_log_loss(n_classes, rng, refits):
    x, y = problem(rng, n_classes)
    x[5, 2] = 999
    model = PeerLDA()
    for search in (SequentialFeatureSelector(model, cv=3), RFE(model, cv=3)):
        refits.clear()
        found = clone(search).set_params(scoring="neg_log_loss").fit(x, y)
        assert not refits
        same_path(found, search.set_params(scoring=by_refits("neg_log_loss")).fit(x, y))


@pytest.mark.parametrize("scoring", ["neg_mean_squared_error", "neg_root_mean_squared_error"])
def test_other_scores_and_splitters(scoring, rng):
    (x, y), groups = problem(rng, 0), np.arange(120) % 9
    for cv in (TimeSeriesSplit(3), GroupKFold(3)):
        given = {"groups": groups} if isinstance(cv, GroupKFold) else {}
        found, expected = (
            SequentialFeatureSelector(scoring=score, cv=cv).fit(x, y + 1e6, **given)
            for score in (scoring, by_refits(scoring))
        )
        same_path(found, expected, 1e-8)


def test_leaving_one_out(rng):
    x, y = problem(rng, 2, 20)
    found = SequentialFeatureSelector(PeerLDA(), n_features_to_select=2, cv="loo").fit(x, y)
    scores = cross_val_score(PeerLDA(), x[:, found.support_], y, cv=LeaveOneOut())
    close(found.scores_[-1], scores.mean())


def test_few_rows_hand_over_to_the_shrunk_lda(rng, refits):
    x, y = problem(rng, 2, 18)
    searches = [
        SequentialFeatureSelector(n_features_to_select=6, cv=3),
        SequentialFeatureSelector(n_features_to_select=2, cv=3, direction="backward"),
        RFE(n_features_to_select=1, cv=3),
    ]
    for search in searches:
        refits.clear()
        found = clone(search).fit(x, y)
        assert min(refits) in (4, 5)
        same_path(found, search.set_params(scoring=by_refits("accuracy")).fit(x, y))


@pytest.mark.parametrize(("n_classes", "cv"), [(2, 3), (0, 30)])
@pytest.mark.exhaustive
def test_a_large_table_is_read_in_windows(n_classes, cv, rng, monkeypatch):
    x, y = problem(rng, n_classes, 500, 20)
    x = x.astype(np.float32)
    search = SequentialFeatureSelector(n_features_to_select=18 if n_classes else 2, cv=cv)
    expected = clone(search).fit(x, y)
    for module in (_task, sequential):
        monkeypatch.setattr(module, "LARGE_CELLS", 0)
    monkeypatch.setattr(placement, "window_rows", lambda x, width=0: 64)
    same_path(search.fit(x, y), expected, 1e-5)
    if n_classes:
        # Float32 moments cannot tell that the gap between these two is the class.
        x[:, 0] += 9 * y
        x[:, 1] = x[:, 0] + np.float32(3e-3) * y
        search.set_params(scoring="neg_log_loss")
        assert search.set_params(n_features_to_select=2).fit(x, y).scores_[-1] > -1e-9


def test_a_backward_search_keeps_all_that_matter(rng):
    x = rng.standard_normal((120, 4))
    found = SequentialFeatureSelector(direction="backward", tol=-0.01).fit(x, x.sum(axis=1))
    assert found.support_.all()
    assert (found.sizes_.tolist(), len(found.order_)) == ([4, 3], 1)
    assert found.scores_[0] > 1 - 1e-9 > 0.9 > found.scores_[1]


@pytest.mark.parametrize(
    "search",
    [
        SequentialFeatureSelector(tol=0.01),
        SequentialFeatureSelector(n_features_to_select="best"),
        SequentialFeatureSelector(n_features_to_select="best", direction="backward"),
        RFE(n_features_to_select="best"),
    ],
)
def test_planted_columns_and_their_number_are_found(search, rng):
    x, _ = problem(rng, 0)
    found = search.fit(x * UNITS, x[:, [1, 4, 6]] @ [2, -2, 3])
    assert found.get_support(indices=True).tolist() == [1, 4, 6]


def test_a_column_that_is_the_label(rng):
    x, y = problem(rng, 2)
    x[:, 4] = y
    search = SequentialFeatureSelector(n_features_to_select=1, cv=3)
    assert (search.fit(x, y).order_[0], search.scores_[0]) == (4, 1)
    assert RFE(n_features_to_select=1).fit(x, y).support_[4]


def test_any_estimator_works_by_refits(rng):
    (x, y), settings = problem(rng, 2), {"n_features_to_select": 2, "cv": 2}
    y = np.array(["no", "yes"])[y]
    for model, target in ((KNeighborsClassifier(), y), (KMeans(2, random_state=0), None)):
        found = SequentialFeatureSelector(model, **settings).fit(x, target)
        peer = peers.SequentialFeatureSelector(model, **settings).fit(x, target)
        assert np.array_equal(found.support_, peer.support_)
    for model, target in (
        (LogisticRegression(), y),
        (DecisionTreeRegressor(max_depth=3, random_state=0), x[:, 0]),
    ):
        peer = peers.RFE(model).fit(scale(x), target)
        assert np.array_equal(RFE(model).fit(x * UNITS**0.1, target).ranking_, peer.ranking_)
    with pytest.raises(ValueError, match="neither coef_ nor"):
        RFE(KNeighborsClassifier()).fit(x, y)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("name", "n_classes", "settings"),
    [
        ("sequential", 3, {"log_loss": True}),
        ("sequential", None, {"direction": "backward"}),
        ("recursive", 2, {"step": 2}),
    ],
)
@pytest.mark.usually("sequential-3")
def test_the_core_under_vmap_agrees_with_the_selector(name, n_classes, settings, rng):
    (x, y), folds = problem(rng, n_classes or 0), np.arange(120) % 3
    settings = settings | {"n_features_to_select": 3}

    def fit(x):
        model = getattr(selection, name).fit(
            x, y, folds, n_folds=3, n_classes=n_classes, **settings
        )
        return model, selection.transform(model, x)

    models, kept = programs.call(
        fit, np.stack([x, np.where(x == x.max(), np.nan, x)]), stacked=True, opt_level=0
    )
    assert models.status.tolist() == [0, Status.NON_FINITE]
    assert np.isnan(kept[1]).all()
    cv = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(3)]
    if settings.pop("log_loss", False):
        settings["scoring"] = "neg_log_loss"
    found = (RFE if name == "recursive" else SequentialFeatureSelector)(cv=cv, **settings).fit(x, y)
    close(models.scores[0, : len(found.scores_)], found.scores_)
    assert np.array_equal(kept[0], found.transform(x))


@pytest.mark.exhaustive
def test_a_rare_class_that_no_single_column_can_predict(rng):
    y = (np.arange(2000) % 50 == 0).astype(int)
    x = rng.standard_normal((2000, 7))
    x[:, [3, 6]] += 0.8 * y[:, None]
    folds = np.arange(2000) // 400
    for estimator in (None, LogisticRegression()):
        search = SequentialFeatureSelector(estimator, n_features_to_select=2).fit(x, y)
        assert set(search.order_) == {3, 6}
        close(search.scores_[0], 0.98)
    model = selection.sequential.fit(x, y, folds, n_folds=5, n_features_to_select=2, n_classes=2)
    assert set(model.order[:2].tolist()) == {3, 6}
    plain = SequentialFeatureSelector(n_features_to_select=1, scoring="accuracy").fit(x, y)
    assert plain.order_[0] == 0
