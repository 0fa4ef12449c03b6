"""Factorisations and linear solves."""
