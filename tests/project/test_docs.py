"""The API reference lists every public name with its real signature, and no link is broken."""

import importlib
import inspect
import re

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = {"": "fastq4", "llm": "fastq4.llm", "testing": "fastq4.testing", "torch": "fastq4.torch"}

_BLOCKS = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "api.md").read_text("utf-8"), re.DOTALL)
DOCUMENTED = dict(re.findall(r"(?m)^([\w.]+)(\([\s\S]*?\)$)?", "".join(_BLOCKS)))


def parameters(function):
    def default(value):
        return ... if type(value) is object else value  # a sentinel, documented as `...`

    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


@pytest.mark.parametrize("prefix", MODULES)
def test_the_reference_has_each_name_with_its_signature(prefix):
    if prefix == "torch":
        pytest.importorskip("torch")
    module, seen = importlib.import_module(MODULES[prefix]), set()
    for name, signature in DOCUMENTED.items():
        path = name.split(".")
        if (path.pop(0) if path[0] in MODULES else "") != prefix:
            continue
        seen.add(path[0])
        value = module
        for part in path:
            value = getattr(value, part)
        if signature:
            written = {}
            exec(f"def f{signature}: pass", written)
            assert parameters(written["f"]) == parameters(value), name
    assert seen == set(module.__all__)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_are_not_broken(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
