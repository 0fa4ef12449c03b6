import re
import runpy

import pytest

from tests.helpers import ROOT

EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page):
    exec(compile(EXAMPLES[page], page, "exec"), {})


@pytest.mark.parametrize("script", ["learn_kernel_widths", "train_fisher_encoder"])
def test_descent_through_a_fit_improves_it(script):
    before, after = runpy.run_path(str(ROOT / "scripts" / f"{script}.py"))["main"]()
    assert before < 0.85 < 0.95 < after
