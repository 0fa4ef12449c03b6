"""What t-SNE and UMAP both promise. Most tables have 65 to 256 rows, and so share programs."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist, pdist
from sklearn.base import clone
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.utils.estimator_checks import check_estimator

import jdimred.core
from jdimred import TSNE, UMAP, Batched
from jdimred._runtime import driver, progress
from tests.helpers import close
from tests.test_lowering import faults

ESTIMATORS = {"tsne": TSNE(), "umap": UMAP()}


def blobs(n_rows=160, seed=0):
    rng, y = np.random.default_rng(seed), np.arange(n_rows) % 4
    return 6 * np.eye(4, 8)[y] + rng.standard_normal((n_rows, 8)), y


def agreement(z, y, z_new=None, y_new=None):
    """The accuracy of five neighbours in the map, on the map's own points or on new ones."""
    judge = KNeighborsClassifier().fit(z, y)
    return judge.score(z_new, y if z_new is None else y_new)


@pytest.fixture(params=ESTIMATORS)
def estimator(request):
    return clone(ESTIMATORS[request.param])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.exhaustive
def test_scikit_learn_checks(estimator):
    steps = {"max_iter": 10} if isinstance(estimator, TSNE) else {"n_epochs": 10}
    check_estimator(estimator.set_params(**steps))


def test_the_same_seed_gives_the_same_map_and_another_does_not(estimator):
    x, y = blobs()
    z = estimator.fit_transform(x)
    assert (type(z), z.dtype, z.shape) == (np.ndarray, np.float64, (160, 2))
    assert agreement(z, y) > 0.98
    assert np.array_equal(z, clone(estimator).fit_transform(x))
    assert not np.allclose(z, estimator.set_params(random_state=1).fit_transform(x), atol=0.01)


def test_new_rows_are_placed_independently_and_training_rows_at_their_own_place(estimator):
    (x, y), (new, y_new) = blobs(), blobs(300, seed=1)
    z = estimator.fit_transform(x)
    placed = estimator.transform(new)
    assert agreement(z, y, placed, y_new) > 0.98
    assert cdist(placed, z).min() > 0
    assert np.array_equal(estimator.transform(new[:6])[:2], estimator.transform(new[:2]))
    assert np.array_equal(estimator.transform(new[::-1]), placed[::-1])
    assert np.array_equal(estimator.transform(x[::-1]), z[::-1])
    assert np.array_equal(pickle.loads(pickle.dumps(estimator)).transform(new), placed)


def test_identical_rows_share_a_place_and_count_once(estimator):
    x, _ = blobs()
    z = estimator.fit_transform(np.concatenate([x, x[:5].repeat(19, axis=0)]))
    assert np.array_equal(z[160:], z[:5].repeat(19, axis=0))
    assert np.array_equal(z[:160], estimator.fit_transform(x))


@pytest.mark.filterwarnings("ignore:A perplexity")
@pytest.mark.parametrize("n_distinct", [1, 2, 3])
def test_a_constant_or_nearly_constant_table(estimator, n_distinct):
    x = (np.arange(100) % n_distinct)[:, None] * np.ones(3) + 7
    z = estimator.fit_transform(x)
    assert np.isfinite(z).all()
    assert len(np.unique(z, axis=0)) == n_distinct
    assert np.isfinite(estimator.transform(x + 0.25)).all()


def test_units_offsets_and_a_wild_cell_do_not_matter(estimator):
    x, y = blobs()
    assert np.array_equal(estimator.fit_transform(x * 2.0**600), estimator.fit_transform(x))
    x[3, 2] = 999999999
    assert agreement(estimator.fit_transform((x + 1e4).astype(np.float32)), y) > 0.97


def test_bad_cells_are_named(estimator):
    frame = pd.DataFrame(blobs()[0], columns=list("abcdefgh"))
    named = estimator.set_output(transform="pandas").fit_transform(frame)
    assert named.columns[1] == f"{type(estimator).__name__.lower()}1"
    frame.loc[9, "c"] = np.nan
    for method in (estimator.fit, estimator.transform):
        with pytest.raises(ValueError, match="column 'c', first in row 9"):
            method(frame)
    frame.loc[9, "c"] = 9.97e36
    with pytest.raises(ValueError, match="row 9 of column 'c'"):
        estimator.fit(frame)
    assert np.array_equal(estimator.embedding_, named)


def test_a_given_start_is_used(estimator):
    x, _ = blobs()
    start = estimator.set_params(init="random").fit_transform(x)
    close(estimator.set_params(init=start, learning_rate=0).fit_transform(x), start)
    with pytest.raises(ValueError, match=r"shape \(159, 2\)"):
        estimator.fit(x[1:])
    with pytest.raises(ValueError, match="one point"):
        estimator.set_params(init=0 * start).fit(x)


@pytest.mark.usually("umap")
def test_precomputed_distances_whole_or_as_a_graph(estimator):
    (x, y), (new, y_new) = blobs(), blobs(40, seed=1)
    x[159], y[159] = x[0], y[0]
    index = NearestNeighbors(n_neighbors=100, algorithm="kd_tree").fit(x)
    graphs = [index.kneighbors_graph(rows, mode="distance") for rows in (x, new)]
    estimator.set_params(metric="precomputed")
    for fitted, placed in ((cdist(x, x), cdist(new, x)), graphs):
        z = estimator.fit_transform(fitted)
        assert agreement(z, y) > 0.98
        assert agreement(z, y, estimator.transform(placed), y_new) > 0.95
        assert np.array_equal(z[159], z[0])
        assert np.array_equal(estimator.transform(fitted), z)
    with pytest.raises(ValueError, match="row 0, column 1"):
        estimator.fit(-cdist(x, x))
    with pytest.raises(ValueError, match="row 0, column 0"):
        estimator.transform(-cdist(new, x))
    with pytest.raises(ValueError, match="square"):
        estimator.fit(x)
    with pytest.raises(ValueError, match="Row 0 of the graph has 0 neighbours"):
        estimator.fit(sparse.eye_array(160))


@pytest.mark.exhaustive
def test_a_bad_member_of_a_batch_costs_only_its_own_map(estimator):
    tables = [blobs(n_rows, seed) for seed, n_rows in enumerate((160, 140, 150, 200))]
    xs = [x for x, _ in tables]
    xs[2][4, 1] = np.inf
    weights = [np.full(len(x), sign) for x, sign in zip(xs, (1, -1, 1, 1), strict=True)]
    with pytest.warns(UserWarning, match="sample_weight must be finite and not negative"):
        assert Batched(estimator).fit(xs, sample_weight=weights).failed_.tolist() == [1, 2]
    with pytest.warns(UserWarning, match="1 of 4 datasets could not be fitted"):
        batch = Batched(estimator).fit(xs)
    assert batch.embedding_.shape == (4, 200, 2)
    assert np.isnan(batch.embedding_[2]).all()
    for index, z in enumerate(batch.transform(xs)):
        if index != 2:
            assert np.array_equal(z, batch[index].embedding_)
            assert agreement(z, tables[index][1]) > 0.97
            assert pdist(z).min() > 0


def test_an_interrupt_ends_the_fit_and_leaves_the_estimator_as_it_was(estimator, monkeypatch):
    x, _ = blobs()
    z = estimator.fit_transform(x)

    def interrupted(items, total, label):
        for done, item in enumerate(progress.tracked(items, total, label)):
            if done == 5:
                raise KeyboardInterrupt
            yield item

    monkeypatch.setattr(driver, "tracked", interrupted)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(x[::-1])
    assert np.array_equal(estimator.embedding_, z)


def test_a_new_real_setting_seed_or_row_count_compiles_nothing(estimator, compilations):
    estimator.set_params(learning_rate=1.5).fit(blobs()[0])
    compilations.clear()
    setting = {"early_exaggeration": 4} if isinstance(estimator, TSNE) else {"min_dist": 0}
    estimator.set_params(learning_rate=2, random_state=3, **setting).fit(blobs(170)[0])
    assert not compilations


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.exhaustive
def test_lowering_for_accelerators(estimator, platform, tuned):
    tuned(platform=platform.replace("cuda", "gpu"))
    core = getattr(jdimred.core, type(estimator).__name__.lower())

    def everything(x):
        return core.transform(core.fit(x), x[:10])

    assert not faults(everything, platform, jax.ShapeDtypeStruct((20_001, 7), np.float32))
