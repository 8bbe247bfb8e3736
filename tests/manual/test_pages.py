"""The manual's links lead somewhere, and its flags are those of the commands."""

import re

import pytest

from tests.manual.pages import PAGES, README, ROOT, name_of, prose
from tests.released import interface

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def links(page):
    """The file and the anchor of each link within the project."""
    text = re.sub(r"`[^`\n]*`", "code", prose(page))
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z\d-]*", text))


@each_page
def test_every_link_leads_somewhere(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - {README} - {file for file, _ in links(README)} == set()


def test_the_source_names_only_pages_that_exist():
    files = (
        file for top in ("onnxq", "benchmarks", "custom_ops") for file in (ROOT / top).rglob("*")
    )
    sources = [file for file in files if file.suffix in {".py", ".h", ".cc", ".cu", ".cuh", ".txt"}]
    named = {
        name
        for file in sources
        for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))
    }
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@each_page
def test_a_command_is_shown_only_with_flags_that_it_has(page):
    commands = interface.flags()
    lines = re.findall(
        rf"\bonnxq ({'|'.join(filter(None, commands))}) ([^`#\n]*)", page.read_text("utf-8")
    )
    unknown = [
        (name, flag) for name, rest in lines for flag in flags_in(rest) - commands[name].keys()
    ]
    assert unknown == []


def test_every_flag_is_in_the_manual():
    documented = flags_in("\n".join(page.read_text("utf-8") for page in PAGES))
    missing = {
        name: flags_in(" ".join(flags)) - documented for name, flags in interface.flags().items()
    }
    assert {name: flags for name, flags in missing.items() if flags} == {}
