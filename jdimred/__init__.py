"""Dimensionality reduction in JAX.

The names in ``__init__.pyi`` load on first use, so that importing `jdimred.core` does not load
scikit-learn and the command line can answer ``--help`` without loading JAX.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `plot` needs an extra, which ``import *`` must not.
__all__ = [name for name in _names if name not in ("core", "io", "plot")]
