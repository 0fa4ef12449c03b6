"""Cross-validation, permutation tests, the bootstrap, comparisons and control limits."""

from jdimred.experiments._bootstrap import Bootstrap, bootstrap
from jdimred.experiments._compare import Comparison, compare
from jdimred.experiments._cross_validate import (
    CrossDecoding,
    CrossValidation,
    cross_decode,
    cross_validate,
)
from jdimred.experiments._limits import ControlLimits, control_limits
from jdimred.experiments._members import PerDataset
from jdimred.experiments._permutations import PermutationTest, permutation_test
