"""One table of all core methods and their solvers, for the contract and lowering tests."""

from dataclasses import dataclass, field
from types import ModuleType

import numpy as np

import jdimred
from jdimred._runtime import programs
from jdimred.core import cca, factor, gda, kernel_pca, lda, pca, pls, scaler, svd
from jdimred.estimators._base import ESTIMATORS, Schema
from tests.helpers import examples_of


@dataclass(frozen=True)
class Method:
    module: ModuleType
    static: dict = field(default_factory=dict)
    real: dict = field(default_factory=dict)
    shape: tuple = (40, 5)

    def fit(self, x, y, weights=None, **real):
        data = (x, y) if self.static.keys() & {"n_classes", "n_targets"} else (x,)
        return self.module.fit(*data, weights=weights, **self.static, **(self.real | real))

    def answers(self, model, x):
        """What a user sees of a model, which unlike its fields cannot depend on padding."""
        verbs = ("transform", "predict_proba", "score_samples")
        return [getattr(self.module, v)(model, x) for v in verbs if hasattr(self.module, v)]


_CLASSES = {"n_classes": 3}
_FACTORS = {"n_components": 2}
_WIDE = (12, 70)
_ALL = {"variance_fraction": 0.99}
_PRIORS = {"priors": np.float32([0.25, 0.25, 0.5])}

METHODS = {
    "scaler": Method(scaler),
    "pca": Method(pca, {"n_components": 3}, {"variance_fraction": 0.99}),
    "pca-subspace": Method(pca, {"n_components": 2, "standardize": True}, _ALL, (90, 48)),
    "pca-gram": Method(pca, {"n_components": 3, "whiten": True}, _ALL, _WIDE),
    "pca-krylov": Method(pca, {"n_components": 2, "solver": "krylov"}, {"tol": 1e-12}, (60, 45)),
    "pca-svd": Method(pca, {"n_components": 3, "solver": "svd"}, _ALL),
    "svd": Method(svd, {"n_components": 3}, {"variance_fraction": 0.999}),
    "kernel-pca": Method(kernel_pca, {"n_components": 2}, {"gamma": 0.05}),
    "lda": Method(lda, _CLASSES, _PRIORS),
    "lda-shrunk": Method(lda, _CLASSES, {"shrinkage": 0.3}),
    "lda-wide": Method(lda, _CLASSES, _PRIORS, _WIDE),
    "gda": Method(gda, _CLASSES, {"ridge": 0.2}),
    "gda-poly": Method(gda, _CLASSES | {"kernel": "poly"}, {"gamma": 0.02}),
    "gda-landmarks": Method(gda, _CLASSES | {"n_landmarks": 10}, {"gamma": 0.05}),
    "factor": Method(factor, _FACTORS | {"rotation": "oblimin"}, {"tol": 1e-10}, (60, 12)),
    "factor-wide": Method(factor, _FACTORS | {"method": "minres"}, {"tol": 1e-9}, (20, 130)),
    "factor-gaps": Method(factor, _FACTORS | {"pairwise": True}, {"tol": 1e-10}, (60, 12)),
    "pls": Method(pls, {"n_targets": 1}),
    "cca": Method(cca, {"n_targets": 1}, {"shrinkage": 0.1}),
}


Redundancy = examples_of("docs/contributing.md")["Redundancy"]


def _by_default(cls):
    """The row of a registered method, from the job that its estimator would run."""
    target = cls._method.target
    classes = np.arange(3) if target == "classes" else None
    schema = Schema(5, None, classes, np.dtype(float), int(target == "numbers"))
    static, real = programs.split(cls()._job(40, schema, None).settings)
    return Method(cls._method.core, dict(static), real)


# A class is registered when it is first asked for.
for _name in jdimred.__all__:
    getattr(jdimred, _name)
_LISTED = [method.module for method in METHODS.values()]
METHODS |= {
    name: _by_default(cls)
    for name, cls in ESTIMATORS.items()
    if cls._method.statistic and cls._method.core not in _LISTED
}
