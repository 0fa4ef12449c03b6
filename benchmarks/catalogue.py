"""Every case."""

from benchmarks import cases, components, experiments

CASES = cases.CASES + components.CASES + experiments.CASES
