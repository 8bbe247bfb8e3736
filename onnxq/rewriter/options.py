"""Each option of a rewrite, declared once.

A line here is a flag of `onnxq rewrite`, a keyword of `onnxq.rewrite` and a key of a recipe. This
file imports nothing heavy, because `onnxq --help` reads it.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import NoneType
from typing import Annotated, TypedDict, get_args, get_origin, get_type_hints

from onnxq.files import PathLike

Selectors = str | Sequence[str]


@dataclass(frozen=True)
class Option:
    help: str
    values: str = ""  # as the help shows them; a switch has none
    choices: tuple[str, ...] = ()  # if no format class checks the value
    opposite: str = ""  # a switch's other flag, if that is not --no-NAME
    types: tuple[type, ...] = ()  # filled in from the annotation


class _Selection(TypedDict, total=False):
    sites: Annotated[
        Selectors | None, Option("Such as linear,linear_in. Default: weights,filters.", "SELECTORS")
    ]
    exclude: Annotated[Selectors | None, Option("Such as mlp_down@0 or conv.", "SELECTORS")]


class _Graph(TypedDict, total=False):
    target: Annotated[
        str | None,
        Option(
            "Our ops (default), ONNX Runtime's, or standard ONNX.", choices=("onnxq", "ort", "qdq")
        ),
    ]
    fuse: Annotated[
        bool | None, Option("Fuse attention, norms, q/k/v, gate/up, bias and residual (default).")
    ]
    attention: Annotated[
        str | None,
        Option(
            "The target's own op (default), GroupQueryAttention, or as it is.",
            choices=("auto", "gqa", "keep"),
        ),
    ]
    filters: Annotated[
        str | None,
        Option(
            "How convolutions compute. Default: float. int8 is faster, and needs --calibration.",
            choices=("float", "int8"),
        ),
    ]
    cache: Annotated[
        str | None,
        Option(
            "The type of the key/value cache. Default: same.", choices=("same", "float16", "int8")
        ),
    ]


class _Weights(TypedDict, total=False):
    method: Annotated[
        str | None, Option("Default: auto, or gptq when calibrating.", "auto|search|rtn|quick|gptq")
    ]
    bits: Annotated[
        int | None,
        Option(
            "For the linears. Default: 4, or more where the check finds 4 too few.", "2|3|4|5|6|8"
        ),
    ]
    block_size: Annotated[
        int | str | None, Option("32 (default), 16, 64, 128, auto, channel or tensor.", "SIZE")
    ]
    symmetric: Annotated[
        bool | None,
        Option("Default: asymmetric under 8 bits, except for qdq.", opposite="asymmetric"),
    ]
    clip_percentile: Annotated[
        float | None, Option("Take each block's range from its central P%, such as 99.9.", "P")
    ]
    compute: Annotated[
        str | None,
        Option("How the CPU kernel multiplies. Default: int8.", choices=("int8", "float")),
    ]


class _Calibration(TypedDict, total=False):
    calibration: Annotated[
        PathLike | None,
        Option(
            "Text, .jsonl, .npz, a folder of images, or audio; or text that the model writes.",
            "PATH|self",
        ),
    ]
    blend: Annotated[bool | None, Option("Add a causal model's own text to yours (default).")]
    tokenizer: Annotated[
        PathLike | None, Option("For calibration text. Default: the one beside MODEL.", "SOURCE")
    ]
    hold_out: Annotated[
        bool | None, Option("Keep a fifth of the data for the check. Default: if it picks widths.")
    ]
    channel_scales: Annotated[
        bool | None, Option("Let calibration scale a MatMul's input channels (default).")
    ]
    max_size: Annotated[
        int | str | None, Option("Spend a budget, such as 106MB, where it helps most.", "SIZE")
    ]


class _Limits(TypedDict, total=False):
    max_kl: Annotated[float | None, Option("Make the smallest file within this KL.", "X")]
    min_cosine: Annotated[float | None, Option("Or within another of compare's limits.", "X")]
    min_pooled_cosine: Annotated[float | None, Option("For an embedder.", "X")]
    min_neighbour_overlap: Annotated[float | None, Option("For an embedder.", "X")]
    min_agreement: Annotated[float | None, Option("For a model that chooses or ranks.", "X")]
    min_rank_correlation: Annotated[float | None, Option("For a classifier or reranker.", "X")]
    max_word_error_rate: Annotated[float | None, Option("For an encoder-decoder.", "X")]


class _Activations(TypedDict, total=False):
    act_format: Annotated[str | None, Option("Default: int.", "int|e4m3|e5m2")]
    act_bits: Annotated[int | None, Option("Default: 8.", "2..16")]
    act_group: Annotated[
        int | str | None, Option("The values that share a scale. Default: token.", "token|tensor|N")
    ]
    act_asymmetric: Annotated[bool | None, Option("Default: symmetric.", opposite="act-symmetric")]
    act_stochastic: Annotated[bool | None, Option("Default: nearest.", opposite="act-nearest")]
    act_grid: Annotated[str | None, Option("Default: standard.", "standard|deepspeed")]
    act_static: Annotated[
        bool | None, Option("Default: static for qdq when calibrating.", opposite="act-dynamic")
    ]


class _Seed(TypedDict, total=False):
    seed: Annotated[int | None, Option("For stochastic rounding and calibration. Default: 0.", "N")]


class Keywords(_Selection, _Graph, _Weights, _Calibration, _Limits, _Activations, _Seed):
    """None means the recipe's value, or else the default."""


class _RuleKeys(_Selection, _Weights, _Activations, _Seed, total=False):
    skip: Annotated[bool | None, Option("Leave the sites as they are.")]
    graph: Annotated[str | None, Option("Of a model's several graphs, the one that it is for.")]


def _declared(group: type) -> dict[str, Option]:
    options = {}
    for name, hint in get_type_hints(group, include_extras=True).items():
        union, option = get_args(hint)
        types = (get_origin(kind) or kind for kind in get_args(union) if kind is not NoneType)
        options[name] = replace(option, types=tuple(types))
    return options


MODEL_OPTIONS = _declared(Keywords)
RULE_OPTIONS = _declared(_RuleKeys)
WEIGHT_OPTIONS = _declared(_Weights)
ACTIVATION_OPTIONS = _declared(_Activations)
LIMIT_OPTIONS = _declared(_Limits)
SELECTOR_OPTIONS = _declared(_Selection)
PATH_OPTIONS = [name for name, option in MODEL_OPTIONS.items() if os.PathLike in option.types]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
