"""The manual's examples run as pasted, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.project import snippets
from tests.project.pages import run_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
RUNNABLE = [page for page in PAGES if any(block.runs for block in snippets.blocks(page))]
RUNNABLE.remove(ROOT / "docs/tutorial.md")  # .ci/test_release.py runs it, from the built wheel.


@pytest.mark.slow  # They download and compile, and once in CI is enough.
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    status, output = run_page(page, tmp_path)
    assert status == 0, output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_is_run_or_says_why_not(page):
    assert list(snippets.faults(page)) == []


def page_ending_with(block, folder):
    page = folder / "page.md"
    page.write_text(
        'Save a.txt:\n```text title="a.txt"\nhi\n```\n```python notest="nonsense"\n?\n```\n'
        "```python\nword = open('a.txt').read().strip()\nprint(word * 2)  # hi...\n```\n"
        f"Then b.c:\n```{block}\n```\n"
    )
    return page


@pytest.mark.parametrize(
    ("block", "fault"),
    [
        ("python\nassert word != 'hi'", 'page.md", line 14'),
        ("python\nprint(word)  # bye", "page.md:13: it did not print bye"),
        ("console\n$ grep bye a.txt", "page.md:13: a command ended with status 1"),
        ("console\n$ cat a.txt\nbye", "page.md:13: the commands did not print"),
    ],
)
def test_a_broken_example_is_noticed(block, fault, tmp_path):
    status, output = run_page(page_ending_with(block, tmp_path), tmp_path)
    assert status == 1
    assert output.startswith("hihi\n")
    assert fault in output


@pytest.mark.parametrize(
    ("block", "fault"),
    [
        ("sh\nls", "neither run nor marked"),
        ("sh\nmake test\nmake tea", "has no target tea"),
        ("python notest\npass", "neither run nor marked"),
        ("python\nawait word", "would not run in a script"),
        ("console\nls", "does not begin with"),
        ('c title="b.c"\nint x;', "no later example uses b.c"),
        ('c title="c.c"\nint x;\n```\n```console\n$ cc -c c.c', "does not name c.c"),
    ],
)
def test_a_block_that_escapes_the_runner_is_noticed(block, fault, tmp_path):
    (found,) = snippets.faults(page_ending_with(block, tmp_path))
    assert found.startswith("page.md:13: ")
    assert fault in found


def inlines(page):
    tokens = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [(tokens[at - 1].type, t) for at, t in enumerate(tokens) if t.type == "inline"]


def anchors(page):
    titles = [token.content for inside, token in inlines(page) if inside == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    children = [child for _, token in inlines(page) for child in token.children]
    links = [child.attrs.get("href") or child.attrs.get("src") for child in children]
    broken = []
    for link in (link for link in links if link and ":" not in link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
