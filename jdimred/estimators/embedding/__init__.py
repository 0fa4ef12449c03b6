"""Maps that keep neighbours together, and measures of how well they do."""

from jdimred.estimators.embedding.quality import neighbor_recall, trustworthiness
from jdimred.estimators.embedding.tsne import TSNE
from jdimred.estimators.embedding.umap import UMAP

__all__ = ["TSNE", "UMAP", "neighbor_recall", "trustworthiness"]
