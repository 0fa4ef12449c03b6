"""Every case."""

from benchmarks import cases, components, experiments, selection

CASES = [case for module in (cases, components, experiments, selection) for case in module.CASES]
