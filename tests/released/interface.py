"""Describe what a program can rely on: Python names, flags and JSON keys."""

import contextlib
import functools
import inspect
import io
import json
import re

import numpy as np
import typer

import onnxq
from onnxq import cli, layouts, reference
from tests.manual.pages import PAGES, blocks, prose
from tests.released import sources


def is_shown(word):
    """Whether the manual has the word as code, or as a key."""
    return bool(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", _shown_code()))


@functools.cache
def _shown_code():
    inline = (span for page in PAGES for span in re.findall(r"`([^`]+)`", prose(page)))
    return "\n".join([*inline, *(text for page in PAGES for _, text in blocks(page))])


def python_names():
    """Each name that the manual shows: a function's parameters, or a constant's value.

    A class's constructor counts only if the manual calls it.
    """
    names = {f"onnxq.{name}": getattr(onnxq, name) for name in onnxq.__all__}
    for module in (layouts, reference):
        names |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    described = {}
    for name, value in names.items():
        short = name.rpartition(".")[2]
        if not is_shown(short):
            continue
        is_record = inspect.isclass(value) and not issubclass(value, Exception)
        described[name] = (
            "exists" if is_record and f"{short}(" not in _shown_code() else describe(value)
        )
        if is_record:
            members = (m for m in vars(value) if m[0] != "_" and callable(getattr(value, m)))
            shown = (member for member in members if f"{member}(" in _shown_code())
            described |= {f"{name}.{m}": describe(getattr(value, m)) for m in shown}
    return described


def shown_keys(printed):
    """What `json_keys` returned, without the keys that the manual does not show."""
    keys = printed["keys"].items()
    shown = {path: kinds for path, kinds in keys if all(map(is_shown, re.findall(r"\w+", path)))}
    return printed | {"keys": shown}


def describe(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"raised as {value.__mro__[1].__name__}"
    if callable(value):
        signature = inspect.signature(value)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return str(inspect.Signature(bare))
    return f"= {value!r}"


def flags():
    """For each command, every spelling of its options, and its arguments by position."""
    root = typer.main.get_command(cli.app)
    return {name: _flags_of(command) for name, command in {"": root, **root.commands}.items()}


def _flags_of(command):
    described = {}
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        is_argument = parameter in arguments
        traits = {
            "required": parameter.required,
            "switch": not is_argument and parameter.is_flag,
            "repeatable": parameter.multiple or parameter.nargs == -1,
        }
        spellings = [*parameter.opts, *parameter.secondary_opts]
        for spelling in [f"argument {arguments.index(parameter)}"] if is_argument else spellings:
            described[spelling] = " ".join(trait for trait, holds in traits.items() if holds)
    return described


def command_lines(llama, work):
    """Calls that between them print every key. `llama` is an export, and `work` an empty folder."""
    text, arrays, int4 = work / "text.txt", work / "inputs.npz", work / "int4" / "model.onnx"
    text.write_text(sources.TEXT)
    np.savez(arrays, input_ids=np.arange(12).reshape(2, 6))
    on_text = ("--text", text, "--windows", 1, "--window-length", 32)
    return {
        "rewrite": ("rewrite", llama, "-o", int4, "--sites", "weights,te_like"),
        "sites": ("sites", llama),
        "compare": ("compare", llama, int4, *on_text, "--by-site", "--html", work / "report.html"),
        "compare on arrays": ("compare", llama, int4, "--inputs", arrays, "--min-cosine", 1),
        "generate": ("generate", int4, "Once", "-n", 3, "--temperature", 1, "--seed", 1),
        "bench": ("bench", int4, "--rounds", 1, "--prompt-tokens", 4, "--new-tokens", 2),
        "export": ("export", sources.save_llama(work / "awq", awq=True), "-o", work / "exported"),
        "doctor": ("doctor",),
        "an error": ("sites", work / "absent.onnx"),
    }


def json_keys(arguments):
    """The exit code, and the type at each path of the object that a command prints."""
    code = 0
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            cli.main([*map(str, arguments), "--json"])
        except SystemExit as ending:
            code = ending.code or 0
    types = {}
    for path, kind in _paths(json.loads(printed.getvalue()), ""):
        types.setdefault(path, set()).add(kind)
    return {"exit": code, "keys": {path: " ".join(sorted(kinds)) for path, kinds in types.items()}}


def _paths(value, path):
    kind = {"int": "number", "float": "number", "NoneType": "null"}.get(type(value).__name__)
    yield path or ".", kind or type(value).__name__
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _paths(member, f"{path}.{key}")
    elif isinstance(value, list):
        for member in value:
            yield from _paths(member, f"{path}[]")
