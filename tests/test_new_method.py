"""The contributors' page adds a method, which gets the rest of the library for nothing."""

import numpy as np
import pytest
from sklearn import model_selection
from sklearn.linear_model import LinearRegression

import jdimred
from tests.helpers import close
from tests.methods import METHODS, Redundancy


def tables(rng, n_rows=60):
    x = rng.standard_normal((n_rows, 5)) + 100
    return x, x @ rng.standard_normal((5, 3)) + rng.standard_normal((n_rows, 3))


def by_hand(x, y, rank):
    """The best approximation of this rank to the fitted values of least squares."""
    left, values, right = np.linalg.svd(LinearRegression().fit(x, y).predict(x) - y.mean(0), False)
    return left[:, :rank] * values[:rank] @ right[:rank] + y.mean(0)


@pytest.mark.parametrize("n_rows", [60, 40_000])
def test_it_equals_the_closed_form(n_rows, rng):
    x, y = tables(rng, n_rows)
    close(Redundancy(2).fit(x, y).predict(x), by_hand(x, y, 2))


def test_it_is_under_the_shared_contracts():
    assert METHODS["Redundancy"].module is Redundancy._method.core


def test_a_batch_with_a_bad_member(rng):
    pairs = [tables(rng, n_rows) for n_rows in (60, 50, 60)]
    pairs[1][1][7, 2] = np.nan
    with pytest.warns(UserWarning, match="y contains NaN or infinity, first in row 7"):
        batch = jdimred.Batched(Redundancy(2)).fit(*zip(*pairs, strict=True))
    assert batch.failed_.tolist() == [1]
    close(batch.predict([x for x, _ in pairs])[2], by_hand(*pairs[2], 2))


def test_a_stream_that_is_saved_on_the_way(rng, tmp_path):
    x, y = tables(rng)
    jdimred.save(Redundancy(2).partial_fit(x[:25], y[:25]), tmp_path / "half.npz")
    stream = jdimred.load(tmp_path / "half.npz").partial_fit(x[25:], y[25:])
    close(stream.predict(x), by_hand(x, y, 2))
    jdimred.save(stream, tmp_path / "whole.npz")
    close(jdimred.load(tmp_path / "whole.npz").axes_, stream.axes_)


def test_the_experiments(rng):
    x, y = tables(rng)
    expected = model_selection.cross_val_score(LinearRegression(), x, y)
    close(jdimred.cross_validate(Redundancy(3), x, y).scores, expected)
    assert jdimred.permutation_test(Redundancy(3), x, y, 9).p_value == 0.1
    found = jdimred.bootstrap(Redundancy(1), x, y, 50)
    low, high = found.intervals["axes"]
    assert ((low < found.estimates["axes"]) & (found.estimates["axes"] < high)).all()


def test_a_missing_target_is_refused(rng):
    with pytest.raises(ValueError, match="requires y"):
        Redundancy().fit(tables(rng)[0])
