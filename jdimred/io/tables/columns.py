"""Tell what one column holds: measurements, levels, labels, or nothing to analyse."""

import re
import unicodedata
from collections import Counter

import numpy as np

from jdimred.io.preparation import MISSING, POOL, Levels
from jdimred.io.tables import cells
from jdimred.io.tables.cells import Parsed, Words
from jdimred.io.tables.table import Sheet

UNORDERED, METADATA = "text with no known order (see --levels)", "a survey's own records"
EMPTY, CONSTANT, NAMES, DATES, PROSE = "empty", "constant", "names or IDs", "dates", "free text"

MAX_LEVELS = 30
_RAREST_SHARE = 0.001
_LONGEST_LEVEL = 80
_JUDGED_LEVELS = 2000
_ID = re.compile(r"(?i:(.*[\W_])?id|unnamed: 0|__index_level_\d+__)|.*[a-z]I[dD]")
_COUNTER = re.compile(r"index|row|no\.?|#|\(column 1\)", re.IGNORECASE)
_NAMED_AS_DATE = re.compile(r"(.*[\W_])?(date|datetime|timestamp)", re.IGNORECASE)
_CODE_FOR_MISSING = re.compile(r"-(1|9+)")


def parse(table: Sheet, name: str) -> Parsed:
    """A column as numbers, with NaN for those that were declared missing."""
    found = _by_decimal_mark(table, name)
    is_code = bool(table.codes) and np.isin(found.values, table.codes)
    return (
        found._replace(values=np.where(is_code, np.nan, found.values)) if np.any(is_code) else found
    )


def _by_decimal_mark(table: Sheet, name: str) -> Parsed:
    """If the file's mark is not known, the column has to show it."""
    column = table.columns[name]
    with_point = cells.numbers(column, table.decimal or ".")
    if table.decimal or not cells.has_marks(column):
        return with_point
    with_comma = cells.numbers(column, ",")
    if lead := int(with_comma.words.sum() - with_point.words.sum()):
        return with_point if lead > 0 else with_comma
    doubtful = np.abs(with_point.values - with_comma.values) > 0
    if doubtful.any() and not with_point.words.any():
        problem = "may be thousands or decimals. Pass --decimal . or --decimal , to say which."
        raise table.refusal(name, doubtful, problem)
    return with_point


def measurements(table: Sheet, name: str, parsed: Parsed, advice: str = "") -> np.ndarray:
    """The values of a column that has to hold numbers or missing values."""
    if parsed.words.any():
        raise table.refusal(name, parsed.words, f"is not a plain number.{advice}")
    if np.isinf(parsed.values).any():
        raise table.refusal(name, np.isinf(parsed.values), "is infinite.")
    return parsed.values


def likely_code(known: np.ndarray) -> float | None:
    """A value that repeats, ten times as far from the others as those are wide."""
    low, high = known.min(), known.max()
    is_far = (known > low / 2 + high / 2) == (abs(high) > abs(low))
    far, near = known[is_far], known[~is_far]
    if len(far) < 2 or len(near) < 3:
        return None
    gap, (values, counts) = abs(far[0] - near[0]), np.unique(far[:1000], return_counts=True)
    is_apart = 0 < 10 * np.ptp(near) < gap and 100 * np.ptp(far) < gap
    return float(values[counts.argmax()]) if is_apart and 2 * len(values) <= counts.sum() else None


def is_named_as_id(name: str) -> bool:
    return bool(_ID.fullmatch(name))


def is_identifier(name: str, values: np.ndarray, is_first: bool) -> bool:
    """Whether whole numbers name rows: by the column's name, or by counting down the first."""
    is_named = is_named_as_id(name) or _COUNTER.fullmatch(name)
    if not (is_first or is_named) or np.nansum(np.abs(values % 1)):
        return False
    if _COUNTER.fullmatch(name):
        # Elsewhere, "index" and "NO" may well be measurements.
        return len(np.unique(values)) == len(values) and (is_first or all(np.diff(values) > 0))
    return is_named_as_id(name) or (len(values) >= 10 and all(np.diff(values) == 1))


def is_coded_date(name: str, known: np.ndarray) -> bool:
    """Whether numbers are dates: by the column's name, or as all are of the form 20240131."""
    if _NAMED_AS_DATE.fullmatch(name):
        return True
    if not 19000000 < known.min() < known.max() < 21000000:
        return False
    months, days = np.divmod(known % 10_000, 100)
    return bool(np.isin(months, range(1, 13)).all() and np.isin(days, range(1, 32)).all())


def _filled(words: Words) -> tuple[np.ndarray, np.ndarray]:
    """The levels that say something and their counts, thinned if there are very many."""
    step = len(words.levels) // _JUDGED_LEVELS + 1
    levels, counts = words.levels[::step], words.counts[::step]
    telling = [not (cells.is_missing(own) or _CODE_FOR_MISSING.fullmatch(own)) for own in levels]
    return levels[telling], counts[telling]


def holds_dates(words: Words) -> bool:
    levels = _filled(words)[0]
    return sum(map(cells.is_date, levels)) > 0.8 * len(levels)


def is_meant_as_numbers(words: Words) -> bool:
    """Whether numbers are most of the cells, or most of what the cells say."""
    levels, counts = _filled(words)
    numeric = np.array([cells.means_a_number(level) for level in levels], bool)
    most_cells = 2 * counts[numeric].sum() >= counts.sum() > 0
    return bool(most_cells or 2 * numeric.sum() > max(len(levels), 4))


def why_not_levels(name: str, words: Words) -> str | None:
    """What a text column holds, if not a few levels that recur."""
    filled = words.levels != ""
    lengths = np.array([len(level) for level in words.levels[filled]])
    if len(words.levels) == 1:
        return CONSTANT
    if len(lengths) > MAX_LEVELS and lengths.mean() > _LONGEST_LEVEL:
        return PROSE
    counts = words.counts[filled]
    is_rarely_repeated = 2 * counts[counts == 1].sum() > counts.sum()
    return NAMES if is_rarely_repeated or is_named_as_id(name) else None


def _spelling(level: str) -> str:
    plain = unicodedata.normalize("NFKC", level).casefold().rstrip(".")
    # Short codes, such as genotypes, often do differ by case alone.
    return plain if len(level) > 3 or plain in ("yes", "no") else level


def _usual_spellings(words: Words) -> np.ndarray:
    """For each level, the index of the commonest one that is spelled alike."""
    seen: dict[str, int] = {}
    usual = np.empty(len(words.levels), int)
    for at in np.argsort(-words.counts, kind="stable").tolist():
        usual[at] = seen.setdefault(_spelling(words.levels[at]), at)
    return usual


def respelled(words: Words) -> tuple[Words, list[str]]:
    """The column with "NORTH" and "north." counted as "North", and the spellings so changed."""
    usual = _usual_spellings(words)
    moved = usual != np.arange(len(usual))
    variants = words.levels[np.union1d(np.flatnonzero(moved), usual[moved])]
    # Case means something where it is as in "AaBb".
    if any(at not in (at.lower(), at.upper(), at.title(), at.capitalize()) for at in variants):
        return words, []
    kept, codes = np.unique(usual, return_inverse=True)
    return Words(words.levels[kept], codes[words.codes]), words.levels[moved].tolist()


def learn_levels(name: str, words: Words, with_baseline: bool) -> Levels:
    """The commonest levels, and a pool for the rest."""
    counts, total = np.where(words.levels == POOL, 0, words.counts), len(words.codes)
    common = np.argsort(-counts, kind="stable")[:MAX_LEVELS]
    kept = np.sort(common[counts[common] >= max(2, _RAREST_SHARE * total)])
    levels, sizes = [level or MISSING for level in words.levels[kept]], counts[kept].tolist()
    if rest := total - sum(sizes):
        levels, sizes = [*levels, POOL], [*sizes, rest]
    baseline = levels[int(np.argmax(sizes))] if with_baseline else None
    return Levels(name, levels, [size / total for size in sizes], baseline)


def indicators(rule: Levels, words: Words) -> tuple[np.ndarray, list[str]]:
    """The columns (levels, n) that ``rule`` makes, and the levels that it does not know."""
    places = {level: at for at, level in enumerate(rule.levels)}
    alike = Counter(map(_spelling, rule.levels))
    by_spelling = {_spelling(own): own for own in rule.levels if alike[_spelling(own)] == 1}
    size = len(rule.levels)
    own = [by_spelling.get(_spelling(level), level or MISSING) for level in words.levels]
    codes = np.array([places.get(level, places.get(POOL, size)) for level in own])
    patterns = np.column_stack([np.eye(size), rule.shares])
    patterns = patterns[[level != rule.baseline for level in rule.levels]]
    return patterns[:, codes[words.codes]], [level for level in own if level not in places]


def labels(table: Sheet, name: str, as_written: bool) -> np.ma.MaskedArray:
    """A column of classes or of a numeric outcome, masked where a value is missing."""
    words = cells.words(table.columns[name])
    if not as_written and not (parsed := parse(table, name)).words.any():
        values = measurements(table, name, parsed)
        missing, known = np.isnan(values), np.nan_to_num(values)
        if not missing.all() and np.abs(known).max() < 2**53:
            return np.ma.MaskedArray(values if (known % 1).any() else known.astype(int), missing)
    usual = _usual_spellings(words)[words.codes]
    if not as_written and (stray := usual != words.codes).any():
        problem = (
            f"looks like another spelling of {words.levels[usual[stray][0]]!r}. Correct it, or "
            f"pass --text {name!r} to take the labels as written."
        )
        raise table.refusal(name, stray, problem)
    return np.ma.MaskedArray(words.cells, words.cells == "")
