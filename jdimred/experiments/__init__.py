"""Cross-validation, permutation tests, the bootstrap and control limits, as refits."""

from jdimred.experiments._bootstrap import Bootstrap, bootstrap
from jdimred.experiments._cross_validate import (
    CrossValidation,
    PermutationTest,
    cross_validate,
    permutation_test,
)
from jdimred.experiments._limits import ControlLimits, control_limits
from jdimred.experiments._members import PerDataset
