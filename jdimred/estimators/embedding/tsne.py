"""The `TSNE` estimator."""

import math
from typing import Any

from jdimred._runtime.single import Dataset
from jdimred.core import tsne
from jdimred.estimators._support import inputs, messages
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators.embedding._base import Embedding


class TSNE(Embedding):
    """t-distributed stochastic neighbour embedding: a picture of which rows are near which.

    The sizes of clusters, the gaps between them and the axes mean nothing. Identical rows count
    once and share a place.

    Parameters
    ----------
    n_components : {1, 2, 3}
    perplexity : float
        The effective number of neighbours of each row. If there are not that many other
        distinct rows it is lowered to a third of them, with a warning.
    early_exaggeration : float
        The factor on the attraction during the first quarter of the steps.
    learning_rate : float or "auto"
        "auto" is ``n / (4 early_exaggeration)`` at first, and then ``n / 2``.
    max_iter : int
        The number of steps. All are taken.
    metric : {"euclidean", "cosine", "precomputed"}
        With "precomputed", ``X`` holds the distances between rows: all of them, or those to each
        row's neighbours in a SciPy sparse matrix.
    init : {"pca", "spectral", "random"} or (n, n_components)
        With precomputed distances "pca" stands for "spectral".
    method : {"auto", "exact", "fft"}
        Whether the repulsion is summed over all pairs or interpolated from a grid. "auto" takes
        the quicker, and so does scikit-learn's "barnes_hut".
    random_state : int or RandomState, optional
        Draws a random start, or the slight jitter of another. None is a fixed draw.

    Attributes
    ----------
    embedding_ : (n, n_components)
    kl_divergence_ : float
    perplexity_ : float
    learning_rate_ : float
        After the early exaggeration.
    n_iter_ : int
    model_ : `jdimred.core.tsne.TSNEModel`
    """

    _core = tsne

    kl_divergence_ = Fitted()
    perplexity_ = Fitted()
    learning_rate_ = Fitted()
    n_iter_ = Fitted()

    def __init__(
        self,
        n_components: int = 2,
        *,
        perplexity: float = 30.0,
        early_exaggeration: float = 12.0,
        learning_rate: float | str = "auto",
        max_iter: int = tsne.N_STEPS,
        metric: str = "euclidean",
        init: Any = "pca",
        method: str = "auto",
        random_state: Any = None,
    ):
        self.n_components = n_components
        self.perplexity = perplexity
        self.early_exaggeration = early_exaggeration
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.metric = metric
        self.init = init
        self.method = method
        self.random_state = random_state

    def _neighbours_needed(self) -> tuple[int, int, str]:
        perplexity = inputs.real("perplexity", self.perplexity, 1)
        return math.ceil(3 * perplexity), int(perplexity) + 1, f"a perplexity of {perplexity:g}"

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        method = inputs.choice("method", self.method, (*tsne.METHODS, "barnes_hut"))
        automatic = isinstance(self.learning_rate, str) and self.learning_rate == "auto"
        settings = super()._settings(shape, n_classes)
        if settings["n_components"] > 3:
            raise ValueError(
                f"n_components must be 1, 2 or 3, got {self.n_components}. UMAP takes any number."
            )
        return settings | {
            "n_neighbors": self._neighbours_needed()[0],
            "perplexity": float(self.perplexity),
            "early_exaggeration": inputs.real("early_exaggeration", self.early_exaggeration, 1),
            "learning_rate": None
            if automatic
            else inputs.real("learning_rate", self.learning_rate, 0),
            "max_iter": inputs.count("max_iter", self.max_iter) or tsne.N_STEPS,
            "method": "auto" if method == "barnes_hut" else method,
        }

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        reached, n_distinct = float(model.perplexity), int(model.space.present.sum())
        if math.isclose(reached, self.perplexity, rel_tol=1e-6):
            return []
        text = (
            f"A perplexity of {self.perplexity:g} is too high for {n_distinct} distinct row(s), "
            f"so {reached:.3g} was used."
        )
        return [(UserWarning, text)]
