"""The manual's examples run, and its links and paths exist. See `docs/internals/testing.md`."""

import io
import os
import re
import shlex
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from stridewise.cli import parse

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"(?:<!-- (?P<mark>needs|from|printed)(?:: (?P<what>\S+))? -->\s*?\n)?"
    r"^ *```(?P<language>\w*) *\n(?P<code>.*?)^ *```",
    re.DOTALL | re.MULTILINE,
)


class Example(NamedTuple):
    mark: str | None
    what: str | None
    code: str
    line: int


def name(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def examples(page):
    text = page.read_text("utf-8")
    return [
        Example(
            x["mark"], x["what"], textwrap.dedent(x["code"]), text.count("\n", 0, x.start("code"))
        )
        for x in BLOCK.finditer(text)
        if x["mark"] or x["language"] in ("py", "python")
    ]


def quotes(excerpt, source):
    """Spacing aside. A line of `...`, or one that a diff adds, stands for any text."""
    parts = [x.split() for x in re.split(r"(?m)^(?:\+.*| *\.\.\.)$", excerpt) if x.strip()]
    pattern = ".*".join(re.escape(" ".join(words)) for words in parts)
    return bool(parts and re.search(pattern, " ".join(source.split())))


def run_page(page, tool):
    """Runs the blocks in one namespace, with the page's own line numbers in a traceback."""
    namespace, printed = {"__name__": "__main__"}, io.StringIO()
    is_met = {"download": "RUN_DOWNLOADS" in os.environ, "gpu": torch.cuda.is_available()}
    with mock.patch.dict(os.environ), redirect_stdout(printed), redirect_stderr(printed):
        for mark, what, code, line in examples(page):
            if mark == "from":
                assert quotes(code, (ROOT / what).read_text("utf-8")), f"line {line} is stale"
            elif mark == "printed":
                assert quotes(code, printed.getvalue()), f"line {line}:\n{printed.getvalue()}"
            else:
                compiled = compile("\n" * line + code, str(page), "exec")
                if not mark or (is_met[what] if what in is_met else tool(what)):
                    exec(compiled, namespace)


@pytest.mark.parametrize("page", [x for x in PAGES if examples(x)], ids=name)
def test_the_examples_run(page, tool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    run_page(page, tool)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nx = 0\n```\n\n- Then:\n  ```python\n  1 / x\n  ```\n", ZeroDivisionError),
        ("<!-- needs: download -->\n```python\nx = = 1\n```\n", SyntaxError),
        ("<!-- from: pyproject.toml -->\n```python\nnot_in_that_file()\n```\n", AssertionError),
        ("<!-- from: pyproject.toml -->\n```diff\n nowhere\n+[project]\n```\n", AssertionError),
        ("```python\nprint(1, 2)\n```\n<!-- printed -->\n```\n2\n...\n1\n```\n", AssertionError),
    ],
)
def test_a_broken_example_fails(text, error, tool, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(error):
        run_page(page, tool)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_commands_have_these_options(page):
    text = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text("utf-8")))
    for line in re.findall(r"(?m)^stridewise (.*)", text.replace("\\\n", "")):
        words = shlex.split(line.split(" | ")[0], comments=True)
        parse(words)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        assert (linked := page.parent / path if path else page).exists()
        assert not anchor or anchor in anchors(linked)


def missing_paths(text):
    """A path may leave out its leading folders, as `ir/program.py` and `tiling.py` do."""
    paths = re.findall(r"`(\w[\w./-]*(?:/|\.(?:py|ll|c|md|txt|tsv)))`", text)
    folders = [ROOT / x for x in ("src", "tests", "benchmarks", "docs")]
    return [
        path
        for path in paths
        if not (ROOT / path).exists() and not any(any(x.rglob(path)) for x in folders)
    ]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_paths_exist(page):
    assert not missing_paths(prose(page))


def test_a_wrong_path_is_found():
    text = "`ir/program.py`, `tests/test_docs.py`, `ir/`, `kernel/program.py` and `nowhere/`"
    assert missing_paths(text) == ["kernel/program.py", "nowhere/"]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / x for x in re.findall(r"\]\((.*?)\)", prose(index))}
    assert listed == set(ROOT.glob("docs/**/*.md")) - {index}
