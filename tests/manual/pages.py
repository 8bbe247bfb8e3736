"""The manual's pages, and the parts of them that tests read."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    """The language and text of each fenced block."""
    return _BLOCK.findall(page.read_text("utf-8"))


def prose(page):
    return _BLOCK.sub("", page.read_text("utf-8"))
