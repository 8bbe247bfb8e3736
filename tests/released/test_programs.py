"""A program that follows the last release's manual keeps working, unless the changelog says how.

`record.py` wrote interface.json, which holds only what that manual shows.
"""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

from tests.released import interface, running

HERE = Path(__file__).parent
SHOWN = json.loads((HERE / "interface.json").read_text())
LLAMA = HERE / "0.2.0" / "float.onnx"
# What has been broken since, and the words by which CHANGELOG.md gives each upgrade step.
BROKEN = {
    "onnxq.rewrite: asymmetric is gone": "symmetric=False",
    "rewrite: .weights[].shape": "weights[].shape",
    "rewrite: .weights[].shape[]": "weights[].shape",
}


def parameters_of(signature):
    scope = {}
    exec(f"def function{re.sub(r'<[^>]*>', 'None', signature)}: pass", scope)
    return list(inspect.signature(scope["function"]).parameters.values())


def breaks(was, now):
    """How a call that suited the signature `was` could fail with `now`."""
    old, new = parameters_of(was), parameters_of(now)
    by_name, kinds = {p.name: p for p in new}, {p.kind for p in new}
    for position, p in enumerate(old):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            if p.kind not in kinds:
                yield f"{p} is gone"
        elif p.name not in by_name:
            if p.kind != p.KEYWORD_ONLY or p.VAR_KEYWORD not in kinds:
                yield f"{p.name} is gone"
        elif p.kind != p.KEYWORD_ONLY and (p.name, p.kind) not in [
            (q.name, q.kind) for q in new[position : position + 1]
        ]:
            yield f"{p.name} has moved"
    required = {p.name for p in old if p.default is p.empty}
    for p in new:
        is_variadic = p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if p.default is p.empty and not is_variadic and p.name not in required:
            yield f"{p.name} is now required"


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ("(a, b=1, d=0, *, c=2, e=3)", []),
        ("(a, b=1, **options)", []),
        ("(a, b=1)", ["c is gone"]),
        ("(a, d=0, b=1, *, c=2)", ["b has moved"]),
        ("(a, *, b=1, c=2)", ["b has moved"]),
        ("(a, b, *, c=2, d)", ["b is now required", "d is now required"]),
    ],
)
def test_a_broken_signature_is_seen(now, found):
    assert list(breaks("(a, b=1, *, c=2)", now)) == found


def test_python_names():
    broken = []
    for name, was in SHOWN["python"].items():
        now = interface.describe(pkgutil.resolve_name(name))
        if was.startswith("(") and now.startswith("("):
            broken += [f"{name}: {reason}" for reason in breaks(was, now)]
        elif was not in (now, "exists"):
            broken.append(f"{name}: was {was}, is {now}")
    assert set(broken) - BROKEN.keys() == set()


def test_the_changelog_has_each_upgrade_step():
    changelog = (HERE.parents[1] / "CHANGELOG.md").read_text("utf-8")
    assert [step for step in BROKEN.values() if step not in changelog] == []


def test_flags():
    commands = interface.flags()
    for command, was in SHOWN["flags"].items():
        assert was.keys() - commands[command].keys() == set(), command
        for spelling, traits in commands[command].items():
            old, new = set(was.get(spelling, "").split()), set(traits.split())
            assert "required" not in new - old, (command, spelling)
            if spelling in was:
                assert ("switch" in old) == ("switch" in new), (command, spelling)
                assert "repeatable" not in old - new, (command, spelling)


def test_json_keys(tmp_path):
    calls, lost = interface.command_lines(LLAMA, tmp_path), set()
    for name, was in SHOWN["json"].items():
        now = interface.json_keys(calls[name])
        assert now["exit"] == was["exit"], name
        for path, kinds in was["keys"].items():
            if path not in now["keys"]:
                lost.add(f"{name}: {path}")
            elif kinds != "null":  # a figure that was absent may be filled in
                assert set(now["keys"][path].split()) & set(kinds.split()), f"{name}: {path}"
    assert lost - BROKEN.keys() == set()


def test_a_c_program_prints_the_same(tmp_path):
    assert running.run_caller(tmp_path).splitlines() == SHOWN["c"]
