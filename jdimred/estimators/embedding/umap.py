"""The `UMAP` estimator."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from jdimred._runtime import placement
from jdimred.core import umap
from jdimred.estimators._support import inputs
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators.embedding._base import Embedding, n_fitted_rows


class UMAP(Embedding):
    """Uniform manifold approximation and projection: a picture of which rows are near which.

    The sizes of clusters, the gaps between them and the axes mean nothing. Identical rows count
    once and share a place. Given classes as ``y``, `fit` draws them apart; -1 is an unknown class.
    A numeric ``y`` is ignored.

    Parameters
    ----------
    n_neighbors : int
        The size of each row's neighbourhood, itself included.
    n_components : int
    metric : {"euclidean", "cosine", "precomputed"}
        With "precomputed", ``X`` holds the distances between rows: all of them, or those to each
        row's neighbours in a SciPy sparse matrix.
    n_epochs : int, optional
        By default 500 for up to about 10,000 rows, and 100 for more.
    learning_rate : float
        A factor on the length of the steps.
    init : {"spectral", "pca", "random"} or (n, n_components)
    min_dist, spread : float
        Points nearer than ``min_dist`` are fully joined, and ``spread`` is the scale beyond it.
    repulsion_strength, negative_sample_rate : float
        The repulsion is proportional to both. Neither changes the time that a fit takes.
    target_weight : float in [0, 1]
        How much the classes count. At 0, ``y`` is ignored.
    random_state : int or RandomState, optional
        None is a fixed draw.

    Attributes
    ----------
    embedding_ : (n, n_components)
    graph_ : SciPy CSR array (n, n)
        The fuzzy graph. Only the first of identical rows has edges.
    a_, b_ : float
        Points at a distance d are joined with the strength ``1 / (1 + a d^(2b))``.
    model_ : `jdimred.core.umap.UMAPModel`
    """

    _core = umap
    _takes_numbers = True

    a_ = Fitted()
    b_ = Fitted()

    def __init__(
        self,
        n_neighbors: int = 15,
        n_components: int = 2,
        *,
        metric: str = "euclidean",
        n_epochs: int | None = None,
        learning_rate: float = 1.0,
        init: Any = "spectral",
        min_dist: float = 0.1,
        spread: float = 1.0,
        repulsion_strength: float = 1.0,
        negative_sample_rate: float = 5,
        target_weight: float = 0.5,
        random_state: Any = None,
    ):
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.metric = metric
        self.n_epochs = n_epochs
        self.learning_rate = learning_rate
        self.init = init
        self.min_dist = min_dist
        self.spread = spread
        self.repulsion_strength = repulsion_strength
        self.negative_sample_rate = negative_sample_rate
        self.target_weight = target_weight
        self.random_state = random_state

    def _neighbours_needed(self) -> tuple[int, int, str]:
        count = inputs.count("n_neighbors", self.n_neighbors) or 0
        if count < 2:
            raise ValueError(
                f"n_neighbors counts the row itself, so must be 2 or more, not {count}."
            )
        return count - 1, 1, "a map"

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        spread = inputs.real("spread", self.spread, 1e-6, 1e6)
        rates = ("learning_rate", "repulsion_strength", "negative_sample_rate")
        return super()._settings(shape, n_classes) | {
            "n_neighbors": self._neighbours_needed()[0] + 1,
            "n_epochs": inputs.count("n_epochs", self.n_epochs),
            "spread": spread,
            "min_dist": inputs.real("min_dist, at most the spread,", self.min_dist, 0, spread),
            "target_weight": inputs.real("target_weight", self.target_weight, 0, 1),
            **{name: inputs.real(name, getattr(self, name), 0) for name in rates},
        }

    def _uses_labels(self, y: Any) -> bool:
        return y is not None and self.target_weight != 0

    def _encode(
        self, labels: np.ndarray, weights: Any, categorical: bool
    ) -> tuple[np.ndarray | None, np.ndarray]:
        if not (
            categorical or inputs.are_classes(labels if weights is None else labels[weights != 0])
        ):
            return None, np.zeros(labels.shape, np.int32)
        classes, codes = inputs.encode(labels, weights)
        return classes, np.where((classes == -1)[codes], np.int32(-1), codes)

    def _labels(self, y: Any, n_rows: int) -> tuple[Any, np.ndarray | None]:
        if not self._uses_labels(y) or placement.to_numpy(inputs.as_array(y)).shape[1:] not in (
            (),
            (1,),
        ):
            return None, None
        labels = inputs.labels(y, n_rows)
        inputs.check_labels(labels, None, continuous=True)
        classes, codes = self._encode(labels, None, inputs.is_categorical(y))
        return classes, None if classes is None else codes

    @property
    def graph_(self) -> sparse.csr_array:
        check_is_fitted(self)
        indices, weights = np.asarray(self.model_.indices), np.asarray(self.model_.memberships)
        rows, columns = np.nonzero(indices >= 0)
        entries = weights[rows, columns], (rows, indices[rows, columns])
        listed = sparse.csr_array(entries, shape=(n_fitted_rows(self.model_),) * 2)
        return listed.maximum(listed.T)
