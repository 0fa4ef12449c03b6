"""The stages that t-SNE and UMAP share: space, affinities, graph, start, forces, placement."""
