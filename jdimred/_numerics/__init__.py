"""Numerical building blocks that know no method."""
