"""From the options to the op that each attention becomes, and the type of its cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxq.analysis.attention.form import PASTS
from onnxq.analysis.attention.layout_ops import is_dead_end, value_readers
from onnxq.analysis.attention.masks import Masks
from onnxq.analysis.attention.reading import read_attention
from onnxq.analysis.attention.records import CROSS, GROUPED, MULTI_HEAD, OURS, FusedAttention
from onnxq.analysis.attention.rope import Ropes
from onnxq.analysis.probes import Prober
from onnxq.analysis.symbolic.shapes import NO_FORMULA
from onnxq.analysis.unproved import Unproved
from onnxq.errors import InputError
from onnxq.graph import Tensor
from onnxq.graph.ops import DOMAIN, MICROSOFT
from onnxq.rewriter.plan.attention.records import AttentionPlan, LeftAttention
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.targets.attention.grouped import HEAD_STEP
from onnxq.rewriter.targets.attention.multi_head import suits_multi_head
from onnxq.tagging import Attention

_FUSED_ALREADY = {OURS: {(DOMAIN, OURS), (DOMAIN, CROSS)}, GROUPED: {(MICROSOFT, GROUPED)}}


def plan_attention(
    prober: Prober, found: Sequence[Attention], settings: Settings, has_weights: bool
) -> AttentionPlan:
    plan, op, cache = AttentionPlan(), _wanted_op(settings, has_weights), settings.cache
    masks, ropes, is_asked = Masks(prober), Ropes(prober), settings.attention == "gqa"
    for attention in found:
        if op is None or attention.node.key in _FUSED_ALREADY[op]:
            continue
        try:
            fused = read_attention(prober, masks, ropes, attention, op)
            if op == GROUPED and not is_asked and _suits_multi_head(fused):
                fused = replace(fused, op=MULTI_HEAD)
            elif op == GROUPED:
                _check_grouped(prober, fused, is_asked)
        except NO_FORMULA as error:
            reason = str(error) if isinstance(error, Unproved) else "its shapes do not fit a probe"
            plan.left.append(LeftAttention(attention.layer, attention.node, reason))
        else:
            if has_weights and settings.compute != "float":
                fused = _with_int16(fused)
            plan.fused.append(_with_cache(prober, fused, cache))
    return plan


def _wanted_op(settings: Settings, has_weights: bool) -> str | None:
    choice, cache, target = settings.attention, settings.cache, settings.target
    offered = target.ATTENTION_OPS
    if cache and (OURS not in offered or choice in ("gqa", "keep")):
        other = f"--attention {choice}" if OURS in offered else f"--target {target.NAME}"
        raise InputError(f"--cache {cache} needs onnxq's attention op, which {other} rules out")
    if choice == "gqa" and GROUPED not in offered:
        raise InputError(
            f"--attention gqa does not go with --target {target.NAME}, which has standard ops only"
        )
    is_wanted = choice or cache or (has_weights and settings.fuse)
    if choice == "keep" or not offered or not is_wanted:
        return None
    return GROUPED if choice == "gqa" else offered[0]


def _suits_multi_head(fused: FusedAttention) -> bool:
    is_plain = not (fused.is_cross or fused.bias) and fused.sinks is None
    return is_plain and suits_multi_head(fused.feeds, fused.form, fused.dtype)


def _check_grouped(prober: Prober, fused: FusedAttention, is_asked: bool) -> None:
    form, past = fused.form, fused.feeds.get("past_key")
    if not form.causal or fused.bias:
        raise Unproved(f"{GROUPED} needs a mask that is causal, with at most a window and padding")
    if form.head_size % HEAD_STEP or fused.dtype not in (np.float32, np.float16):
        raise Unproved(f"{GROUPED} needs float32 or float16 heads of a multiple of 8 values")
    if is_asked:
        return
    if fused.sinks is not None:
        raise Unproved(f"{GROUPED} has no sinks in older runtimes; --attention gqa accepts that")
    if "mask" in fused.feeds:
        raise Unproved(f"{GROUPED} would refuse left padding; --attention gqa accepts that")
    if past and prober.symbolic.shape(past.source.tensor)[0] != 1:
        raise Unproved(
            f"{GROUPED} would refuse a batch of several tokens after a past; "
            "--attention gqa accepts that"
        )


def _with_int16(fused: FusedAttention) -> FusedAttention:
    """Let an encoder's float32 attention round to 16 bits, where its MatMuls round to 8.

    A decoder's precision is that of its KV cache, which the user or the decoding loop chooses.
    """
    is_encoder = fused.op == OURS and not fused.form.causal and "past_key" not in fused.feeds
    if not is_encoder or fused.dtype != np.float32:
        return fused
    return replace(fused, form=replace(fused.form, compute="int16"))


def _with_cache(prober: Prober, fused: FusedAttention, cache: str | None) -> FusedAttention:
    if not cache or "past_key" not in fused.feeds or cache == fused.dtype.name:
        return fused
    pasts = [fused.feeds[name].source for name in PASTS]
    presents = [node.outputs[index] for node, index in fused.results[1:]]
    graph = prober.model.graph
    comes_in = all(
        past.tensor in graph.inputs and value_readers(past.tensor) == [past.node] for past in pasts
    )
    goes_out = all(t in graph.outputs and _ends_here(prober, t, fused) for t in presents)
    is_rounded = not prober.changed.isdisjoint([*presents, *(past.tensor for past in pasts)])
    if is_rounded or not (comes_in and goes_out):
        raise InputError(
            f"--cache {cache} cannot change the cache of layer {fused.layer}: it must go straight "
            "from the model's inputs to its outputs, and nothing else may read it"
        )
    return replace(fused, form=replace(fused.form, cache=cache))


def _ends_here(prober: Prober, present: Tensor, fused: FusedAttention) -> bool:
    """Whether all that is computed from a present, but for its shape, goes into this attention."""
    pending, seen = value_readers(present), {fused.node}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            is_returned = any(tensor.is_output for tensor in node.outputs)
            if is_returned or is_dead_end(node) or node in prober.linears:
                return False
            pending += [reader for tensor in node.outputs for reader in tensor.outputs]
    return True
