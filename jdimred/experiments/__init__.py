"""Cross-validation, permutation tests and the bootstrap, as refits over shared data."""

from jdimred.experiments._bootstrap import Bootstrap, bootstrap
from jdimred.experiments._cross_validate import CrossValidation, cross_validate
from jdimred.experiments._members import PerDataset
from jdimred.experiments._permutation import PermutationTest, permutation_test

__all__ = [
    "Bootstrap",
    "CrossValidation",
    "PerDataset",
    "PermutationTest",
    "bootstrap",
    "cross_validate",
    "permutation_test",
]
