"""`onnxq.rewrite`."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from onnxq.errors import InputError, warn
from onnxq.graph import Model, ModelSource, load
from onnxq.graph.save import Store, check_output, commit, data_path, writing
from onnxq.rewriter import quantizing, summary
from onnxq.rewriter.companions import copy_companions, find_companions, write_whole
from onnxq.rewriter.passes.pipeline import apply_plan
from onnxq.rewriter.plan import Plan, ReadyWeight, make_plan
from onnxq.rewriter.recipes import make_settings, recipe_text
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.summary import Summary

PathLike = str | os.PathLike[str]


def rewrite(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    sites: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    target: str | None = None,
    method: str | None = None,
    bits: int | None = None,
    block_size: int | str | None = None,
    symmetric: bool | None = None,
    asymmetric: bool | None = None,
    clip_percentile: float | None = None,
    compute: str | None = None,
    fuse: bool | None = None,
    calibration: PathLike | None = None,
    tokenizer: PathLike | None = None,
    max_size: int | str | None = None,
    act_format: str | None = None,
    act_bits: int | None = None,
    act_group: int | str | None = None,
    act_asymmetric: bool | None = None,
    act_stochastic: bool | None = None,
    act_grid: str | None = None,
    act_static: bool | None = None,
    seed: int | None = None,
    recipe: PathLike | None = None,
    dry_run: bool = False,
) -> Summary:
    """Quantize a model: a file, a folder that holds one, or a proto, which is not changed.

    The options are those of `onnxq rewrite`; None means the recipe's value, or else the default.
    Without `output`, a file is written to `<stem>.int4.onnx` beside it, and a proto's result stays
    in memory. Either way it is the summary's `.model`.
    """
    options = dict(locals())
    for name in ("model", "output", "recipe", "dry_run"):
        del options[name]
    return _rewrite(model, output, make_settings(options, recipe), {}, recipe, dry_run)


def rewrite_ready(
    model: ModelSource, output: PathLike, ready: Mapping[str, ReadyWeight], **options: Any
) -> Summary:
    """Rewrite a model, taking the weights of the named initializers ready-made."""
    return _rewrite(model, output, make_settings(options), ready, None, False)


def _rewrite(
    source: ModelSource,
    output: PathLike | None,
    settings: Settings,
    ready: Mapping[str, ReadyWeight],
    recipe: PathLike | None,
    dry_run: bool,
) -> Summary:
    started = time.perf_counter()
    model = load(source)
    path = _output_path(model, output)
    companions = find_companions(model.path) if model.path else []
    has_budget = "max_size" in settings.options
    recipe_path = path.with_suffix(".recipe.toml") if path and has_budget else None
    if path:
        others = (recipe, settings.calibration, settings.options.get("tokenizer"))
        inputs = [*model.files, *companions, *(Path(other) for other in others if other)]
        check_output(path, inputs, recipe_path)

    plan = make_plan(model, settings, ready)
    _give_warnings(plan)
    if has_budget:
        from onnxq.rewriter.budget import Budget

        budget = Budget(plan, data_path(path).name if path else None)
        samples = quantizing.load_calibration(plan)
        plan = budget.spend(samples)
        plan.warnings.clear()  # the same as were just given
    else:
        samples = None if dry_run else quantizing.load_calibration(plan)
    result = Summary(
        input=model.path and str(model.path),
        output=path and str(path),
        target=settings.target,
        dry_run=dry_run,
        input_bytes=sum(file.stat().st_size for file in model.files) or model.proto.ByteSize(),
    )
    _carry_out(plan, samples, path, result)
    _give_warnings(plan)

    copied = []
    if path and not dry_run:
        if model.path:
            copied = copy_companions(companions, model.path, path)
        if recipe_path:
            write_whole(recipe_path, recipe_text(plan.settings).encode())
    result.update(
        copied=copied,
        recipe=str(recipe_path) if recipe_path and not dry_run else None,
        seconds=round(time.perf_counter() - started, 2),
    )
    return result


def _output_path(model: Model, output: PathLike | None) -> Path | None:
    name = f"{model.path.stem if model.path else 'model'}.int4.onnx"
    if output is None:
        return model.path.with_name(name) if model.path else None
    if not os.fspath(output):
        raise InputError("the output's path is empty")
    is_folder = Path(output).is_dir() or os.fspath(output).endswith(("/", os.sep))
    return Path(output) / name if is_folder else Path(output)


def _give_warnings(plan: Plan) -> None:
    while plan.warnings:
        warn(plan.warnings.pop(0))


def _carry_out(plan: Plan, samples: Any, path: Path | None, result: Summary) -> None:
    """Quantize, edit and save, and add what was done to the summary."""
    floats, reasons = summary.float_constants(plan.model), summary.weight_reasons(plan)
    statistics: quantizing.Statistics = {}
    results = quantizing.quantized_weights(plan, samples, statistics)

    def emit(data: Store) -> onnx.ModelProto:
        proto = apply_plan(plan, results, quantizing.static_ranges(plan, samples), data)
        result["output_bytes"] = proto.ByteSize() + data.size
        return proto

    if result["dry_run"]:
        results = quantizing.blank_weights(plan)
        emit(Store(data_path(path or Path("model.onnx")).name))
    elif path:
        with writing(path) as data:
            commit(emit(data), data, path)
    else:
        result._in_memory = emit(Store())

    described = summary.describe_plan(plan, statistics)
    count = sum(job.weight.n * job.weight.k for job in plan.jobs)
    size = sum(entry["bytes"] for entry in described["weights"])
    result.update(
        opset=plan.model.opset,
        quantized_weights=count,
        bits_per_weight=8 * size / count if count else None,
        **described,
        skipped=list(summary.left_in_float(plan.model, floats, reasons)),
    )
