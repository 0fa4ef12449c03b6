"""Leading eigenpairs of a positive semi-definite matrix or operator.

Vectors are rows, values descend, and an operator maps a (b, d) block of rows to its images.
"""

from jdimred._numerics.eigen.dense import leading_eigenpairs
from jdimred._numerics.eigen.derivative import differentiable
from jdimred._numerics.eigen.krylov import krylov_block_size, krylov_eigenpairs, krylov_guess
from jdimred._numerics.eigen.pairs import Eigenpairs, all_eigenpairs, signs

__all__ = [
    "Eigenpairs",
    "all_eigenpairs",
    "differentiable",
    "krylov_block_size",
    "krylov_eigenpairs",
    "krylov_guess",
    "leading_eigenpairs",
    "signs",
]
