"""Where rows come from: the host, a sparse matrix or shards. All NumPy arithmetic is here."""
