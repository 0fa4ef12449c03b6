"""Commands and their own options. Libraries load inside a command, so ``--help`` is quick."""

import gc
import os
import platform
from collections.abc import Callable
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import jdimred
from jdimred.cli.options import Files, Training, with_shared

app = typer.Typer(
    help="Dimensionality reduction of tables: CSV, TSV, Parquet, xlsx, npy or npz.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _count(meaning: str) -> Any:
    return Option("-k", min=1, metavar="N", help=meaning)


Axes = Annotated[int | None, _count("How many axes to keep.")]
Dimensions = Annotated[int, _count("The dimensions of the map.")]
Standardize = Annotated[bool, Option("--standardize", help="Give every column variance 1.")]
Folds = Annotated[int | None, Option(min=2, metavar="FOLDS", help="Cross-validate the accuracy.")]
Seed = Annotated[int | None, Option(min=0, metavar="N", help="Without it, a fixed one is used.")]


class Kernel(StrEnum):
    rbf = "rbf"
    poly = "poly"
    linear = "linear"


class Rotation(StrEnum):
    none = "none"
    varimax = "varimax"
    quartimax = "quartimax"
    equamax = "equamax"
    promax = "promax"
    oblimin = "oblimin"
    geomin = "geomin"


class Extraction(StrEnum):
    ml = "ml"
    minres = "minres"


class Search(StrEnum):
    forward = "forward"
    backward = "backward"
    rfe = "rfe"
    forest = "forest"
    score = "score"
    variance = "variance"
    vif = "vif"


def _command(function: Callable[..., None]) -> None:
    app.command()(with_shared(function))


def _runs() -> Any:
    """Load the libraries. Their objects all stay, so searching them for garbage only costs time."""
    from jdimred.cli import runs

    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    return runs


def _fit(shared: Training, command: str, **settings: Any) -> None:
    raise typer.Exit(_runs().fit(shared, command, settings))


@_command
def pca(
    shared: Training,
    k: Annotated[
        float | None,
        Option("-k", min=0, metavar="N", help="Axes to keep (up to 10), or a share such as 0.9."),
    ] = None,
    standardize: Standardize = False,
) -> None:
    """Principal components: the directions of most variance."""
    _fit(
        shared, "pca", k=int(k) if k is not None and k.is_integer() else k, standardize=standardize
    )


@_command
def svd(shared: Training, k: Axes = None) -> None:
    """Singular vectors: the best low-rank table, without centring."""
    _fit(shared, "svd", k=k)


@_command
def lda(shared: Training, k: Axes = None, cv: Folds = None) -> None:
    """Linear discriminants: the directions that separate classes."""
    _fit(shared, "lda", k=k, cv=cv)


@_command
def gda(
    shared: Training,
    k: Axes = None,
    kernel: Kernel = Kernel.rbf,
    standardize: Standardize = False,
    cv: Folds = None,
) -> None:
    """Kernel discriminants, for classes that no plane separates."""
    _fit(shared, "gda", k=k, kernel=kernel.value, standardize=standardize, cv=cv)


@_command
def fa(
    shared: Training,
    k: Annotated[int | None, _count("How many factors; by default, parallel analysis.")] = None,
    rotation: Rotation = Rotation.varimax,
    method: Extraction = Extraction.ml,
    n_samples: Annotated[
        int | None, Option(min=3, metavar="N", help="FILE is a correlation matrix of N rows.")
    ] = None,
) -> None:
    """Factor analysis: the common causes behind correlations."""
    turn = None if rotation is Rotation.none else rotation.value
    _fit(shared, "fa", k=k, rotation=turn, method=method.value, n_samples=n_samples)


@_command
def tsne(
    shared: Training,
    k: Dimensions = 2,
    perplexity: Annotated[float, Option(metavar="N", help="Neighbours that count.")] = 30,
    standardize: Standardize = False,
    seed: Seed = None,
) -> None:
    """A t-SNE map, in which neighbours stay together."""
    _fit(shared, "tsne", k=k, perplexity=perplexity, standardize=standardize, seed=seed)


@_command
def umap(
    shared: Training,
    k: Dimensions = 2,
    neighbors: Annotated[int, Option(min=2, metavar="N", help="Neighbours that count.")] = 15,
    min_dist: Annotated[float, Option(metavar="D", help="How closely points may pack.")] = 0.1,
    standardize: Standardize = False,
    seed: Seed = None,
) -> None:
    """A UMAP map, in which neighbours stay together."""
    _fit(
        shared,
        "umap",
        k=k,
        neighbors=neighbors,
        min_dist=min_dist,
        standardize=standardize,
        seed=seed,
    )


@_command
def select(
    shared: Training,
    k: Annotated[int | None, _count("How many columns to keep.")] = None,
    method: Annotated[Search, Option(help="variance and vif need no label.")] = Search.forward,
    seed: Seed = None,
) -> None:
    """Keep the columns that matter, as they are."""
    _fit(shared, "select", k=k, method=method.value, seed=seed)


@_command
def apply(
    shared: Files, model: Annotated[Path, Argument(help="A model.npz, or the folder it is in.")]
) -> None:
    """Project or classify new rows with a saved model."""
    raise typer.Exit(_runs().apply(shared, model))


@app.command()
def info() -> None:
    """Show the device and the versions in use."""
    import jax

    devices = jax.devices()
    lines = {
        "jdimred": jdimred.__version__,
        "Python": platform.python_version(),
        **{name: version(name) for name in ("jax", "jaxlib", "numpy", "scikit-learn", "pyarrow")},
        "Device": f"{len(devices)} x {devices[0].device_kind} ({devices[0].platform})",
        "Cache": os.environ.get("JAX_COMPILATION_CACHE_DIR") or "none",
    }
    for name, value in lines.items():
        typer.echo(f"{name:<14}{value}")
