"""Pure, jit-compiled functions: one module per method, one dataset per call.

Every ``fit`` takes ``weights``, which are repeat counts (a row of weight zero is absent, even
if it holds NaN), and ``dtype``, the dtype to work in if not that of the data. Bad values set
`Status` bits in ``model.status``; wrong shapes raise when the function is traced.
"""

from jdimred._numerics.models import FATAL, Status
from jdimred.core import (
    columns,
    correlation,
    diagnostics,
    factor,
    folds,
    forest,
    gda,
    kernel_pca,
    lda,
    moments,
    neighbours,
    pca,
    quality,
    rotation,
    scaler,
    selection,
    svd,
    tsne,
    umap,
)
