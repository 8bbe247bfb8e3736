"""What the user asked of a rewrite: options for the whole model, and rules for some sites."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.errors import InputError, check_choice, suggestion
from onnxq.quant import WeightFormat
from onnxq.quant.activation import ActivationFormat
from onnxq.rewriter.options import (
    ACTIVATION_OPTIONS,
    LIMIT_OPTIONS,
    MODEL_OPTIONS,
    PATH_OPTIONS,
    SELECTOR_OPTIONS,
    WEIGHT_OPTIONS,
    Option,
)
from onnxq.rewriter.targets import TARGETS, WEB, Target
from onnxq.tagging import split_selectors
from onnxq.tagging.table import DEFAULT_SITES

Options = Mapping[str, Any]

BUILT_IN = "built-in"  # as the calibration source: the text that onnxq ships

# Whoever gives one of these has chosen the weights' format.
_FORMAT_OPTIONS = ("bits", "block_size", "symmetric", "clip_percentile", "method", "max_size")
_CONTROL_FORMAT = WeightFormat(bits=8, symmetric=True, method="rtn")
# What each of these must be for a float8 format.
_FLOAT8_NEEDS = {
    "act_bits": 8,
    "act_asymmetric": False,
    "act_stochastic": False,
    "act_grid": "standard",
}
_TYPE_NAMES: dict[type, str] = {Sequence: "list", os.PathLike: "Path"}
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Rule:
    options: Options
    origin: str = field(default="a rule", compare=False)  # where it was written, for messages


@dataclass(frozen=True)
class Settings:
    """Each option is read through a property, which has its type and its default."""

    given: Options  # only what the user wrote, since some defaults depend on the site and target
    rules: tuple[Rule, ...] = ()
    flags: frozenset[str] = field(default=frozenset(), compare=False)  # given outside a recipe
    provider: str = field(default="cpu", compare=False)  # of the machine, so in no recipe
    host: str | None = field(default=None, compare=False)  # that the folder is laid out for
    chooses_widths: bool = field(default=False, compare=False)  # the check may, as the user did not
    is_control: bool = False  # for the check's trials: weights are 8-bit, and nothing else rounds

    def __post_init__(self) -> None:
        self.weight_format({}, table=False)
        self.activation_format({})
        if self.integer_convolutions and not self.calibration_data:
            raise InputError(
                "--filters int8 needs --calibration with inputs of your own, such as a folder of "
                "images or a .npz file, to fix the range of each activation"
            )

    @property
    def sites(self) -> Sequence[str]:
        return self.given.get("sites", DEFAULT_SITES)

    @property
    def exclude(self) -> Sequence[str]:
        return self.given.get("exclude", ())

    @property
    def target(self) -> Target:
        return WEB if self.host == "web" else TARGETS[self.given.get("target", "onnxq")]

    @property
    def fuse(self) -> bool:
        return self.given.get("fuse", True)

    @property
    def fuses_linears(self) -> bool:
        """Whether a MatMul takes in the nodes around it, as only our own ops can."""
        return self.fuse and self.target.HAS_OWN_OPS

    @property
    def attention(self) -> str | None:
        """None if it was not given. Unlike "auto", that fuses only where weights are quantized."""
        return self.given.get("attention")

    @property
    def cache(self) -> str | None:
        """The KV cache's new type; None if it keeps the one it has."""
        cache = self.given.get("cache")
        return None if cache == "same" else cache

    @property
    def integer_convolutions(self) -> bool:
        return self.given.get("filters") == "int8"

    @property
    def method(self) -> str:
        return self.given.get("method", "gptq" if self.calibration else "auto")

    @property
    def compute(self) -> str | None:
        """None leaves the choice to the planner, weight by weight."""
        return self.given.get("compute")

    @property
    def calibration(self) -> str | None:
        """The calibration source. A size budget and the quick method cannot do without one."""
        if self.given.get("method") == "quick":
            return self.given.get("calibration", BUILT_IN)
        return self.given.get("calibration", "self" if self.max_size else None)

    @property
    def calibration_data(self) -> str | None:
        """The source, if it is the user's own file or folder."""
        return None if self.calibration in ("self", BUILT_IN) else self.calibration

    @property
    def hold_out(self) -> bool:
        return self.given.get("hold_out", False)

    @property
    def limits(self) -> dict[str, float]:
        return {name: self.given[name] for name in LIMIT_OPTIONS if name in self.given}

    @property
    def names_format(self) -> bool:
        return not self.given.keys().isdisjoint(_FORMAT_OPTIONS)

    @property
    def blend(self) -> bool | None:
        """None blends unless the model is too large to load whole."""
        return self.given.get("blend")

    @property
    def tokenizer(self) -> str | None:
        return self.given.get("tokenizer")

    @property
    def channel_scales(self) -> bool | None:
        """None leaves the choice to the plan."""
        return self.given.get("channel_scales")

    @property
    def max_size(self) -> int | None:
        return self.given.get("max_size")

    @property
    def seed(self) -> int:
        return self.given.get("seed", 0)

    @property
    def paths(self) -> list[Path]:
        """What the options name to be read, which no output may replace."""
        return [Path(self.given[name]) for name in PATH_OPTIONS if name in self.given]

    def with_defaults(self) -> "Settings":
        """The same settings, with the main defaults written out."""
        defaults = {
            "target": self.target.NAME,
            "sites": list(DEFAULT_SITES),
            "method": self.method,
            "block_size": self.weight_format({}, table=False).block_size,
        }
        return replace(self, given={**defaults, **self.given})

    def with_rules(self, rules: Iterable[Rule]) -> "Settings":
        """With the formats that were chosen to meet the limits, and without those limits."""
        given = {k: v for k, v in self.with_defaults().given.items() if k not in LIMIT_OPTIONS}
        return replace(self, given=given, rules=(*self.rules, *rules), flags=frozenset())

    def weight_format(self, overrides: Options, *, table: bool) -> WeightFormat:
        """The format of a weight site. `table` is true for the head and the embeddings."""
        if self.is_control:
            return _CONTROL_FORMAT
        options = merge_options(self.given, overrides)
        bits = overrides.get("bits", 8) if table else options.get("bits", 4)
        prefers_symmetric = self.target.FOLLOWS_TENSORRT or WeightFormat(bits).is_fine
        format = WeightFormat(
            bits=bits,
            block_size=options.get("block_size", 32),
            symmetric=options.get("symmetric", prefers_symmetric),
            method=options.get("method", self.method),
            clip_percentile=options.get("clip_percentile"),
        )
        if format.needs_data and not self.calibration:
            raise InputError(f"the {format.method} method needs --calibration: a file, or 'self'")
        return format

    def activation_format(self, overrides: Options) -> ActivationFormat:
        options = merge_options(self.given, overrides)
        can_be_static = self.target.FOLLOWS_TENSORRT and bool(self.calibration)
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
    """Later options win, also over earlier ones of another name that they rule out."""
    ruled_out: set[str] = set()
    if later.get("act_format", "int") != "int":
        ruled_out.update(_FLOAT8_NEEDS)
    if any(later.get(name, needed) != needed for name, needed in _FLOAT8_NEEDS.items()):
        ruled_out.add("act_format")
    if later.get("act_static"):
        ruled_out.add("act_group")
    if later.get("act_group", "tensor") != "tensor":
        ruled_out.add("act_static")
    return {**{name: earlier[name] for name in earlier if name not in ruled_out}, **later}


def checked_option(key: str, value: Any, known: Mapping[str, Option]) -> tuple[str, Any]:
    """One option under its usual name and in its usual form. Raises InputError if it is bad."""
    name = key.replace("-", "_")
    if isinstance(value, np.generic):
        value = value.item()
    if name == "asymmetric":  # as recipes of 0.1.0 spell it
        name, value = "symmetric", (not value if isinstance(value, bool) else value)
    if name not in known:
        if name in MODEL_OPTIONS:
            raise InputError(f"unknown key '{key}'. It applies to the whole model, not to a rule.")
        raise InputError(f"unknown key '{key}'.{suggestion(name, known)}")
    option = known[name]
    if not _has_type(value, option.types):
        wanted = " or ".join(_TYPE_NAMES.get(kind, kind.__name__) for kind in option.types)
        raise InputError(f"'{key}' must be of type {wanted}; got {value!r}")
    return name, _checked_value(name, value, option)


def _has_type(value: Any, types: tuple[type, ...]) -> bool:
    if isinstance(value, bool):  # which Python counts as an int
        return bool in types
    return isinstance(value, types) or (isinstance(value, int) and float in types)


def _checked_value(name: str, value: Any, option: Option) -> Any:
    if option.choices:
        check_choice(name.replace("_", " "), value, option.choices)
    elif name in SELECTOR_OPTIONS:
        if not all(isinstance(entry, str) for entry in value):
            raise InputError(f"'{name}' must hold only strings; got {value!r}")
        return split_selectors(value)
    elif name in PATH_OPTIONS:
        if not os.fspath(value):
            raise InputError(f"the path given as '{name}' is empty")
        return os.fspath(value)
    elif name == "max_size":
        return parse_size(value)
    elif name in WEIGHT_OPTIONS:
        return getattr(WeightFormat(**{name: value}), name)
    elif name in (*ACTIVATION_OPTIONS, "seed") and bool not in option.types:
        short = name.removeprefix("act_")
        return getattr(ActivationFormat(**{short: value}), short)
    return value


def parse_size(size: int | str) -> int:
    """Bytes, from a count or from text such as 106MB. MB is 10⁶ bytes."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([kmg]i?|)b?", str(size).strip().lower())
    if not match or not Decimal(match[1]):
        raise InputError(f"cannot read the size {size!r}: write it as 106MB or 1.5GB")
    return int(Decimal(match[1]) * _SIZE_UNITS[match[2]])
