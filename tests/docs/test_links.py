"""Every relative link in the README and the manual points to an existing file and heading."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def parse_markdown(page: Path) -> list:
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def extract_links(page: Path) -> list[str]:
    inline = [child for token in parse_markdown(page) for child in token.children or []]
    return [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]


def extract_anchors(page: Path) -> list[str]:
    """Return the anchors that GitHub generates from the page's headings."""
    tokens = parse_markdown(page)
    headings = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(child.content for child in heading.children) for heading in headings]
    return [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts]


def find_broken_links(page: Path) -> list[str]:
    def is_valid_link(link: str) -> bool:
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        return target.exists() and (
            not url.fragment or unquote(url.fragment) in extract_anchors(target)
        )

    return [
        link
        for link in extract_links(page)
        if not urlsplit(link).scheme and not is_valid_link(link)
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert find_broken_links(page) == []


def test_missing_file_or_heading_is_detected(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `a.b` key\n[ok](#the-ab-key) [no](a.md#other) ![no](b.png) `[code](c.md)`"
    )
    assert find_broken_links(page) == ["a.md#other", "b.png"]


def test_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    linked_paths = {urlsplit(link).path for link in extract_links(index)}
    assert {page.name for page in index.parent.glob("*.md")} - linked_paths <= {index.name}
