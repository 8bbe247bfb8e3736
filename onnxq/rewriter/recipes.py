"""Read and write settings as TOML."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from onnxq.errors import InputError, warn
from onnxq.rewriter.options import MODEL_OPTIONS, PATH_OPTIONS, RULE_OPTIONS, Option
from onnxq.rewriter.settings import Options, Rule, Settings, checked_option, merge_options

FORMAT_VERSION = 1
_RULES = Option("Not an option, but known, so that a misspelling of it gets a suggestion.")


def make_settings(
    options: Options, recipe: str | os.PathLike[str] | None = None, provider: str = "cpu"
) -> Settings:
    """Options that are not None win over the recipe's own, and its rules win over both."""
    base, rules = read_recipe(Path(recipe)) if recipe is not None else ({}, [])
    given = dict(checked_option(k, v, MODEL_OPTIONS) for k, v in options.items() if v is not None)
    settings = Settings(merge_options(base, given), tuple(rules), frozenset(given), provider)
    # A recipe always gives the same formats, and where it names no width that is 4 bits.
    return replace(settings, chooses_widths=recipe is None and not settings.names_format)


def read_recipe(path: Path) -> tuple[dict[str, Any], list[Rule]]:
    text = _read_text(path)
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    if not document:
        warn(f"the recipe {path} is empty, so it has no effect")
    lines = text.split("\n")
    version = document.pop("version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise InputError(f"{path} is a version {version!r} recipe: this onnxq reads version 1")
    tables = document.pop("rule", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(
            f"{path}, line {_line_of(lines, 'rule', 0)}: start each rule with [[rule]]"
        )

    options = _checked_table(document, {**MODEL_OPTIONS, "rule": _RULES}, path, lines, 0)
    for name in PATH_OPTIONS:  # relative to the recipe; `self` and hub ids stay as they are
        if name in options and options[name] != "self" and (path.parent / options[name]).exists():
            options[name] = str(path.parent / options[name])
    rules = []
    for table, start in zip(tables, _rule_starts(lines), strict=False):
        origin = f"{path}, line {start + 1}"
        checked = _checked_table(table, RULE_OPTIONS, path, lines, start)
        if "sites" not in checked:
            raise InputError(f'{origin}: a rule needs its sites, such as sites = "mlp_down@0"')
        rules.append(Rule(checked, origin))
    return options, rules


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path}: no such recipe file")
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text") from error
    return re.sub(r"\r\n?", "\n", text)


def _checked_table(
    table: dict[str, Any],
    known: Mapping[str, Option],
    path: Path,
    lines: list[str],
    start: int,
) -> dict[str, Any]:
    checked = {}
    for key, given in table.items():
        try:
            name, value = checked_option(key, given, known)
            if name in checked:
                raise InputError(f"'{key}' sets {name} a second time")
        except InputError as error:
            raise InputError(f"{path}, line {_line_of(lines, key, start)}: {error}") from None
        checked[name] = value
    return checked


def _line_of(lines: list[str], key: str, start: int) -> int:
    """The number of the first line from `start` on that defines a key. tomllib does not say."""
    definition = re.compile(rf"""^(?:[^#]*[{{,.])?[\s\[]*["']?{re.escape(key)}["']?\s*[=.\]]""")
    found = (index for index in range(start, len(lines)) if definition.match(lines[index]))
    return next(found, start) + 1


def _rule_starts(lines: list[str]) -> Iterator[int]:
    """The index of each rule's first line, whether it is a [[rule]] or an inline table."""
    for index, line in enumerate(lines):
        code = line.partition("#")[0]
        if re.match(r"""\s*\[\[\s*["']?rule["']?\s*\]\]""", code):
            yield index
        else:
            inline_tables = re.findall(r"(?:^|[\[,])\s*\{", code)
            yield from (index for _ in inline_tables)
    while True:  # never run out, whatever the layout
        yield 0


def recipe_text(settings: Settings, *, with_folders: bool = True) -> str:
    """A recipe that gives these settings. Without folders it reveals nothing of this machine."""
    options = {name: settings.given[name] for name in MODEL_OPTIONS if name in settings.given}
    for name in PATH_OPTIONS:
        if name in options and options[name] != "self" and Path(options[name]).exists():
            path = Path(os.path.abspath(options[name]))
            shown = path if with_folders else path.name
            options[name] = os.fsencode(shown).decode(errors="replace")
    parts = [tomli_w.dumps({"version": FORMAT_VERSION, **options})]
    parts += [f"[[rule]]\n{tomli_w.dumps(dict(rule.options))}" for rule in settings.rules]
    return "\n".join(parts)
