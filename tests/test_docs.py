"""The Python blocks of each page run, in order, and its links lead somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import launch
import pages
import pytest

import fpipe as fp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = sorted((ROOT / "fpipe").rglob("*.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", text)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    pages.run(page, tmp_path)


# The cookbook runs on two processes in test_cookbook.py.
WITH_WORLDS = [page for page in PAGES if re.search(r"\nwith fp\.(connect|local)", page.read_text())]


@pytest.mark.multiprocess
@pytest.mark.parametrize("page", [x for x in WITH_WORLDS if x.stem != "cookbook"], ids=lambda page: page.name)
def test_page_on_two_processes(page, tmp_path):
    launch.job(2).run(pages.run_in, page, tmp_path)


@pytest.mark.parametrize("path", [path for path in SOURCES if ">>> " in path.read_text()], ids=lambda path: path.stem)
def test_docstrings(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    methods = [f"pipe.{name}" for name in vars(fp.Pipeline) if not name.startswith("_")]
    assert all(getattr(fp, name) for name in fp.__all__)
    assert [name for name in [*fp.__all__, *methods] if f"`{name}" not in reference] == []
