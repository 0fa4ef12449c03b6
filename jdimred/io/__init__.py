"""Saved models, and in `jdimred.io.tables` the reading of tables."""

from jdimred.io.saved import load, save
