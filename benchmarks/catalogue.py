"""Every case."""

from benchmarks import cases, components, decoding, embedding, experiments, selection

CASES = [
    case
    for module in (cases, components, decoding, embedding, experiments, selection)
    for case in module.CASES
]
