"""Every case."""

from benchmarks import cases, components, decoding, embedding, experiments, selection, supervised

CASES = [
    case
    for module in (cases, components, decoding, embedding, experiments, selection, supervised)
    for case in module.CASES
]
