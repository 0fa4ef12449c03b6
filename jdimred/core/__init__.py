"""Pure, jit-compiled functions: one module per method, one dataset per call.

Every ``fit`` takes ``weights``, which are repeat counts (a row of weight zero is absent, even
if it holds NaN), and ``dtype``, the dtype to work in if not that of the data. Bad values set
`Status` bits in ``model.status``; wrong shapes raise when the function is traced.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
