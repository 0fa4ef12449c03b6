"""Commands and their own options. Libraries load inside a command, so ``--help`` is quick."""

import gc
import platform
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import jdimred
from jdimred.cli.options import Files, Training, with_shared

app = typer.Typer(
    help="Dimensionality reduction of tables: CSV, xlsx, Parquet, NumPy, ARFF and more.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _count(meaning: str) -> Any:
    return Option("-k", min=1, metavar="N", help=meaning)


Axes = Annotated[int | None, _count("How many axes to keep.")]
_SHARE = "Axes to keep (up to 10), or a share such as 0.9."
AxesOrShare = Annotated[float | None, Option("-k", min=0, metavar="N", help=_SHARE)]
_MODEL = Argument(help="A model.npz, or the folder it is in.")
_METHODS = "lda, shrunk-lda, pca+lda, qda or gda; by default all. May be repeated."
_MATRIX = "FILE is a correlation matrix of N rows."
Dimensions = Annotated[int, _count("The dimensions of the map.")]
Standardize = Annotated[bool, Option("--standardize", help="Give every column variance 1.")]
Folds = Annotated[int | None, Option(min=2, metavar="FOLDS", help="Cross-validate the model.")]
Seed = Annotated[int | None, Option(min=0, metavar="N", help="Without it, a fixed one is used.")]


Targets = Annotated[list[str] | None, Option(metavar="COLUMN", help="Of y. May be repeated.")]
Components = Annotated[int | None, _count("How many components; by default, cross-validated.")]
Share = Annotated[float, Option(min=0, max=1, metavar="SHARE")]
Rotation = Literal[
    "none", "varimax", "quartimax", "equamax", "promax", "oblimin", "geomin", "bifactor"
]
Search = Literal["forward", "backward", "rfe", "forest", "score", "variance", "vif"]


def _runs() -> Any:
    """Load the libraries. Their objects all stay, so searching them for garbage only costs time."""
    from jdimred.cli import runs

    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    return runs


def _fits(declared: Callable[..., None]) -> None:
    """Make a command of a declaration of options. It runs the function of the same name."""

    @wraps(declared)
    def command(shared: Training, **settings: Any) -> None:
        raise typer.Exit(_runs().fit(shared, declared.__name__, settings))

    app.command()(with_shared(command))


@_fits
def pca(
    shared: Training,
    k: AxesOrShare = None,
    standardize: Standardize = False,
    rotation: Rotation = "none",
) -> None:
    """Principal components: the directions of most variance."""


@_fits
def svd(shared: Training, k: Axes = None) -> None:
    """Singular vectors: the best low-rank table, without centring."""


@_fits
def lda(shared: Training, k: Axes = None, cv: Folds = None) -> None:
    """Linear discriminants: the directions that separate classes."""


@_fits
def gda(
    shared: Training,
    k: Axes = None,
    kernel: Literal["rbf", "poly", "linear"] = "rbf",
    standardize: Standardize = False,
    cv: Folds = None,
) -> None:
    """Kernel discriminants, for classes that no plane separates."""


@_fits
def qda(shared: Training, pooling: Share = 0, shrinkage: Share = 0, cv: Folds = None) -> None:
    """Quadratic discriminants, for classes that differ in spread."""


@_fits
def slda(
    shared: Training,
    k: Annotated[int | None, _count("How many columns to use.")] = None,
    penalty: Share = 0.3,
    cv: Folds = None,
) -> None:
    """Sparse linear discriminants, which use few columns."""


@_fits
def pls(
    shared: Training,
    k: Components = None,
    target: Targets = None,
    standardize: Standardize = False,
    cv: Folds = None,
) -> None:
    """Partial least squares regression of the label, or of several targets."""


@_fits
def plsda(
    shared: Training, k: Components = None, standardize: Standardize = False, cv: Folds = None
) -> None:
    """Partial least squares for classes."""


@_fits
def cca(shared: Training, k: Axes = None, target: Targets = None) -> None:
    """Canonical correlations of the targets with the other columns."""


@_fits
def fa(
    shared: Training,
    k: Annotated[int | None, _count("How many factors; by default, parallel analysis.")] = None,
    rotation: Rotation = "varimax",
    method: Literal["ml", "minres", "pa"] = "ml",
    correlation: Literal["pearson", "polychoric"] = "pearson",
    n_init: Annotated[int, Option(min=1, metavar="N", help="How many starts to try.")] = 1,
    n_samples: Annotated[int | None, Option(min=3, metavar="N", help=_MATRIX)] = None,
) -> None:
    """Factor analysis: the common causes behind correlations."""


@_fits
def tsne(
    shared: Training,
    k: Dimensions = 2,
    perplexity: Annotated[float, Option(metavar="N", help="Neighbours that count.")] = 30,
    standardize: Standardize = False,
    seed: Seed = None,
) -> None:
    """A t-SNE map, in which neighbours stay together."""


@_fits
def umap(
    shared: Training,
    k: Dimensions = 2,
    neighbors: Annotated[int, Option(min=2, metavar="N", help="Neighbours that count.")] = 15,
    min_dist: Annotated[float, Option(metavar="D", help="How closely points may pack.")] = 0.1,
    standardize: Standardize = False,
    seed: Seed = None,
) -> None:
    """A UMAP map, in which neighbours stay together."""


@_fits
def select(
    shared: Training,
    k: Annotated[int | None, _count("How many columns to keep.")] = None,
    method: Annotated[Search, Option(help="variance and vif need no label.")] = "forward",
    seed: Seed = None,
) -> None:
    """Keep the columns that matter, as they are."""


@app.command()
@with_shared
def apply(shared: Files, model: Annotated[Path, _MODEL]) -> None:
    """Project or classify new rows with a saved model."""
    raise typer.Exit(_runs().apply(shared, model))


@app.command()
@with_shared
def compare(
    shared: Training,
    method: Annotated[list[str] | None, Option(metavar="NAME", help=_METHODS)] = None,
    cv: Annotated[int, Option(min=2, metavar="FOLDS", help="How many folds.")] = 5,
    scoring: Annotated[str, Option(metavar="NAME", help="A scorer of scikit-learn.")] = "accuracy",
) -> None:
    """Rank classifiers by cross-validation over many files."""
    raise typer.Exit(_runs().compare(shared, method or [], cv, scoring))


@app.command()
def tune() -> None:
    """Find the quickest block sizes and solvers for this device, and keep them."""
    with _runs().reporting():
        from jdimred.cli import tuner

        tuner.tune(typer.echo)


@app.command()
def info() -> None:
    """Show the device, its tuning and the versions in use."""
    import jax

    from jdimred._numerics.tuning import cache_folder, stored

    devices = jax.devices()
    tuned = ", ".join(f"{name}={value}" for name, value in stored(devices[0]).items())
    lines = {
        "jdimred": jdimred.__version__,
        "Python": platform.python_version(),
        **{name: version(name) for name in ("jax", "jaxlib", "numpy", "scikit-learn", "pyarrow")},
        "Device": f"{len(devices)} x {devices[0].device_kind} ({devices[0].platform})",
        "Cache": cache_folder() or "none",
        "Tuning": tuned or "the defaults",
    }
    for name, value in lines.items():
        typer.echo(f"{name:<14}{value}")
