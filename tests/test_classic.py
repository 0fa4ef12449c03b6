"""The classic cases show what they are meant to show."""

import pytest

from scripts.classic import coffee, iris, springleaf, tictactoe, unequal_variances, yield_curves


def results(script, **options):
    return list(script.study(**options)[0].values())


def test_iris():
    assert results(iris) == pytest.approx([0.96, 0.98])


def test_coffee():
    by_pca, by_lda = results(coffee)
    assert by_pca < 0.4 < 0.9 < by_lda


def test_tictactoe():
    assert results(tictactoe) == pytest.approx([958, 626 / 958, 942 / 958])


@pytest.mark.exhaustive
def test_unequal_variances():
    by_lda, by_gda = results(unequal_variances)
    assert by_lda < 0.6 < 0.85 < by_gda


def test_yield_curves():
    found = results(yield_curves)
    assert sum(found[::2]) > 0.99
    assert found[1::2] == [0, 1, 2]


def test_springleaf():
    by_pca, by_lda = results(springleaf, synthetic_shape=(3000, 120))
    assert by_lda > by_pca + 0.03
