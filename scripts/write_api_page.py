"""Write docs/api.md from the docstrings. A test fails when it is out of date.

python3 run.py script write_api_page
"""

import inspect
import re
import textwrap
from pathlib import Path

import jdimred
from jdimred import core, plot

PAGE = Path(__file__).parents[1] / "docs/api.md"
VERBS = re.compile(
    r"fit.*|.*transform|predict.*|decision_function|score_samples|merge|rotate"
    r"|vif|kmo|bartlett_sphericity|parallel_analysis"
)
INTRODUCTION = """# API

`python3 run.py script write_api_page` writes this page from the docstrings. In shapes, n counts
rows, d columns, k axes and K classes. Examples take `jdimred`, its `core` and `plot`, and
scikit-learn's `load_iris` and `load_wine` as imported.

An estimator accepts every keyword of the class of scikit-learn or umap-learn that it replaces.
Those under "No effect" only tune that library's solver. Those under "Only the default" would change
the result, and any other value is refused by name.
"""


def prose(text):
    """reStructuredText's literals as Markdown's, with examples and equations kept as they are."""
    text = re.sub(r"::\n", ":\n", text).replace("``", "`")
    parts = re.split(r"(`[^`]*`|^    .*$)", text, flags=re.MULTILINE)
    parts[::2] = [part.replace("<", "&lt;") for part in parts[::2]]
    return "".join(parts)


def entries(section):
    """A numpydoc list as a Markdown one."""
    items = []
    for head, body in re.findall(r"^(\S.*)((?:\n +.*)*)", section, re.MULTILINE):
        names, _, kind = head.partition(" : ")
        parts = [prose(part) for part in (kind, " ".join(body.split())) if part]
        items.append(f"- `{names}`" + ": " * bool(parts) + ". ".join(parts))
    return "\n".join(items)


def described(item):
    summary, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(item), flags=re.MULTILINE)
    blocks = [prose(summary.strip())]
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        if title in ("Parameters", "Attributes", "Returns", "Raises"):
            listed, _, after = text.strip().partition("\n\n")
            blocks += [f"**{title}**", entries(listed), prose(after)]
        elif title == "Examples":
            blocks.append(f"```pycon\n{text.strip()}\n```")
        else:
            blocks += [f"**{title}**", prose(text.strip())]
    return [block for block in blocks if block]


def call(name, function):
    """The signature without annotations, which differ between versions of the dependencies."""
    parameters = [
        own.replace(annotation=own.empty)
        for own in inspect.signature(function).parameters.values()
        if own.name != "self"
    ]
    return name + re.sub(r"=<.*?>(?=[,)])", "=...", str(inspect.Signature(parameters)))


def methods(cls):
    """The public methods that jdimred defines, rather than scikit-learn."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jdimred")]
    names = {name for base in ours for name in vars(base) if not name.startswith(("_", "set_"))}
    return [name for name in sorted(names) if inspect.isfunction(getattr(cls, name))]


def entry(name, item, aliases=()):
    signature = textwrap.fill(call(name, item), 100, subsequent_indent="    ")
    blocks = [f"### {name}", f"```text\n{signature}\n```", *described(item)]
    blocks += [f"Also named `{alias}`." for alias in aliases]
    if inspect.isclass(item):
        for title, names in (("No effect", "_unused"), ("Only the default", "_refused")):
            if found := getattr(item, names, None):
                blocks.append(f"**{title}:** {', '.join(f'`{own}`' for own in found)}")
        calls = [f"`{call(own, getattr(item, own))}`" for own in methods(item)]
        blocks.append(f"**Methods:** {', '.join(calls)}")
    return blocks


def core_module(module):
    """The first line of each of its main functions; `help` gives the rest."""
    lines = [
        f"- `{call(name, own)}`: {prose(inspect.getdoc(own).splitlines()[0])}"
        for name, own in vars(module).items()
        if VERBS.fullmatch(name) and callable(own)
    ]
    return [
        f"### {module.__name__.removeprefix('jdimred.')}",
        *described(module),
        "\n".join(lines),
    ] * bool(lines)


def render():
    public = {name: getattr(jdimred, name) for name in sorted(jdimred.__all__)}
    blocks = [INTRODUCTION.strip()]
    for title, is_kind in (("Estimators", inspect.isclass), ("Functions", inspect.isfunction)):
        blocks.append(f"## {title}")
        for name, item in public.items():
            if is_kind(item) and name == item.__name__:
                aliases = [other for other, own in public.items() if own is item and other != name]
                blocks += entry(name, item, aliases)
    blocks += ["## Plots", *described(plot)]
    for name, item in inspect.getmembers(plot, inspect.isfunction):
        blocks += entry(f"plot.{name}", item)
    blocks += ["## Core", *described(core)]
    for name, module in inspect.getmembers(core, inspect.ismodule):
        if not name.startswith("_"):
            blocks += core_module(module)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
