"""Qwen2-VL's and Qwen2.5-VL's vision encoder, which takes images of any size as a list of patches.

transformers loops in Python over the images and their windows, which would fix their sizes. Here
the same layers are run with tensors that say where each patch lies.

An image's patches come in square blocks, each of which becomes one token. The blocks come row by
row, and so do the patches of a block.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.nn import functional

from onnxq.exporting.subject import Subject, Tensors, hiding_bias
from onnxq.exporting.vision_language.encoders import encoder_subject, random_pixels
from onnxq.model.vision_language import FEATURES, PIXELS

# From the query, key and value, each [1, patches, heads, head size], to the result in that shape.
_Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class _Blocks(NamedTuple):
    """For each patch, where its block lies. All but `image` count blocks."""

    image: torch.Tensor  # the number of the image's first patch
    row: torch.Tensor
    column: torch.Tensor
    height: torch.Tensor  # of the image
    width: torch.Tensor


def patches_subject(model: Any, grid: str) -> Subject:
    """`grid` names the input with each image's frames, rows and columns of patches."""
    tower = model.model.visual
    patch_size = tower.patch_embed.proj.weight[0].numel()

    def images(*sizes: tuple[int, int]) -> Tensors:
        """Of these heights and widths, in blocks."""
        side = tower.spatial_merge_size
        grids = [(1, height * side, width * side) for height, width in sizes]
        pixels = random_pixels(model, sum(map(math.prod, grids)), patch_size)
        return {PIXELS: pixels, grid: torch.tensor(grids)}

    # The usual window is 4 blocks a side. These images fill some, and leave others partly empty.
    cases = {"one image": images((4, 4)), "three images": images((5, 9), (1, 1), (6, 2))}
    axes = {PIXELS: {0: "patches"}, grid: {0: "images"}, FEATURES: {0: "tokens"}}
    return encoder_subject(model, partial(_features, tower), images((2, 5), (3, 1)), cases, axes)


def _features(tower: Any, pixels: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    side = tower.spatial_merge_size
    patches = torch.arange(pixels.shape[0])
    blocks = _locate_blocks(patches, grid, side)
    rows = blocks.row * side + patches % side**2 // side
    columns = blocks.column * side + patches % side
    angles = tower.rotary_emb(pixels, torch.stack([rows, columns], dim=-1))

    is_same_image = blocks.image[:, None] == blocks.image
    whole = partial(_attend, bias=hiding_bias(is_same_image[None, None], pixels.dtype))
    attends: list[_Attend] = [whole] * len(tower.blocks)
    if hasattr(tower, "window_size"):  # Qwen2.5-VL
        window = tower.window_size // tower.patch_size // side
        windowed = _within_windows(patches, blocks, window, side**2, pixels.dtype)
        full = tower.fullatt_block_indexes
        attends = [whole if layer in full else windowed for layer in range(len(attends))]

    # The Conv's kernel is the whole patch, so it is a linear layer, which runs far faster.
    states = functional.linear(pixels[None], tower.patch_embed.proj.weight.flatten(1))
    for layer, attend in zip(tower.blocks, attends, strict=True):
        with patch.object(layer.attn, "forward", partial(_self_attention, layer.attn, attend)):
            states = layer(states, cu_seqlens=None, position_embeddings=angles)
    return tower.merger(states)


def _locate_blocks(patches: torch.Tensor, grid: torch.Tensor, side: int) -> _Blocks:
    """Each frame of a video counts as an image."""
    frames, heights, widths = grid.unbind(1)
    counts = frames * heights * widths
    ends = counts.cumsum(0)
    entry = (patches[:, None] >= ends).sum(1)
    in_image = (patches - (ends - counts)[entry]) % (heights * widths)[entry]
    block, height, width = in_image // side**2, heights[entry] // side, widths[entry] // side
    return _Blocks(patches - in_image, block // width, block % width, height, width)


def _self_attention(
    module: Any, attend: _Attend, states: torch.Tensor, position_embeddings: Any, **_: Any
) -> torch.Tensor:
    projections = module.qkv(states).chunk(3, dim=-1)
    query, key, value = (each.unflatten(-1, (module.num_heads, -1)) for each in projections)
    rotate = sys.modules[type(module).__module__].apply_rotary_pos_emb_vision
    query, key = rotate(query, key, *position_embeddings)
    return module.proj(attend(query, key, value).flatten(2))


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    scores = query @ key.transpose(2, 3) * query.shape[-1] ** -0.5 + bias
    weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
    return (weights @ value).transpose(1, 2)


def _within_windows(
    patches: torch.Tensor, blocks: _Blocks, window: int, block_size: int, dtype: torch.dtype
) -> _Attend:
    """Attention in squares of `window` blocks a side, which are gathered into a padded batch.

    A mask would give the same result, at a cost of the square of the image's patches.
    """
    down, across, in_block = blocks.row % window, blocks.column % window, patches % block_size
    from_corner = (down * blocks.width + across) * block_size + in_block
    is_corner = from_corner == 0
    corners = is_corner.nonzero()  # each window's first patch, as [windows, 1]

    slots = torch.arange(window**2 * block_size)
    slot_down, slot_across = slots // block_size // window, slots // block_size % window
    rows_left, columns_left = blocks.height - blocks.row, blocks.width - blocks.column
    is_real = (slot_down < rows_left[corners]) & (slot_across < columns_left[corners])
    offsets = (slot_down * blocks.width[corners] + slot_across) * block_size + slots % block_size
    members = corners + offsets * is_real  # [windows, slots]
    bias = hiding_bias(is_real[:, None, None], dtype)

    own_window = is_corner.cumsum(0)[patches - from_corner] - 1
    own_slot = own_window * len(slots) + (down * window + across) * block_size + in_block

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = (each[0][members] for each in (query, key, value))
        return _attend(query, key, value, bias).flatten(0, 1).index_select(0, own_slot)[None]

    return attend
