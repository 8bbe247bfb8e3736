"""Stand-ins that make transformers' layers trace to single ONNX operators.

A decoding step is short, so the dozens of small nodes that attention, RoPE and RMSNorm otherwise
become would cost more than the 4-bit MatMuls between them. Each stand-in is used only where it
was seen to compute the same thing, and all are undone after the trace.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch.nn import functional
from transformers.masking_utils import eager_mask
from transformers.pytorch_utils import Conv1D

from onnxq.exporting import experts, recurrences, rope, support
from onnxq.exporting.subject import FUSED_OPSET, Subject

_IMPLEMENTATION = "onnxq"
_ROPE = "apply_rotary_pos_emb"


def _operator(name: str, inputs: list[Any], shape: Any = None, **attributes: Any) -> torch.Tensor:
    shape = inputs[0].shape if shape is None else shape
    return torch.onnx.ops.symbolic(
        name, inputs, attributes, dtype=inputs[0].dtype, shape=shape, version=FUSED_OPSET
    )


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    error = (actual.float() - expected.float()).norm()
    return bool(error <= 8 * torch.finfo(expected.dtype).eps * expected.float().norm())


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    beyond_the_operator = any(options.get(name) is not None for name in ("s_aux", "position_bias"))
    if beyond_the_operator or options.get("softcap") or attention_mask is None:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, attention_mask, **options)
    shape = (*query.shape[:-1], value.shape[-1])
    output = _operator("Attention", [query, key, value, attention_mask], shape, scale=float(scale))
    return output.transpose(1, 2).contiguous(), None


def _mask(*arguments: Any, **options: Any) -> torch.Tensor | None:
    """Half the lowest float: adding a score to it cannot overflow and turn a padded row to NaN."""
    mask = eager_mask(*arguments, **options)
    return None if mask is None else mask / 2


def _rotate_halves(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """What RotaryEmbedding computes, given the first halves of `cos` and `sin`."""
    half = cos.shape[-1] // 2
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _rope(q: Any, k: Any, cos: Any, sin: Any, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
    width = cos.shape[-1]
    tables = [cos[..., : width // 2], sin[..., : width // 2]]
    attributes = {"rotary_embedding_dim": width} if width < q.shape[-1] else {}
    return tuple(_operator("RotaryEmbedding", [x, *tables], **attributes) for x in (q, k))


def _has_plain_rope(home: Any, rehearse: Callable[[], Any]) -> bool:
    """Watch a real run: models keep this function's name and change its layout or its pairs."""
    original, verdicts = getattr(home, _ROPE), []

    def watched(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        try:
            q, k, cos, sin = arguments[:4]
            rotated = [_rotate_halves(x, cos, sin) for x in (q, k)]
            verdicts.append(len(cos) == len(q) and all(map(_close, rotated, result)))
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            verdicts.append(False)
        return result

    with patch.object(home, _ROPE, watched):
        rehearse()
    return bool(verdicts) and all(verdicts)


def _rms_norm(module: Any, epsilon: float, x: torch.Tensor) -> torch.Tensor:
    return _operator("RMSNormalization", [x, module.weight], axis=-1, epsilon=epsilon)


def _rms_epsilon(module: Any) -> float | None:
    """The epsilon of a module that computes plain RMSNorm; Gemma's, which adds 1, does not."""
    weight = getattr(module, "weight", None)
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or weight is None or epsilon is None:
        return None
    probe = torch.linspace(-1, 3, weight.numel(), dtype=weight.dtype)[None, None]
    expected = functional.rms_norm(probe, probe.shape[-1:], weight.flatten(), epsilon)
    return float(epsilon) if weight.ndim == 1 and _close(module(probe), expected) else None


def _conv1d(module: Conv1D, x: torch.Tensor) -> torch.Tensor:
    """GPT-2's linear layer, without the reshapes around it."""
    return x @ module.weight + module.bias


def _block_sums(states: Any, block_ids: Any, count: Any) -> torch.Tensor:
    """LongT5's sum of each block's tokens, without `one_hot`, which fixes the number of blocks."""
    members = torch.arange(count)[:, None] == block_ids[:, None, :]
    return members.to(states.dtype) @ states


def _clamps_on_overflow(module: Any) -> bool:
    """BART's layers ask with an `if`, which cannot be traced. T5's ask with a `where`."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = set(code.co_names if code else ()) & {"float16", "clamp", "isfinite", "isinf", "where"}
    return names in ({"float16", "clamp", "isfinite"}, {"float16", "clamp", "isinf"})


def _always_clamping(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The clamp is just under float16's largest value, so it leaves ordinary values alone."""
    with patch.multiple(torch, isfinite=lambda _: np.False_, isinf=lambda _: np.True_):
        return forward(*arguments, **options)


@contextmanager
def _attention_implementation(model: Any, name: str) -> Iterator[None]:
    previous = model.config._attn_implementation
    model.set_attn_implementation(name)
    try:
        yield
    finally:
        model.set_attn_implementation(previous)


def with_stand_ins(subject: Subject, opset: int) -> Subject:
    """`subject`, a transformers model, set to be traced to the operators of `opset`."""
    rehearse = partial(subject.call, list(subject.inputs.values()))
    stand_ins = partial(substituted, subject.module, rehearse if opset == FUSED_OPSET else None)
    return replace(subject, opset=opset, stand_ins=stand_ins)


@contextmanager
def substituted(model: Any, rehearse: Callable[[], Any] | None = None) -> Iterator[None]:
    """Prepare `model` for tracing to basic operators.

    Given `rehearse`, which runs the model once, attention, RoPE and RMSNorm become single nodes.
    """
    fused = rehearse is not None
    functions = recurrences.STAND_INS | {"_create_global_aggregates": _block_sums}
    with ExitStack() as undo:
        for home in support.homes(model):
            for name, stand_in in functions.items():
                if hasattr(home, name):
                    undo.enter_context(patch.object(home, name, stand_in))
        for module in filter(experts.is_stacked_experts, model.modules()):
            undo.enter_context(patch.object(module, "forward", partial(experts.routed, module)))
        rotating = [home for home in support.homes(model) if hasattr(home, _ROPE)]
        # All are watched before any is replaced, since a stand-in computes nothing.
        for home in [home for home in rotating if rehearse and _has_plain_rope(home, rehearse)]:
            undo.enter_context(patch.object(home, _ROPE, _rope))
        for module in model.modules():
            if isinstance(module, Conv1D):
                undo.enter_context(patch.object(module, "forward", partial(_conv1d, module)))
            elif rope.is_dynamic(module):
                forward = partial(rope.stateless_forward, module)
                undo.enter_context(patch.object(module, "forward", forward))
            elif model.dtype == torch.float16 and _clamps_on_overflow(module):
                clamping = partial(_always_clamping, module.forward)
                undo.enter_context(patch.object(module, "forward", clamping))
            elif fused and (epsilon := _rms_epsilon(module)) is not None:
                forward = partial(_rms_norm, module, epsilon)
                undo.enter_context(patch.object(module, "forward", forward))

        implementation = "eager"
        if fused and model.is_backend_compatible():
            implementation = _IMPLEMENTATION
            transformers.AttentionInterface.register(implementation, _attention)
            transformers.AttentionMaskInterface.register(implementation, _mask)
        undo.enter_context(_attention_implementation(model, implementation))
        yield
