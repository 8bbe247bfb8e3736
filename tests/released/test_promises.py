"""What each release promised, held against today's code. `record.py` wrote the folders."""

import inspect
import json
import pkgutil
import re
from ctypes import CDLL, byref, c_char_p
from pathlib import Path

import numpy as np
import pytest

import onnxq
from tests.released import interface, running, sources

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/promised.json"))
MODELS = [model for release in RELEASES for model in sorted(release.glob("*.*.onnx"))]


def promised(release):
    return json.loads((release / "promised.json").read_text())


def has_cuda_kernels():
    architectures = c_char_p()
    CDLL(onnxq.library_path()).onnxq_cuda_architectures(byref(architectures))
    return bool(architectures.value)


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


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


def test_python_names(release):
    broken = {}
    for name, was in promised(release)["python"].items():
        now = interface.describe(pkgutil.resolve_name(name))
        if was.startswith("(") and now.startswith("("):
            broken[name] = list(breaks(was, now))
        elif now != was:
            broken[name] = [f"was {was}, is {now}"]
    assert {name: reasons for name, reasons in broken.items() if reasons} == {}


def test_rewrite_takes_each_option(release):
    """Its signature alone cannot show this, if it gathers them as **options."""
    _, *options = parameters_of(promised(release)["python"]["onnxq.rewrite"])
    given = {option.name: option.default for option in options} | {"dry_run": True}
    assert onnxq.rewrite(release / "float.onnx", **given)["quantized_weights"] > 0


def test_flags(release):
    commands = interface.flags()
    for command, was in promised(release)["flags"].items():
        assert was.keys() - commands[command].keys() == set(), command
        for spelling, traits in commands[command].items():
            old, new = set(was.get(spelling, "").split()), set(traits.split())
            assert "required" not in new - old, (command, spelling)
            if spelling in was:
                assert ("switch" in old) == ("switch" in new), (command, spelling)
                assert "repeatable" not in old - new, (command, spelling)


def test_json_keys(release, tmp_path):
    calls = interface.command_lines(release / "float.onnx", tmp_path)
    for name, was in promised(release)["json"].items():
        now = interface.json_keys(calls[name])
        assert now["exit"] == was["exit"], name
        if not has_cuda_kernels():
            was["keys"].pop(".cuda_architectures[]", None)  # the list is then empty
        for path, kinds in was["keys"].items():
            assert path in now["keys"], f"{name} has lost {path}"
            if kinds != "null":  # a figure that was absent may be filled in
                assert set(now["keys"][path].split()) & set(kinds.split()), f"{name}: {path}"


@pytest.mark.parametrize("model", MODELS, ids=lambda model: f"{model.parent.name}-{model.stem}")
def test_a_model_gives_the_same_outputs(model):
    with np.load(model.with_name("outputs.npz")) as recorded:
        prefix = f"{model.stem}/"
        expected = {k.removeprefix(prefix): recorded[k] for k in recorded if k.startswith(prefix)}
    actual = running.outputs_of(model)
    assert actual.keys() == expected.keys()
    # In a Llama a last bit can tip the rounding of a later activation.
    allowed = {"ops.float32": 2e-5, "ops.float16": 2e-3}.get(model.stem, 1e-2)
    for name, values in expected.items():
        assert actual[name].dtype == values.dtype
        error = np.linalg.norm(actual[name].astype(float) - values)
        exact = name in sources.ROUNDINGS
        assert error <= (0 if exact else allowed * np.linalg.norm(values.astype(float))), name


def test_the_commands_open_a_released_model(release, tmp_path):
    model = release / "llama.onnxq.onnx"
    assert onnxq.generate(model, "Once", max_new_tokens=6)["text"] == promised(release)["text"]
    assert onnxq.compare(release / "float.onnx", model, windows=1, min_cosine=0.8)["passed"]
    with pytest.warns(onnxq.OnnxqWarning):  # there is nothing left to quantize
        onnxq.rewrite(model, tmp_path / "again.onnx")
    assert onnxq.compare(model, tmp_path / "again.onnx", windows=1, min_cosine=0.999)["passed"]


@pytest.mark.parametrize("recipe", ["by_hand.toml", "written.toml"])
def test_a_recipe_makes_the_same_choices(release, recipe):
    summary = onnxq.rewrite(release / "float.onnx", recipe=release / recipe, dry_run=True)
    assert running.choices(summary) == promised(release)["recipe"]


@pytest.mark.parametrize("header", ["released", "current"])
def test_a_c_program_prints_the_same(release, header, tmp_path):
    include = release if header == "released" else HERE.parents[1] / "custom_ops" / "include"
    assert running.run_caller(include, tmp_path).splitlines() == promised(release)["c"]


def test_the_library_exports_each_released_function(release):
    library = CDLL(onnxq.library_path())
    headers = release.glob("*.h") if has_cuda_kernels() else [release / "onnxq.h"]
    names = [name for path in headers for name in re.findall(r"(onnxq_\w+)\(", path.read_text())]
    assert names
    assert [name for name in [*names, "RegisterCustomOps"] if not hasattr(library, name)] == []
