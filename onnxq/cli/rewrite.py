"""`onnxq rewrite`. Most of its flags are made from `rewriter/options.py`."""

import inspect
from typing import Annotated, Any

import typer

from onnxq.cli.options import Json, Provider
from onnxq.rewriter.options import MODEL_OPTIONS, SELECTOR_OPTIONS, Option, flag
from onnxq.terminal import print_json


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or its folder.")],
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help="Default: <stem>.int4.onnx beside MODEL."
        ),
    ] = None,
    *,
    recipe: Annotated[
        str | None, typer.Option(metavar="FILE.toml", help="Settings for each selector.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and write nothing.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check/--no-check", help="Run the result beside the float model.")
    ] = True,
    host: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="genai|web",
            help="Lay the folder out for onnxruntime-genai or a browser.",
        ),
    ] = None,
    provider: Provider = "cpu",
    json: Json = False,
    **options: Any,
) -> None:
    """Quantize a model's weights to INT4, and round the activation sites that you pick."""
    from onnxq.rewriter import rewrite
    from onnxq.rewriter.printing import print_summary

    for name in SELECTOR_OPTIONS:
        options[name] = ",".join(options[name]) if options[name] else None
    summary = rewrite(
        model,
        output,
        recipe=recipe,
        dry_run=dry_run,
        check=check,
        host=host,
        provider=provider,
        **options,
    )
    (print_json if json else print_summary)(summary)


def _parameter(name: str, option: Option) -> inspect.Parameter:
    kind: Any = str if str in option.types else option.types[0]
    spelling = flag(name)
    if name in SELECTOR_OPTIONS:
        kind = list[str]  # the flag may be repeated
    elif kind is bool:
        spelling += f"/{flag(option.opposite or f'no_{name}')}"
    values = option.values or "|".join(option.choices) or None
    declared = typer.Option(spelling, metavar=values, help=option.help, show_default=False)
    annotation = Annotated[kind | None, declared]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _with_options(signature: inspect.Signature) -> inspect.Signature:
    model, output, *general, _ = signature.parameters.values()
    flags = [_parameter(name, option) for name, option in MODEL_OPTIONS.items()]
    return signature.replace(parameters=[model, output, *flags, *general])


command.__signature__ = _with_options(inspect.signature(command))  # type: ignore[attr-defined]
