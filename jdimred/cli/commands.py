"""Commands and their options. Libraries load inside a command, so ``--help`` is quick."""

import warnings
from typing import Annotated, Any

import typer

import jdimred

app = typer.Typer(
    help="Dimensionality reduction of a table.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Source = Annotated[str, typer.Argument(metavar="FILE", help="A CSV file, or iris or usarrests.")]
Label = Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of class labels.")]
Count = Annotated[int | None, typer.Option("-k", min=1, help="How many axes to keep.")]


def _run(method: str, source: str, label: str | None, **settings: Any) -> None:
    from jdimred.cli import summary
    from jdimred.io import tables

    try:
        table = tables.load(source, label)
        if table.labels is None and method != "PCA":
            raise ValueError(f"{method} needs classes: name their column with --label.")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            model = getattr(jdimred, method)(**settings).fit(table.features, table.labels)
    except (OSError, EOFError, ValueError) as error:
        typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None
    summary.show(method, model, table, [str(warning.message) for warning in caught])


@app.command()
def pca(
    source: Source,
    label: Label = None,
    k: Count = None,
    standardize: Annotated[bool, typer.Option(help="Give every column variance 1.")] = False,
) -> None:
    """Principal components: the directions of most variance."""
    _run("PCA", source, label, n_components=k, standardize=standardize)


@app.command()
def lda(source: Source, label: Label = None, k: Count = None) -> None:
    """Linear discriminants: the directions that best separate the classes."""
    _run("LDA", source, label, n_components=k)


@app.command()
def gda(source: Source, label: Label = None, k: Count = None) -> None:
    """Kernel discriminants, for classes that no plane separates."""
    _run("GDA", source, label, n_components=k)
