"""Every case."""

from benchmarks import cases, components, embedding, experiments, selection

CASES = [
    case
    for module in (cases, components, embedding, experiments, selection)
    for case in module.CASES
]
