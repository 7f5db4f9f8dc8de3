"""The code that users read has to run."""

import re
import runpy
from pathlib import Path

import pytest

import jaxmdp

ROOT = Path(__file__).parent.parent
CODE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if CODE.search(page.read_text(encoding="utf-8"))
]

pytestmark = pytest.mark.usefixtures("default_promotion")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_assertions_in_a_page_hold(page):
    code = "\n".join(CODE.findall(page.read_text(encoding="utf-8")))
    assert "assert" in code
    exec(compile(code, page.name, "exec"), {})


def test_quick_start(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    printed = capsys.readouterr().out
    assert "CONVERGED" in printed
    assert "2,000 converged" in printed
    learned, optimal = map(float, re.findall(r"\d+\.\d+$", printed, re.MULTILINE)[-2:])
    assert optimal - 0.01 < learned <= optimal


@pytest.mark.parametrize("name", ["", "chains", "interop", "learning", "plot", "pomdp", "problems"])
def test_every_export_is_documented(name):
    namespace = getattr(jaxmdp, name) if name else jaxmdp
    assert all(getattr(namespace, name).__doc__ for name in namespace.__all__)
