"""What cannot be exported is refused here, before the slow trace, with what to do instead."""

import sys
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from onnxq.errors import InputError
from onnxq.exporting.experts import is_stacked_experts
from onnxq.exporting.recurrences import SCANS

OTHER_EXPORTER = "Export it to ONNX with another tool; onnxq rewrite takes any ONNX file"

_MAIN_INPUTS = ("input_ids", "pixel_values")
_LAYER_TYPES_WITH_A_SCAN = {"linear_attention", "hybrid", "hybrid_sliding", "mamba"}
_REHEARSED_LENGTHS = (3, 5, 7)


def refuse(config: Any, reason: str, advice: str = OTHER_EXPORTER) -> NoReturn:
    raise InputError(f"unsupported architecture '{config.model_type}': {reason}. {advice}")


def check_config(config: Any) -> None:
    """What shows before any weight is downloaded."""
    if getattr(config, "is_encoder_decoder", False):
        _check_encoder_decoder(config)
    for kind in _layer_types(config):
        if "indexed" in kind or "compressed" in kind:
            refuse(config, f"its {kind} layers pick or merge the tokens that they attend to")


def _check_encoder_decoder(config: Any) -> None:
    if getattr(config, "attention_window", None):
        refuse(config, "its encoder cuts attention into chunks by the input's length")
    if getattr(config, "attention_type", None) == "block_sparse":
        advice = (
            "With attention_type set to 'original_full' in its config.json it attends to every "
            "token and can be exported, but long inputs then give other results"
        )
        refuse(config, "its encoder chooses sparse attention by the input's length", advice)
    if getattr(config, "ngram", None):
        refuse(config, "its decoder predicts several tokens ahead, in streams of their own")


def _layer_types(config: Any) -> set[str]:
    return set(getattr(config.get_text_config(), "layer_types", None) or ())


def is_encoder_decoder(config: Any, cls: Any) -> bool:
    """One that writes text. With another head, such as a classifier's, it is a single graph."""
    return bool(getattr(config, "is_encoder_decoder", False)) and cls.can_generate()


def check_class(config: Any, cls: Any) -> None:
    is_ctc = cls.main_input_name == "input_values" and cls.__name__.endswith("ForCTC")
    if cls.main_input_name not in _MAIN_INPUTS and not (is_ctc or is_encoder_decoder(config, cls)):
        refuse(config, f"it reads {cls.main_input_name}")


def homes(model: torch.nn.Module) -> list[Any]:
    """The Python modules that define the model's layers."""
    names = dict.fromkeys(type(module).__module__ for module in model.modules())
    return [sys.modules[name] for name in names if name in sys.modules]


def check_layers(model: Any) -> None:
    has_known_scan = any(hasattr(home, name) for home in homes(model) for name in SCANS)
    if (scanned := _layer_types(model.config) & _LAYER_TYPES_WITH_A_SCAN) and not has_known_scan:
        reason = f"its {min(scanned)} layers are neither Mamba, Mamba-2 nor a gated delta rule"
        refuse(model.config, reason)
    for name, module in model.named_modules():
        is_experts = name.endswith(".experts") or type(module).__name__.endswith("ParallelExperts")
        if is_experts and not any(map(is_stacked_experts, module.modules())):
            refuse(model.config, f"{name} does not follow transformers' interface for experts")


class _Watcher(TorchDispatchMode):
    """Counts each kind of module's own operations, and notes those that make complex numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[str] = []
        self.counts: Counter[str] = Counter()
        self.complex: list[str] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.counts.update(self.running[-1:])
        if isinstance(result, torch.Tensor) and result.is_complex():
            self.complex += self.running[-1:]
        return result

    def enter(self, module: torch.nn.Module, *_: Any) -> None:
        self.running.append(type(module).__name__)

    def leave(self, *_: Any) -> None:
        self.running.pop()


def check_rehearsal(model: Any, run: Callable[[int], Any]) -> None:
    """`run` reads a text of some length, as the trace will."""
    watchers = [_Watcher() for _ in _REHEARSED_LENGTHS]
    for watcher, length in zip(watchers, _REHEARSED_LENGTHS, strict=True):
        entering = register_module_forward_pre_hook(watcher.enter)
        with entering, register_module_forward_hook(watcher.leave), watcher:
            run(length)
    for name in watchers[0].counts:
        if all(a.counts[name] < b.counts[name] for a, b in pairwise(watchers)):
            refuse(model.config, f"{name} loops over tokens in Python, which would fix the length")
    for name in watchers[0].complex:
        refuse(model.config, f"{name} computes with complex numbers")
