"""Every case."""

from benchmarks import cases, experiments

CASES = cases.CASES + experiments.CASES
