"""What every selector promises."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from jdimred import (
    LDA,
    RFE,
    Batched,
    ForestSelector,
    SelectKBest,
    SequentialFeatureSelector,
    VarianceThreshold,
    VIFSelector,
)
from jdimred.core import forest, selection
from tests.helpers import close, labelled
from tests.test_lowering import faults

SELECTORS = {
    "variance": VarianceThreshold(0.05, scale="range"),
    "vif": VIFSelector(2),
    "k-best": SelectKBest(k=2),
    "sequential": SequentialFeatureSelector(cv=3),
    "rfe": RFE(n_features_to_select="best", cv=3),
    "forest": ForestSelector(),
}


@pytest.fixture(params=SELECTORS)
def selector(request):
    return clone(SELECTORS[request.param])


@pytest.fixture
def data(rng):
    return labelled(rng)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", [VarianceThreshold, VIFSelector, SelectKBest, SequentialFeatureSelector, RFE]
)
@pytest.mark.usually("Variance")
def test_scikit_learn_checks(kind):
    """The forest compiles too long for this, so benchmarks/test_selection.py checks it."""
    check_estimator(kind())


@pytest.mark.usually("^(?!forest)")
def test_names_and_cells_are_kept(selector, data):
    frame = pd.DataFrame(data[0], columns=list("abcde")).assign(
        a=(data[0][:, 0] * 2**55).astype(int)
    )
    kept = selector.set_output(transform="pandas").fit_transform(frame, data[1])
    assert 0 < kept.shape[1] < 5
    assert kept.equals(frame.loc[:, selector.get_support()])
    assert pickle.loads(pickle.dumps(selector)).transform(frame).equals(kept)
    close(selector.inverse_transform(kept), frame.to_numpy() * selector.support_)
    with pytest.raises(ValueError, match="same order"):
        selector.transform(frame[list("edcba")])
    for call in (selector.transform, lambda bad: selector.fit(bad, data[1])):
        with pytest.raises(ValueError, match="column 'c', first in row 0"):
            call(frame.assign(c=np.inf))


@pytest.mark.parametrize(
    ("selector", "numeric"),
    [*((name, False) for name in SELECTORS), ("k-best", True), ("rfe", True)],
    indirect=["selector"],
)
@pytest.mark.usually("k-best|rfe-False")
def test_a_batch_equals_a_loop(selector, numeric, rng):
    xs, ys = map(list, zip(*(labelled(rng, size) for size in (60, 50, 55)), strict=True))
    ys = [x[:, 0] + y for x, y in zip(xs, ys, strict=True)] if numeric else ys
    xs[1][3, 3] = np.inf
    with pytest.warns(UserWarning, match="1 of 3 datasets"):
        batch = Batched(selector).fit(xs, ys)
    assert not batch.get_support()[1].any()
    kept = batch.transform(xs)
    for index in (0, 2):
        alone = clone(selector).fit(xs[index], ys[index])
        assert np.array_equal(batch.get_support()[index], alone.support_)
        assert np.array_equal(kept[index], alone.transform(xs[index]))
        assert np.array_equal(batch[index].transform(xs[index]), kept[index])


def test_jax_in_gives_jax_out(data):
    x, y = jnp.asarray(data[0], jnp.float32), data[1]
    for selector in (SelectKBest(k=2), SequentialFeatureSelector(cv=3)):
        kept = selector.fit_transform(x, y)
        assert all(isinstance(a, jax.Array) for a in (kept, selector.scores_))
        assert np.array_equal(kept, clone(selector).fit_transform(np.asarray(x), y))
        assert np.array_equal(jax.jit(selector.transform)(x), kept)
        assert np.array_equal(selector.inverse_transform(kept), x * selector.support_)


def test_a_pipeline_in_a_grid_search(data):
    steps = VarianceThreshold(), VIFSelector(), SelectKBest(k=2), RFE(), LDA()
    grid = GridSearchCV(make_pipeline(*steps), {"rfe__n_features_to_select": [1, 2]}, cv=2)
    assert grid.fit(*data).best_params_ == {"rfe__n_features_to_select": 2}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: VarianceThreshold(scale="standard").fit(x), "every variance 1"),
        (lambda x, y: VarianceThreshold(1e9).fit(x), "No feature in X meets"),
        (lambda x, y: VIFSelector().fit(0 * x), "Every column of X is constant"),
        (lambda x, y: VIFSelector(0.5).fit(x), "threshold"),
        (lambda x, y: SelectKBest(k=2).fit(x, 0 * y), "at least 2 classes"),
        (lambda x, y: SelectKBest("f_classif", k=2).fit(x, x[:, 0]), "continuous"),
        (lambda x, y: SelectKBest("f_regression", k=2).fit(x, ["a"] * 60), "holds text"),
        (lambda x, y: RFE(n_features_to_select=0).fit(x, y), "from 1 to n_features=5"),
        (lambda x, y: RFE(step=0).fit(x, y), "step"),
        (lambda x, y: RFE().fit(x, y, np.full(60, 1 / 60)), "sums to 1"),
        (lambda x, y: RFE().fit(x, np.where(y, x[:, 0], np.nan)), "y contains NaN"),
        (lambda x, y: SequentialFeatureSelector(direction="up").fit(x, y), "direction"),
        (lambda x, y: ForestSelector().fit(x, y, y - 1), "not negative"),
        (lambda x, y: ForestSelector().fit(x, 0 * y), "2 classes"),
        (lambda x, y: ForestSelector(max_features=6).fit(x, y), "max_features"),
        (lambda x, y: ForestSelector().fit(np.broadcast_to(x[:, :1], (60, 2**21)), y), "at most"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message, data):
    with pytest.raises(ValueError, match=message):
        call(*data)


@pytest.mark.parametrize(("platform", "n_classes"), [("cuda", 3), ("tpu", None)])
@pytest.mark.exhaustive
def test_the_core_lowers_for_accelerators(platform, n_classes, tuned):
    def functions(x, y, key):
        search = {"n_folds": 2, "n_features_to_select": 2}
        grown = forest.fit(x, y, key=key, n_classes=n_classes)
        models = [
            selection.variance.fit(x, by_range=True, skip_nan=True),
            selection.collinearity.fit(x),
            selection.univariate.fit(x, y, k=2, n_classes=n_classes),
            selection.recursive.fit(x, y, y, n_classes=n_classes, **search),
            selection.sequential.fit(x, y, y, n_classes=n_classes, **search),
            selection.sequential.fit(x, y, y, n_classes=n_classes, direction="backward", **search),
        ]
        return models, selection.transform(models[0], x), grown, forest.predict(grown, x)

    tuned(platform=platform.replace("cuda", "gpu"))
    shapes = ((33, 6), np.float32), ((33,), np.int32), ((2,), np.uint32)
    assert not faults(functions, platform, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
