"""The Python in the README and the docs runs. The blocks of a page share their variables."""

import re

import pytest
from toolchain import ROOT

README, DOCS = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [README, *(page for page in DOCS if "```python" in page.read_text())], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, device, monkeypatch, tmp_path):
    monkeypatch.setenv("CUSPEAR_DEVICE", device)
    monkeypatch.chdir(tmp_path)
    text, variables = page.read_text(), {}
    blocks = list(PYTHON_BLOCK.finditer(text))
    assert len(blocks) == text.count("```python") > 0
    for block in blocks:
        lines_before = "\n" * text.count(
            "\n", 0, block.start(1)
        )  # So that a traceback shows the page's line.
        exec(compile(lines_before + block[1], page, "exec"), variables)


def test_the_readme_lists_every_page():
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in README.read_text()] == []
