"""Cross-validation, permutation tests, the bootstrap and control limits, as refits."""

from jdimred.experiments._bootstrap import Bootstrap, bootstrap
from jdimred.experiments._cross_validate import CrossValidation, cross_validate
from jdimred.experiments._limits import ControlLimits, control_limits
from jdimred.experiments._members import PerDataset
from jdimred.experiments._permutation import PermutationTest, permutation_test

__all__ = [
    "Bootstrap",
    "ControlLimits",
    "CrossValidation",
    "PerDataset",
    "PermutationTest",
    "bootstrap",
    "control_limits",
    "cross_validate",
    "permutation_test",
]
