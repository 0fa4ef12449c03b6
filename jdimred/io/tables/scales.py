"""Answers in words that have an order."""

import re
from collections.abc import Sequence

import numpy as np

from jdimred.io.tables import cells
from jdimred.io.tables.table import Sheet

_JUDGED_ROWS = 200
_NO_ANSWER = re.compile(
    r"|(i )?(do not|dont|don t) know|not applicable|no (answer|opinion|response)|not sure|unsure"
    r"|prefer not to (say|answer)|refused|skipped"
)
_NUMBERED = re.compile(r"[(\[]?(\d+)(?:$|[)\].:= -]+\D)")

Scale = list[list[str]]
"""The spellings of each step, from low to high."""


def _two_sided(low: str, high: str) -> Scale:
    degrees = ["completely totally entirely extremely", "strongly very", "mostly", "", "moderately"]
    degrees += ["somewhat fairly rather", "slightly mildly"]

    def side(words: str) -> Scale:
        pairs = [[(a, b) for a in own.split() or [""] for b in words.split()] for own in degrees]
        return [
            [" ".join(way).strip() for pair in own for way in (pair, pair[::-1])] for own in pairs
        ]

    either = [f"neither {a} nor {b}" for c in low.split() for a, b in ((c, high), (high, c))]
    middle = [
        "neutral",
        "undecided",
        "neither",
        *either,
        *(own.replace(" nor ", " or ") for own in either),
    ]
    return [*side(low), middle, *side(high)[::-1]]


def _steps(text: str) -> Scale:
    return [step.split("/") for step in text.split(", ")]


_TWO_SIDED = [
    _two_sided(*ends)
    for ends in (
        ("disagree", "agree"),
        ("dissatisfied unsatisfied", "satisfied"),
        ("unlikely", "likely"),
        ("inaccurate", "accurate"),
    )
]
_FREQUENCY = "never, almost never/very rarely/hardly ever, rarely/seldom, occasionally, sometimes"
_FREQUENCY += ", about half the time, often/frequently/fairly often, usually/most of the time"
_FREQUENCY += ", very often/very frequently, almost always, always/all the time"
_AMOUNT = (
    "not at all, a little/slightly, somewhat, moderately, quite a bit, very/very much, extremely"
)
_ONE_SIDED = [
    *map(_steps, (_FREQUENCY, _AMOUNT, "very poor, poor, fair, good, very good, excellent"))
]
YES_OR_NO = ("no,yes", "false,true")


def spelling(level: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", level.casefold()))


def is_no_answer(level: str) -> bool:
    return cells.is_missing(level) or bool(_NO_ANSWER.fullmatch(spelling(level)))


def _ranks(scale: Scale, used: set[str]) -> dict[str, float]:
    """The steps that a file uses count from 1. A two-sided scale uses its two sides alike."""
    taken = np.array([not used.isdisjoint(step) for step in scale])
    if scale in _TWO_SIDED:
        # "Strongly" is more than something.
        taken |= taken[::-1]
        taken[[3, -4]] |= taken[1] and not taken[2:7].any()
    steps = zip(scale, np.cumsum(taken).tolist(), taken, strict=True)
    return {word: float(rank) for step, rank, is_taken in steps if is_taken for word in step}


def find(table: Sheet, names: Sequence[str], orders: Sequence[str]) -> dict[str, dict[str, float]]:
    """For each column that mostly holds the answers of one scale, their numbers.

    ``orders`` are further scales, each with commas between its steps.
    """
    given = [[[spelling(step)] for step in order.split(",")] for order in orders]
    scales = given + _TWO_SIDED + _ONE_SIDED
    vocabularies = [{word for step in scale for word in step} for scale in scales]
    everything, members, found = set().union(*vocabularies), {}, {}
    for name in names:
        first = cells.distinct_text(table.columns[name][:_JUDGED_ROWS])
        if everything.isdisjoint(
            spelling(re.sub(r"^\W?\d+(?=\W+[^\W\d])", "", own)) for own in first
        ):
            continue
        words = cells.words(table.columns[name])
        answers = {
            own: n
            for own, n in zip(words.levels, words.counts, strict=True)
            if not is_no_answer(own)
        }
        numbers = {spelling(own): _NUMBERED.match(own) for own in answers}
        shares = [
            sum(n for own, n in answers.items() if spelling(own) in known) for known in vocabularies
        ]
        if 2 * max(shares) > sum(answers.values()):
            members[name] = int(np.argmax(shares)), set(numbers)
        elif all(numbers.values()):
            found[name] = {own: float(match[1]) for own, match in numbers.items() if match}
    for at in {at for at, _ in members.values()}:
        used = vocabularies[at] if at < len(given) else set[str]()
        used = used.union(*(own for scale, own in members.values() if scale == at))
        found |= {name: _ranks(scales[at], used) for name in members if members[name][0] == at}
    return found


def numbers(table: Sheet, name: str, ranks: dict[str, float]) -> np.ndarray:
    """A column's answers as numbers, and NaN for no answer."""
    words = cells.words(table.columns[name])
    values = np.array([ranks.get(spelling(level), np.nan) for level in words.levels])
    is_unknown = np.isnan(values) & ~np.array([*map(is_no_answer, words.levels)])
    if is_unknown.any():
        problem = (
            f"is not on this column's scale. Correct it, or pass --levels, --na or --text {name!r}."
        )
        raise table.refusal(name, is_unknown[words.codes], problem)
    return values[words.codes]
