"""Describe what a program can rely on: Python names, flags and JSON keys."""

import contextlib
import inspect
import io
import json

import numpy as np
import typer

import onnxq
from onnxq import cli, layouts, reference
from tests.released import sources


def python_names():
    """Each public name: a function's parameters, a class's members, or a constant's value."""
    names = {f"onnxq.{name}": getattr(onnxq, name) for name in onnxq.__all__}
    names |= {f"onnxq.layouts.{name}": getattr(layouts, name) for name in layouts.__all__}
    names |= {
        f"onnxq.reference.{name}": value
        for name, value in vars(reference).items()
        if inspect.isfunction(value) and name[0] != "_" and value.__module__.startswith("onnxq.ref")
    }
    described = {}
    for name, value in names.items():
        described[name] = describe(value)
        if inspect.isclass(value):
            members = [member for member in vars(value) if member[0] != "_"]
            described |= {f"{name}.{m}": describe(getattr(value, m)) for m in members}
    return described


def describe(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"raised as {value.__mro__[1].__name__}"
    if callable(value):
        signature = inspect.signature(value)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return str(inspect.Signature(bare))
    return "attribute" if inspect.isdatadescriptor(value) else f"= {value!r}"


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
        "compare on arrays": ("compare", llama, int4, "--inputs", arrays, "--min-cosine", 2),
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
