"""`onnxq rewrite`."""

from typing import Annotated, Any

import typer

from onnxq.cli.options import Json


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def _flag(names: str, help: str) -> Any:
    return typer.Option(names, help=help, show_default=False)


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or its folder.")],
    output: Annotated[
        str | None, _option("OUT", "Default: <stem>.int4.onnx beside MODEL.", "--output", "-o")
    ] = None,
    sites: Annotated[
        list[str] | None, _option("SELECTORS", "Such as linear,te_like. Default: weights.")
    ] = None,
    exclude: Annotated[list[str] | None, _option("SELECTORS", "Such as mlp_down@0.")] = None,
    target: Annotated[
        str | None, _option("onnxq|ort|qdq", "Our ops (default), ONNX Runtime's, or standard ONNX.")
    ] = None,
    method: Annotated[
        str | None, _option("search|rtn|gptq", "Default: search, or gptq when calibrating.")
    ] = None,
    bits: Annotated[int | None, _option("4|8", "For the linears. Default: 4.")] = None,
    block_size: Annotated[
        str | None, _option("SIZE", "32 (default), 16, 64, 128, auto, channel or tensor.")
    ] = None,
    symmetric: Annotated[
        bool | None,
        _flag("--symmetric/--asymmetric", "Default: asymmetric at 4 bits, except for qdq."),
    ] = None,
    clip_percentile: Annotated[
        float | None, _option("P", "Take each block's range from its central P%.")
    ] = None,
    compute: Annotated[
        str | None, _option("int8|float", "How the CPU kernel multiplies. Default: int8.")
    ] = None,
    fuse: Annotated[
        bool | None, _flag("--fuse/--no-fuse", "Fuse q/k/v, gate/up, bias and residual (default).")
    ] = None,
    calibration: Annotated[
        str | None, _option("FILE|self", "Text, .jsonl or .npz; or text that the model writes.")
    ] = None,
    tokenizer: Annotated[
        str | None, _option("SOURCE", "For calibration text. Default: the one beside MODEL.")
    ] = None,
    max_size: Annotated[
        str | None, _option("SIZE", "Spend a budget, such as 106MB, where it helps most.")
    ] = None,
    act_format: Annotated[str | None, _option("int|e4m3|e5m2", "Default: int.")] = None,
    act_bits: Annotated[int | None, _option("2..16", "Default: 8.")] = None,
    act_group: Annotated[
        str | None, _option("token|tensor|N", "The values that share a scale. Default: token.")
    ] = None,
    act_asymmetric: Annotated[
        bool | None, _flag("--act-asymmetric/--act-symmetric", "Default: symmetric.")
    ] = None,
    act_stochastic: Annotated[
        bool | None, _flag("--act-stochastic/--act-nearest", "Default: nearest.")
    ] = None,
    act_grid: Annotated[str | None, _option("standard|deepspeed", "Default: standard.")] = None,
    act_static: Annotated[
        bool | None,
        _flag("--act-static/--act-dynamic", "Default: static for qdq when calibrating."),
    ] = None,
    seed: Annotated[
        int | None, _option("N", "For stochastic rounding and calibration. Default: 0.")
    ] = None,
    recipe: Annotated[str | None, _option("FILE.toml", "Settings for each selector.")] = None,
    dry_run: Annotated[bool, _flag("--dry-run", "Print the plan and write nothing.")] = False,
    json: Json = False,
) -> None:
    """Quantize a model's weights to INT4, and round the activation sites that you pick."""
    options = {name: value for name, value in locals().items() if name != "json"}
    for name in ("sites", "exclude"):
        options[name] = ",".join(options[name]) if options[name] else None

    from onnxq.rewriter import rewrite
    from onnxq.rewriter.printing import print_summary
    from onnxq.terminal import print_json

    (print_json if json else print_summary)(rewrite(**options))
