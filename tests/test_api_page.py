"""docs/api.md is what docs/make_api.py writes, and nothing public lacks a docstring."""

import inspect
import runpy
from types import SimpleNamespace

import pytest
from toolchain import ROOT

import cuspear as cs


@pytest.fixture(scope="module")
def api():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/make_api.py")))


def test_the_page_is_current(api):
    is_current = api.PAGE.read_text(encoding="utf-8") == api.page()
    assert is_current, "run: python docs/make_api.py"


def test_the_page_names_everything_public(api):
    page = api.page()
    names = [f"{prefix}.{name}" for prefix, module in api.modules().items() for name in module.__all__]
    assert {"cs.swr", "cs.nn.KDA", "cs.optim.AdamW", "cs.testing.check_layer"} <= set(names)
    assert [name for name in names if f"`{name}`" not in page] == []
    assert "init_state" in api.members(cs.nn.KDA)  # It comes from a private base.


def test_every_public_name_has_a_docstring(api):
    public = api.public_names()
    for name, cls in list(public.items()):
        if inspect.isclass(cls):
            # The docstring of a class may be what describes its call.
            public |= {f"{name}.{key}": value for key, value in api.members(cls).items() if key != "__call__"}
    assert [name for name, value in public.items() if not api.docstring(value)] == []
