"""Saved models: arrays and a JSON manifest in one npz file. docs/saving.md gives the format."""

import dataclasses
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jdimred
from jdimred.io import atomic
from jdimred.io.saved.upgrades import UPGRADES
from jdimred.io.saved.values import Reader, Writer

FORMAT = "jdimred"
MANIFEST = "manifest.json"


def save(
    estimator: Any, path: str | os.PathLike[str], *, code: Mapping[str, Any] | None = None
) -> None:
    """Write an estimator or a `Batched`, fitted or not, to a file that later versions open too.

    The file holds arrays and JSON, and no pickle. If writing fails, ``path`` is left as it was.

    Parameters
    ----------
    estimator : a jdimred estimator, or the result of `control_limits`
    path : path
        Taken as it is; ".npz" is the usual ending.
    code : dict, optional
        Names for what the estimator holds that is not data, such as a kernel function or an
        optimiser. Only the name is stored, and `load` has to be given the object again.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.save(jdimred.PCA(2).fit(X), "pca.npz")
    """
    if not (hasattr(type(estimator), "get_params") or dataclasses.is_dataclass(type(estimator))):
        raise TypeError(f"save(estimator, path) needs an estimator first, got {estimator!r:.80}.")
    writer = Writer(code or {})
    manifest = {
        "format": FORMAT,
        "version": len(UPGRADES) + 1,
        "written_by": jdimred.__version__,
        "estimator": writer.encode(estimator, type(estimator).__name__),
    }
    with atomic.new_file(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        # An entry made from a bare ZipInfo has a fixed date, so equal models give equal files.
        text = json.dumps(manifest, indent=1, allow_nan=False)
        archive.writestr(zipfile.ZipInfo(MANIFEST), text)
        for name, array in writer.arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def _manifest(archive: zipfile.ZipFile, path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(archive.read(MANIFEST))
    except (KeyError, ValueError):
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is not a model saved by jdimred.")
    version = manifest.get("version")
    if not isinstance(version, int) or not 1 <= version <= len(UPGRADES) + 1:
        raise ValueError(
            f"{path} has format version {version!r}, from jdimred {manifest.get('written_by')}. "
            f"This is jdimred {jdimred.__version__}, which reads up to version "
            f"{len(UPGRADES) + 1}: upgrade it."
        )
    return manifest


def _arrays(archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
    arrays = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            with archive.open(name) as entry:
                try:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(entry)
                except (ValueError, MemoryError) as error:
                    raise zipfile.BadZipFile(f"{name}: {error}") from error
                # The checksum is only compared at the end of an entry.
                if entry.read(1):
                    raise zipfile.BadZipFile(f"{name} is longer than its array")
    return arrays


def load(path: str | os.PathLike[str], *, code: Mapping[str, Any] | None = None) -> Any:
    """The estimator that `save` wrote, with its arrays on the host.

    A file can only name classes from a fixed list, so opening one runs none of its author's code.

    Parameters
    ----------
    path : path
    code : dict, optional
        The objects that were named in `save`.

    Raises
    ------
    ValueError
        If the file is damaged, is not a saved model, or comes from a newer format.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.save(jdimred.LDA().fit(X, y), "lda.npz")
    >>> jdimred.load("lda.npz").score(X, y)
    0.98
    """
    path = Path(path)
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{path} is not a model saved by jdimred.")
        try:
            with zipfile.ZipFile(file) as archive:
                manifest, arrays = _manifest(archive, path), _arrays(archive)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise ValueError(f"{path} is cut short or damaged ({error}).") from error
    try:
        for upgrade in UPGRADES[manifest["version"] - 1 :]:
            upgrade(manifest, arrays)
        return Reader(arrays, code or {}).decode(manifest["estimator"])
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{path} has a damaged manifest ({error!r}).") from error
