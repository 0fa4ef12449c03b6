"""Feature selectors: filters, wrappers around a model, and the forest."""
