"""The manual's links and anchors exist, and so does every page that a source file names."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = {".hpp", ".inl", ".cpp", ".cu", ".cuh", ".py", ".cmake", ".txt", ".sh", ".md"}


def prose(page):
    """The page without its fenced code."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def links(page):
    """The targets of the page's links, other than URLs."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), flags=re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(target, base):
    """Whether the file of `target`, relative to the file `base`, exists and has its anchor."""
    name, _, anchor = target.partition("#")
    file = base.parent / name if name else base
    return file.exists() and (not anchor or anchor in anchors(file))


class Links(unittest.TestCase):
    maxDiff = None

    def test_every_link_has_a_target(self):
        found = [(page, target) for page in PAGES for target in links(page)]
        self.assertTrue(found)
        self.assertEqual([f"{p.name}: {to}" for p, to in found if not exists(to, p)], [])

    def test_the_readme_lists_every_page(self):
        listed = {ROOT / target for target in links(PAGES[0])}
        self.assertEqual([page.name for page in PAGES[1:] if page not in listed], [])

    def test_every_page_that_a_source_names_exists(self):
        found = [
            (file, target)
            for folder in ("benchmarks", "cmake", "examples", "include", "tests")
            for file in (ROOT / folder).rglob("*")
            if file.suffix in SOURCES
            for target in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
        ]
        self.assertTrue(found)
        self.assertEqual([f"{file}: {to}" for file, to in found if not exists(to, PAGES[0])], [])


if __name__ == "__main__":
    unittest.main()
