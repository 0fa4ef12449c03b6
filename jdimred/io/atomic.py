"""Writing that leaves either the whole result or what was there before."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def _scratch(inside: Path) -> Iterator[Path]:
    """A folder on the target's file system, from which a move is one step."""
    folder = Path(tempfile.mkdtemp(prefix=".jdimred-", dir=inside))
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once the block has ended without an error."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent}.")
    with _scratch(path.parent) as scratch:
        with (scratch / path.name).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, file.name)
        os.replace(file.name, path)


@contextmanager
def new_files(folder: Path, replaced: Iterable[str] = ()) -> Iterator[Path]:
    """A folder whose files move to ``folder`` once the block has ended without an error.

    Of the files already there, those named in ``replaced`` are removed and the others stay.
    """
    existed = folder.is_dir()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _scratch(folder if existed else folder.parent) as scratch:
        staged = scratch / "files"
        staged.mkdir()
        yield staged
        if not existed:
            staged.rename(folder)
            return
        written = {path.name for path in staged.iterdir()}
        for name in written:
            os.replace(staged / name, folder / name)
        for name in set(replaced) - written:
            (folder / name).unlink(missing_ok=True)
