"""Checks of the selectors that compile too much for the ordinary tests."""

import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import check_estimator

from jdimred import RFE, ForestSelector

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_forest_passes_scikit_learns_checks():
    reason = "a row is drawn with all its weight"
    known = {"check_sample_weight_equivalence_on_dense_data": reason}
    check_estimator(ForestSelector(10), expected_failed_checks=known)


def test_elimination_around_a_classifier_passes_scikit_learns_checks():
    check_estimator(RFE(LogisticRegression()))
