"""Quantized experts. A checkpoint has a layer for each matrix, which transformers would stack."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from onnxq.errors import InputError
from onnxq.exporting import experts
from onnxq.exporting.checkpoints import Checkpoint, OrderedWeight
from onnxq.quant.weight import stack_rows

_EXPERT_NUMBER = re.compile(r"\.(\d+)\.[^.]+$")


class Place(NamedTuple):
    """Where a layer lies in a stacked parameter. Gate and up are two parts of one matrix."""

    parameter: str
    expert: int
    part: int
    parts: int


def find_place(skeleton: Any, layer: str, transforms: list[Any]) -> Place | None:
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    number = _EXPERT_NUMBER.search(layer)
    for converter in (each for each in transforms if isinstance(each, WeightConverter)):
        name, pattern = rename_source_key(f"{layer}.weight", renamings, [converter])
        if not pattern or not number:
            continue
        try:
            module = skeleton.get_submodule(name.rpartition(".")[0])
        except AttributeError:
            continue
        if experts.is_stacked_experts(module) and not (module.is_transposed or module.has_bias):
            patterns = converter.source_patterns
            return Place(name, int(number[1]), patterns.index(pattern), len(patterns))
    return None


def is_router(skeleton: Any, name: str) -> bool:
    """Whether a module beside stacked experts holds a matrix with a row for each."""
    weight = getattr(skeleton.get_submodule(name), "weight", None)
    siblings = skeleton.get_submodule(name.rpartition(".")[0]).children()
    counts = {len(each.down_proj) for each in siblings if experts.is_stacked_experts(each)}
    return weight is not None and weight.ndim == 2 and len(weight) in counts


def stack_sizes(skeleton: Any, parameter: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of a parameter of stacked experts, and each one's outputs and inputs."""
    owner = dict(skeleton.named_modules()).get(parameter.rpartition(".")[0])
    if not owner or not experts.is_stacked_experts(owner) or parameter not in skeleton.state_dict():
        raise InputError(
            f"unsupported architecture: the checkpoint quantizes {parameter}, "
            f"which holds no experts of {type(skeleton).__name__}"
        )
    shape = tuple(skeleton.get_parameter(parameter).shape)
    return shape, shape[:0:-1] if owner.is_transposed else shape[1:]


def matrices(
    skeleton: Any, checkpoint: Checkpoint, layers: Mapping[Place, str]
) -> Iterator[tuple[str, Callable[[], OrderedWeight]]]:
    """The name that each expert's matrix has in the graph, and a way to read it."""
    for parameter, parts in dict.fromkeys((place.parameter, place.parts) for place in layers):
        count, n, k = skeleton.get_parameter(parameter).shape
        for expert in range(count):
            places = [Place(parameter, expert, part, parts) for part in range(parts)]
            if not all(place in layers for place in places):
                raise InputError(f"the checkpoint does not quantize expert {expert} of {parameter}")
            names = [layers[place] for place in places]
            read = partial(_joined, checkpoint, names, n // parts, k)
            yield experts.matrix_name(parameter, expert), read


def _joined(checkpoint: Checkpoint, layers: list[str], n: int, k: int) -> OrderedWeight:
    parts = [checkpoint.read(layer, n, k) for layer in layers]
    groupings = {(p.weight.block_size, p.order is not None and p.order.tobytes()) for p in parts}
    if len(groupings) > 1:
        raise InputError(f"{' and '.join(layers)} differ in their groups, but are one product")
    return OrderedWeight(stack_rows([part.weight for part in parts]), parts[0].order)


def one_at_a_time(
    module: Any,
    multiply: Callable[[int, str, torch.Tensor], torch.Tensor],
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """The experts' output for the check, by other means than the export's sorting."""
    total = torch.zeros_like(hidden_states)
    for expert in top_k_index.unique().tolist():
        tokens, ranks = torch.where(top_k_index == expert)
        y = experts.feed_forward(module, partial(multiply, expert), hidden_states[tokens])
        total[tokens] += (y * top_k_weights[tokens, ranks, None]).to(total.dtype)
    return total
