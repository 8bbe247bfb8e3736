"""RoPE whose frequencies depend on the length of the text: `longrope` and `dynamic` scaling.

transformers picks longrope's factors with a `where`, which is traced as it is. Dynamic scaling
needs a stand-in, since it branches in Python and remembers the longest text so far.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def _rope_types(module: Any) -> dict[str | None, str]:
    """By type of layer, or under None if all layers share one. Empty for any other module.

    The module is asked and not the config: HunYuan's says "dynamic" of frequencies that are fixed.
    """
    types = getattr(module, "rope_type", {}) if hasattr(module, "original_max_seq_len") else {}
    return types if isinstance(types, dict) else {None: types}


def is_dynamic(module: Any) -> bool:
    return "dynamic" in _rope_types(module).values()


def first_change(model: Any) -> int | None:
    """The most tokens that are all read with the same frequencies; None if there is no limit."""
    limits = []
    for module in model.modules():
        for layer_type, kind in _rope_types(module).items():
            if kind == "dynamic":
                limits.append(module.config.max_position_embeddings)
            elif kind == "longrope":
                settings = module.config.rope_parameters
                limits.append(
                    settings.get(layer_type, settings)["original_max_position_embeddings"]
                )
    return min(limits, default=None)


def stateless_forward(module: Any, x: Any, position_ids: Any, layer_type: str | None = None) -> Any:
    """What a fresh module computes, with the frequencies as a function of the last position."""
    arguments = (x, position_ids) if layer_type is None else (x, position_ids, layer_type)
    if _rope_types(module)[layer_type] != "dynamic":
        return type(module).forward(module, *arguments)
    frequencies, _ = ROPE_INIT_FUNCTIONS["dynamic"](
        module.config, seq_len=position_ids.max() + 1, layer_type=layer_type
    )
    fixed = copy.copy(module)
    fixed.rope_type = "default" if layer_type is None else {layer_type: "default"}
    name = "inv_freq" if layer_type is None else f"{layer_type}_inv_freq"
    fixed._buffers = module._buffers | {name: frequencies}
    return type(module).forward(fixed, *arguments)


@contextmanager
def forgetting_lengths(model: torch.nn.Module) -> Iterator[None]:
    """Make each run of `model` independent of the earlier ones, as a graph's runs are."""

    def reset(module: Any, arguments: Any, keywords: Any, _: Any) -> None:
        named = dict(zip(("x", "position_ids", "layer_type"), arguments, strict=False)) | keywords
        # transformers goes back to the first frequencies when it sees a short text.
        module.forward(**named | {"position_ids": named["position_ids"] * 0})

    with ExitStack() as undo:
        for module in filter(is_dynamic, model.modules()):
            undo.enter_context(module.register_forward_hook(reset, with_kwargs=True))
        yield
