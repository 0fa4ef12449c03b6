import doctest
import inspect
import runpy

import pytest
from matplotlib import pyplot
from sklearn.datasets import load_iris, load_wine

import jdimred
from jdimred import core, plot
from tests.helpers import ROOT, examples_of

PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]
PUBLIC = [getattr(jdimred, name) for name in jdimred.__all__]
PUBLIC += [function for _, function in inspect.getmembers(plot, inspect.isfunction)]
PUBLIC += [method.fit for method in (core.pca, core.lda, core.gda, core.factor)]


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.usually("README|methods|batches|data")
def test_the_examples_run(page):
    assert any(not name.startswith("__") for name in examples_of(page))


@pytest.mark.parametrize("item", dict.fromkeys(PUBLIC), ids=lambda item: item.__name__)
@pytest.mark.usually("^(?!Forest|TSNE|UMAP|compar|validation|time_c|fit[23])")
def test_each_public_name_has_an_example_that_gives_what_it_shows(item, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {
        own.__name__.split(".")[-1]: own for own in (jdimred, core, plot, load_iris, load_wine)
    }
    example = doctest.DocTestParser().get_doctest(item.__doc__, names, item.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    pyplot.close("all")
    assert attempted
    assert not failed


def test_the_status_flags_are_public():
    assert core.Status.NON_FINITE & core.FATAL


@pytest.mark.parametrize("script", ["learn_kernel_widths", "train_fisher_encoder"])
@pytest.mark.exhaustive
def test_descent_through_a_fit_improves_it(script):
    before, after = runpy.run_path(str(ROOT / "scripts" / f"{script}.py"))["main"]()
    assert before < 0.85 < 0.95 < after
