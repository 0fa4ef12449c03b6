"""The options that all commands share."""

import codecs
import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise typer.BadParameter("unknown; try cp1252, latin-1 or utf-16.") from None


def _separator(text: str | None) -> str | None:
    text = "\t" if text in ("tab", r"\t") else text
    if text is not None and not (len(text) == 1 and text.isascii()):
        raise typer.BadParameter("give one character, or 'tab'.")
    return text


def _decimal(text: str | None) -> str | None:
    if text not in (None, ".", ","):
        raise typer.BadParameter("give . or ,")
    return text


def _option(metavar: str, meaning: str, check: Any = None, least: int | None = None) -> Any:
    return Option(metavar=metavar, help=meaning, callback=check, min=least)


def _columns(purpose: str) -> Any:
    return _option("COLUMN", f"{purpose} May be repeated.")


_FILES = Argument(metavar="FILE", help="Tables, folders of them, iris or usarrests.")
_HEADER = _option("ROW", "The row of column names; 0 for none.", least=0)
_LEVELS = _option("A,B,C", "Answers in words, from low to high. May be repeated.")
_NUMBER = _columns("Keep a column that looks like IDs or dates.")


@dataclass(frozen=True, kw_only=True)
class Files:
    """Which files to read, how, and where their results go."""

    files: Annotated[list[str], _FILES]
    label: Annotated[str | None, _option("COLUMN", "The column of classes or outcomes.")] = None
    out: Annotated[Path | None, _option("DIR", "Write the results here.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results.")] = False
    separator: Annotated[str | None, _option("CHAR", "What separates cells.", _separator)] = None
    decimal: Annotated[str | None, _option(".|,", "The decimal mark.", _decimal)] = None
    header: Annotated[int | None, _HEADER] = None
    encoding: Annotated[str, _option("NAME", "That of a text file.", _encoding)] = "utf-8"
    sheet: Annotated[str | None, _option("NAME", "The xlsx's sheet, or the npz's array.")] = None
    transpose: Annotated[bool, Option("--transpose", help="Samples are in columns.")] = False
    na: Annotated[list[str] | None, _option("VALUE", "A code for missing. May be repeated.")] = None


@dataclass(frozen=True, kw_only=True)
class Training(Files):
    """Also what part each column plays in a fit."""

    drop: Annotated[list[str] | None, _columns("Set a column aside.")] = None
    text: Annotated[list[str] | None, _columns("Take a column's values as categories.")] = None
    number: Annotated[list[str] | None, _NUMBER] = None
    levels: Annotated[list[str] | None, _LEVELS] = None
    figures: Annotated[bool, Option(help="Draw figures under --out.")] = True


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of the command's first parameter as parameters of their own."""
    first, *own = inspect.signature(command).parameters.values()
    names = [field.name for field in dataclasses.fields(first.annotation)]
    files, label, *rest = inspect.signature(first.annotation).parameters.values()

    def gathered(**given: Any) -> None:
        command(first.annotation(**{name: given.pop(name) for name in names}), **given)

    # Typer orders arguments and help as the signature does.
    arguments = [parameter for parameter in own if parameter.default is parameter.empty]
    ordered = [*arguments, files, label, *own[len(arguments) :], *rest]
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in ordered]
    gathered.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    gathered.__name__, gathered.__doc__ = command.__name__, command.__doc__
    return gathered
