"""`Batched`: one estimator fitted to many datasets at once."""
