"""The table of ratios."""

import statistics
from itertools import groupby
from typing import NamedTuple

from benchmarks.cases import OURS, Case, Contender


class Timing(NamedTuple):
    case: Case
    dtype: str
    place: str
    contender: Contender
    warm: float
    cold: tuple[float, float] | None
    quality: float
    megabytes: float


_HEADER = (
    "Work | Input | Fastest accurate peer | Warm, ours / peer (s) | Ratio | Target | "
    "Import (s) | Later process (s) | Accuracy | Extra host memory (MB)"
)


def _row(ours: Timing, peer: Timing, accurate: bool) -> str:
    case, ratio = ours.case, peer.warm / ours.warm
    target = case.targets.get(peer.contender.group) if ours.dtype == "float32" else None
    digits = ".0e" if case.measure.endswith("error") else ".4f"
    colds = [one.cold or (0, 0) for one in (ours, peer)]
    cells = [
        case.title,
        ours.dtype + (" on the device" if ours.place == "device" else ""),
        peer.contender.name + ("" if accurate else " (none is as accurate)"),
        f"{ours.warm:.3g} / {peer.warm:.3g}",
        f"{ratio:.1f}x",
        "" if target is None else f"{target}x" + ("" if ratio >= target else ", missed"),
        *(f"{a:.2f} / {b:.2f}" if a and b else "" for a, b in zip(*colds, strict=True)),
        f"{case.measure} {ours.quality:{digits}} / {peer.quality:{digits}}",
        f"{ours.megabytes:.0f} / {peer.megabytes:.0f}",
    ]
    return " | ".join(cells)


def _alone(ours: Timing) -> str:
    given = ours.dtype + (" on the device" if ours.place == "device" else "")
    timing = f"{ours.case.title} | {given} | | {ours.warm:.3g}"
    return f"{timing} | | | | | {ours.case.measure} {ours.quality:.4g} | {ours.megabytes:.0f}"


def table(timings: list[Timing]) -> list[str]:
    """Markdown: ours beside the fastest peer of each group that is as accurate."""
    rows = [_HEADER, " | ".join(["---"] * (_HEADER.count("|") + 1))]
    small_jobs = []
    for _, run in groupby(timings, lambda one: (one.case.name, one.dtype, one.place)):
        groups = {}
        for timing in run:
            groups.setdefault(timing.contender.group, []).append(timing)
        for ours in groups.pop(OURS, []):
            if not groups:
                rows.append(_alone(ours))
            for peers in groups.values():
                accurate = [p for p in peers if ours.case.is_accurate(p.quality, ours.quality)]
                best = min(accurate or peers, key=lambda p: p.warm)
                rows.append(_row(ours, best, bool(accurate)))
                if best.contender.group == "GPU" and ours.case.targets.get("GPU") == 1:
                    small_jobs.append(best.warm / ours.warm)
    if small_jobs:
        mean = statistics.geometric_mean(small_jobs)
        rows.append(f"Batches and GDA | | geometric mean | | {mean:.1f}x | 2x | | | |")
    return [f"| {row} |" for row in rows]
