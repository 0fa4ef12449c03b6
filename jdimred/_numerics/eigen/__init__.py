"""Leading eigenpairs of a positive semi-definite matrix or operator.

Vectors are rows, values descend, and an operator maps a (b, d) block of rows to its images.
"""

from jdimred._numerics.eigen.dense import leading_eigenpairs, leading_spectrum
from jdimred._numerics.eigen.derivative import differentiable, tie_flag
from jdimred._numerics.eigen.krylov import krylov_block_size, krylov_eigenpairs, krylov_guess
from jdimred._numerics.eigen.pairs import Eigenpairs, Spectrum, all_eigenpairs, signs

__all__ = [
    "Eigenpairs",
    "Spectrum",
    "all_eigenpairs",
    "differentiable",
    "krylov_block_size",
    "krylov_eigenpairs",
    "krylov_guess",
    "leading_eigenpairs",
    "leading_spectrum",
    "signs",
    "tie_flag",
]
