"""``partial_fit``: chunks are merged as moments, and the model is solved for on first use."""
