"""Vision encoders, with the projection into the decoder's embeddings, for images of one size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from onnxq.exporting.subject import Subject, Tensors, Trial, hiding_bias, to_numpy
from onnxq.model.vision_language import FEATURES, PIXELS, TILE_MASK


def encoder_subject(
    model: Any,
    encode: Callable[..., torch.Tensor],
    example: Tensors,
    cases: dict[str, Tensors],
    axes: dict[str, dict[int, str]],
) -> Subject:
    """`encode` is traced, and the `cases` are checked against transformers' own features."""

    def trials(session: Any) -> Iterator[Trial]:
        for case, inputs in cases.items():
            feeds = {name: to_numpy(tensor) for name, tensor in inputs.items()}
            (actual,) = session.run(None, feeds)
            by_image = model.get_image_features(*inputs.values(), return_dict=True).pooler_output
            expected = to_numpy(torch.cat(list(by_image)))
            yield Trial(case, FEATURES, actual.reshape(-1, actual.shape[-1]), expected)

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        return [encode(*values)]

    return Subject(model, example, [FEATURES], call, trials, axes, has_lengths=False)


def random_pixels(model: Any, *shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(model.dtype)


def _random_squares(model: Any, *counts: int) -> torch.Tensor:
    config = model.config.vision_config
    return random_pixels(model, *counts, config.num_channels, config.image_size, config.image_size)


def squares_subject(model: Any) -> Subject:
    """LLaVA and Gemma 3, whose processors scale each image to the same square."""

    def images(count: int) -> Tensors:
        return {PIXELS: _random_squares(model, count)}

    def encode(pixels: torch.Tensor) -> torch.Tensor:
        if model.config.model_type == "llava":
            return _llava_features(model.model, pixels)
        return model.get_image_features(pixels, return_dict=True).pooler_output

    axes = {name: {0: "images"} for name in (PIXELS, FEATURES)}
    return encoder_subject(model, encode, images(2), {"one image": images(1)}, axes)


def _llava_features(model: Any, pixels: torch.Tensor) -> torch.Tensor:
    """transformers returns a list with an entry for each image, which would fix their number."""
    states = model.vision_tower(pixels, output_hidden_states=True, return_dict=True).hidden_states
    layers = model.config.vision_feature_layer
    chosen = [states[layer] for layer in ([layers] if isinstance(layers, int) else layers)]
    features = torch.cat(chosen, dim=-1)
    if model.config.vision_feature_select_strategy == "default":
        features = features[:, 1:]  # without the class token
    return model.multi_modal_projector(features)


def tiles_subject(model: Any) -> Subject:
    """Idefics3 and SmolVLM, whose processors cut each image into square tiles."""

    def tiles(batch: int, count: int) -> Tensors:
        pixels = _random_squares(model, batch, count)
        return {PIXELS: pixels, TILE_MASK: torch.ones_like(pixels[:, :, 0], dtype=torch.bool)}

    padded, side = tiles(1, 2), model.config.vision_config.image_size
    padded[TILE_MASK][0, 0, side // 2 + 1 :] = False
    padded[TILE_MASK][0, 0, :, side * 3 // 4 :] = False
    padded[PIXELS][0, 1] = padded[TILE_MASK][0, 1] = 0
    cases = {"one image": tiles(1, 1), "padded images": padded}
    axes = {name: {0: "batch", 1: "images"} for name in padded} | {FEATURES: {0: "real_images"}}
    return encoder_subject(model, partial(_tile_features, model.model), tiles(2, 2), cases, axes)


def _tile_features(model: Any, pixels: torch.Tensor, pixel_mask: torch.Tensor) -> torch.Tensor:
    """A tile of zeros is padding. It is dropped last, so that no other shape depends on values."""
    tower = model.vision_model
    pixels = pixels.flatten(0, 1)
    by_patch = (pixel_mask.shape[-1] // tower.patch_size, tower.patch_size)
    patch_mask = pixel_mask.reshape(-1, *by_patch, *by_patch).to(torch.int32).amax((2, 4)) > 0

    states = tower.embeddings(pixel_values=pixels, patch_attention_mask=patch_mask)
    # One row of the mask serves every query, where transformers makes a square for each tile.
    bias = hiding_bias(patch_mask.flatten(1)[:, None, None], states.dtype)
    states = tower.encoder(inputs_embeds=states, attention_mask=bias).last_hidden_state
    features = model.connector(tower.post_layernorm(states))

    is_real = pixels.flatten(1).abs().amax(1) > 0
    return features.index_select(0, is_real.nonzero()[:, 0])
