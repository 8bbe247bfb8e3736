"""What the user asked of a rewrite: options for the whole model, and rules for some sites."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from onnxq.errors import InputError, check_choice, suggestion
from onnxq.quant import WeightFormat
from onnxq.quant.activation import ActivationFormat
from onnxq.tagging import split_selectors

Options = Mapping[str, Any]

_SELECTORS = (str, list, tuple)
_PATH = (str, os.PathLike)
# Each option, with the types that its value may have.
WEIGHT_OPTIONS: dict[str, tuple[type, ...]] = {
    "bits": (int,),
    "block_size": (int, str),
    "symmetric": (bool,),
    "method": (str,),
    "clip_percentile": (int, float),
    "compute": (str,),
}
ACTIVATION_OPTIONS: dict[str, tuple[type, ...]] = {
    "act_format": (str,),
    "act_bits": (int,),
    "act_group": (int, str),
    "act_asymmetric": (bool,),
    "act_stochastic": (bool,),
    "act_grid": (str,),
    "act_static": (bool,),
}
_SITE_OPTIONS = {**WEIGHT_OPTIONS, **ACTIVATION_OPTIONS, "seed": (int,)}
RULE_OPTIONS = {"sites": _SELECTORS, "exclude": _SELECTORS, "skip": (bool,), **_SITE_OPTIONS}
MODEL_OPTIONS = {
    "target": (str,),
    "sites": _SELECTORS,
    "exclude": _SELECTORS,
    "fuse": (bool,),
    "calibration": _PATH,
    "tokenizer": _PATH,
    "max_size": (int, str),
    **_SITE_OPTIONS,
}
TARGETS = ("onnxq", "ort", "qdq")
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Rule:
    options: Options
    origin: str = field(default="a rule", compare=False)  # where it was written, for messages


@dataclass(frozen=True)
class Settings:
    """`options` holds only what was given, since some defaults depend on the site and target."""

    options: Options
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        self.weight_format({}, table=False)
        self.activation_format({})

    @property
    def target(self) -> str:
        return self.options.get("target", "onnxq")

    @property
    def calibration(self) -> str | None:
        """The calibration source. A size budget cannot be spent without one."""
        return self.options.get("calibration", "self" if "max_size" in self.options else None)

    def with_defaults(self) -> "Settings":
        """The same settings, with the main defaults written out."""
        format = self.weight_format({}, table=False)
        defaults = {"target": self.target, "sites": ["weights"], "method": format.method}
        return Settings({**defaults, "block_size": format.block_size, **self.options}, self.rules)

    def weight_format(self, overrides: Options, *, table: bool) -> WeightFormat:
        """The format of a weight site. `table` is true for the head and the embeddings."""
        options = merge_options(self.options, overrides)
        bits = overrides.get("bits", 8) if table else options.get("bits", 4)
        method = options.get("method", "gptq" if self.calibration else "search")
        if method == "gptq" and not self.calibration:
            raise InputError("the gptq method needs --calibration: a file, or 'self'")
        return WeightFormat(
            bits=bits,
            block_size=options.get("block_size", 32),
            # At 8 bits a zero point buys almost no accuracy, and it costs bytes and time.
            symmetric=options.get("symmetric", self.target == "qdq" or bits == 8),
            method=method,
            clip_percentile=options.get("clip_percentile"),
        )

    def activation_format(self, overrides: Options) -> ActivationFormat:
        options = merge_options(self.options, overrides)
        can_be_static = self.target == "qdq" and bool(self.calibration)
        static = options.get(
            "act_static", can_be_static and options.get("act_group", "tensor") == "tensor"
        )
        if static and not can_be_static:
            raise InputError("static activation scales need --target qdq and --calibration")
        stochastic = options.get("act_stochastic", False)
        return ActivationFormat(
            format=options.get("act_format", "int"),
            bits=options.get("act_bits", 8),
            group=options.get("act_group", "tensor" if static else "token"),
            asymmetric=options.get("act_asymmetric", False),
            stochastic=stochastic,
            grid=options.get("act_grid", "standard"),
            seed=options.get("seed", 0) if stochastic else 0,
            static=static,
        )


def merge_options(earlier: Options, later: Options) -> dict[str, Any]:
    """Later options win. Choosing float8 also drops the earlier ones that only suit integers."""
    to_float8 = later.get("act_format", "int") != "int"
    dropped = ("act_bits", "act_asymmetric", "act_stochastic", "act_grid") if to_float8 else ()
    return {**{k: v for k, v in earlier.items() if k not in dropped}, **later}


def checked_option(key: str, value: Any, known: Mapping[str, tuple[type, ...]]) -> tuple[str, Any]:
    """One option under its usual name and in its usual form. Raises InputError if it is bad."""
    name = key.replace("-", "_")
    if name == "asymmetric":
        name, value = "symmetric", (not value if isinstance(value, bool) else value)
    if name not in known:
        elsewhere = " It applies to the whole model, not to a rule." * (name in MODEL_OPTIONS)
        raise InputError(f"unknown key '{key}'.{elsewhere or suggestion(name, known)}")
    types = known[name]
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        wanted = " or ".join(kind.__name__ for kind in types[:2])
        raise InputError(f"'{key}' must be of type {wanted}; got {value!r}")
    return name, _checked_value(name, value)


def _checked_value(name: str, value: Any) -> Any:
    if name in ("sites", "exclude"):
        if not all(isinstance(entry, str) for entry in value):
            raise InputError(f"'{name}' must hold only strings; got {value!r}")
        return split_selectors(value)
    if name in ("calibration", "tokenizer"):
        return os.fspath(value)
    if name == "max_size":
        return parse_size(value)
    if name == "target":
        check_choice("the target", value, TARGETS)
    elif name == "compute":
        check_choice("compute", value, ("int8", "float"))
    elif name in WEIGHT_OPTIONS:
        return getattr(WeightFormat(**{name: value}), name)
    elif name in _SITE_OPTIONS and name != "act_static":
        short = name.removeprefix("act_")
        return getattr(ActivationFormat(**{short: value}), short)
    return value


def parse_size(size: int | str) -> int:
    """Bytes, from a count or from text such as 106MB. MB is 10⁶ bytes."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([kmg]i?|)b?", str(size).strip().lower())
    if not match or not Decimal(match[1]):
        raise InputError(f"cannot read the size {size!r}: write it as 106MB or 1.5GB")
    return int(Decimal(match[1]) * _SIZE_UNITS[match[2]])
