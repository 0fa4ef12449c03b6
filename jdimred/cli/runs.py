"""Take each file through a command. One that fails is reported, and the others go on."""

import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from jdimred.cli import applying, comparing, methods, outputs, summary, supervised
from jdimred.cli.options import Files, Training
from jdimred.cli.result import Result
from jdimred.io import tables

_SPARSE = ("pca", "svd", "lda")
Analysis = Callable[[tables.Sheet, str], Result]


def _report(error: Exception, source: str | None = None) -> str:
    """Print the error as one line, and give its reason."""
    if sys.flags.dev_mode:
        traceback.print_exception(error)
    reason = re.sub(r"\bn_(components|features_to_select)[= ]", "-k ", " ".join(str(error).split()))
    if isinstance(error, OSError) and error.strerror and error.filename:
        reason = f"{error.strerror}: {error.filename}"
    elif not (isinstance(error, MemoryError | OSError | ValueError) and reason):
        reason = f"{type(error).__name__}: {reason}"
    line = f"Error: {source}: {reason}" if source else f"Error: {reason}"
    print(summary.printable(line), file=sys.stderr)
    return reason


def _sources(given: list[str]) -> list[str]:
    """The files, with each folder replaced by the tables directly in it."""
    sources = []
    for source in given:
        path = Path(source)
        found = sorted(filter(tables.is_table, path.iterdir())) if path.is_dir() else []
        # A folder of results may have been named after a bundled table.
        if not path.is_dir() or (source in tables.BUNDLED and (path / "summary.json").exists()):
            sources.append(source)
        elif found:
            sources += map(str, found)
            others = (own.name for own in path.iterdir() if own.is_file() and own not in found)
            if skipped := sorted(name for name in others if not name.startswith((".", "~$"))):
                step = f"Skipped in {source}, as not known to be tables"
                summary.show_lines(*tables.described({step: skipped}))
        else:
            raise ValueError(f"The folder {source} holds no tables.")
    return list(dict.fromkeys(sources))


def _folders(sources: list[str], out: Path) -> list[Path]:
    """A folder for each file, distinct also where the file system ignores case."""
    taken, folders = {outputs.COMPARISON}, []
    for source in sources:
        stem = Path(Path(source).name.removesuffix(".gz")).stem.strip(". ") or "table"
        numbered = chain([stem], (f"{stem}-{count}" for count in range(2, len(sources) + 2)))
        name = next(own for own in numbered if own.casefold() not in taken)
        taken.add(name.casefold())
        folders.append(out / name)
    return folders


def _require_writable(shared: Files, sources: list[str], targets: list[tuple[Path, Any]]) -> None:
    inputs = {Path(source).resolve() for source in sources}
    for folder, names in targets:
        if read := [name for name in names if (folder / name).resolve() in inputs]:
            raise ValueError(f"The results would replace {folder / read[0]}. Pass another --out.")
        outputs.require_free(folder, names, shared.overwrite)


def _destinations(shared: Files, sources: list[str], is_batch: bool) -> list[Path | None]:
    """Where each file's results go, checked before any work is done."""
    if shared.out is None:
        return [None] * len(sources)
    folders = _folders(sources, shared.out) if is_batch else [shared.out]
    targets = [(shared.out, (outputs.COMPARISON,))] if is_batch else []
    _require_writable(shared, sources, [*targets, *((own, outputs.NAMES) for own in folders)])
    return list(folders)


def _read(shared: Files, source: str) -> tables.Sheet:
    options = tables.Options(*(getattr(shared, own.name) for own in fields(tables.Options)))
    return tables.read(source, options)


def _choices(shared: Training, source: str) -> tables.Choices:
    label = shared.label or (None if Path(source).is_file() else tables.BUNDLED.get(source))
    named = shared.drop or (), shared.text or (), shared.number or ()
    return tables.Choices(label, *named, levels=shared.levels or ())


def _one(shared: Files, source: str, folder: Path | None, analyse: Analysis, run: dict) -> Result:

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = analyse(_read(shared, source), source)
        cautions = (own for own in caught if issubclass(own.category, UserWarning))
        result.cautions += dict.fromkeys(str(own.message) for own in cautions)
    if folder is not None:
        outputs.write(result, folder, {"file": source} | run, getattr(shared, "figures", False))
    return result


def _each(shared: Files, analyse: Analysis, run: dict[str, Any]) -> int:
    """The exit status: 1 if anything failed."""
    sources = _sources(shared.files)
    is_batch, rows = len(sources) > 1 or sources != shared.files[:1], []
    for source, folder in zip(sources, _destinations(shared, sources, is_batch), strict=True):
        try:
            result = _one(shared, source, folder, analyse, run)
        except Exception as error:
            rows.append({"file": source, "error": _report(error, source)})
            continue
        if is_batch:
            summary.show_steps(result, f"{source}: ")
        else:
            summary.show(result)
        shape = dict(zip(("rows", "columns"), result.data.features.shape, strict=True))
        rows.append({"file": source} | shape | result.facts)
        del result
    if is_batch:
        summary.show_comparison(rows)
        if shared.out is not None:
            outputs.write_comparison(rows, shared.out)
    if shared.out is not None and not all("error" in row for row in rows):
        print(summary.printable(f"Results are in {shared.out}"))
    return int(any("error" in row for row in rows))


@contextmanager
def reporting() -> Iterator[None]:
    """End with one line, and the status 1, for a mistake of the user's."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        _report(error)
        raise SystemExit(1) from None


@reporting()
def fit(shared: Training, command: str, settings: dict[str, Any]) -> int:
    method, k = getattr(methods, command, None) or getattr(supervised, command), settings.get("k")
    if k is not None and k == int(k):
        settings["k"] = int(k)
    if settings.get("rotation") == "none":
        settings["rotation"] = None

    def analyse(table: tables.Sheet, source: str) -> Result:
        choices = replace(_choices(shared, source), for_correlations=command == "fa")
        choices = replace(choices, targets=settings.get("target") or (), sparse=command in _SPARSE)
        is_matrix = command in ("pca", "fa") and tables.complete_matrix(table)
        if is_matrix and command == "pca":
            return method(tables.prepare(table, choices), is_matrix=True, **settings)
        if is_matrix and not settings.get("n_samples"):
            raise ValueError(
                "This is a correlation or covariance matrix, not a table of observations. "
                "To factor it, run: jdimred fa FILE --n-samples N"
            )
        return method(tables.prepare(table, choices), **settings)

    return _each(shared, analyse, {"command": command, "settings": settings})


@reporting()
def apply(shared: Files, path: Path) -> int:
    model, run = applying.open_model(path), {"command": "apply", "model": str(path)}
    return _each(shared, lambda table, _: applying.apply(model, table, shared.label), run)


@reporting()
def compare(shared: Training, names: list[str], cv: int, scoring: str) -> int:
    def prepared(source: str) -> tables.Prepared:
        return tables.prepare(_read(shared, source), _choices(shared, source))

    sources = _sources(shared.files)
    if shared.out is not None:
        _require_writable(shared, sources, [(shared.out, comparing.NAMES)])
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        found = comparing.compare(sources, prepared, names, cv, scoring)
    summary.show_lines(*(str(own.message) for own in caught if "need a look" in str(own.message)))
    for source, reason in dict.fromkeys((cell[0], text) for cell, text in found.errors.items()):
        _report(ValueError(reason), source)
    comparing.show(found)
    if shared.out is not None:
        comparing.write(found, shared.out, shared.figures)
        summary.show_lines(f"Results are in {shared.out}")
    return int(bool(found.errors))
