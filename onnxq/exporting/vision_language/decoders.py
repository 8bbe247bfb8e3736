"""Decoders that take embeddings, among which the caller has put the images' features."""

from typing import Any

import torch
from torch.nn import functional

from onnxq.exporting.causal import Decoder
from onnxq.exporting.subject import Tensors, hiding_bias
from onnxq.model.interface import EMBEDDINGS, IDS, MASK

_POSITIONS, _TYPES = "position_ids", "token_type_ids"


class FromEmbeddings(Decoder):
    def text(self, mask: torch.Tensor) -> Tensors:
        inputs = super().text(mask)
        embeddings = self.model.get_input_embeddings()(inputs.pop(IDS))
        return {EMBEDDINGS: embeddings} | inputs


class QwenVL(FromEmbeddings):
    """A token has three positions for RoPE: its time, its row and its column."""

    def text(self, mask: torch.Tensor) -> Tensors:
        inputs = super().text(mask)
        places = inputs[_POSITIONS]
        # They differ, as within an image, so that the check would show a mix-up of the three.
        return inputs | {_POSITIONS: torch.stack([places // 3, places // 2, places])}

    def axes(self, name: str) -> dict[int, str]:
        return {1: "batch", 2: "sequence"} if name == _POSITIONS else super().axes(name)


class Gemma3(FromEmbeddings):
    """The tokens of one image, which have the type 1, also attend to the later ones among them."""

    def text(self, mask: torch.Tensor) -> Tensors:
        # Two tokens of every five are an image, so that no step of the check cuts one.
        is_image = torch.arange(mask.shape[1]) % 5 >= 3
        return super().text(mask) | {_TYPES: is_image * mask}

    def logits(self, inputs: Tensors, **options: Any) -> torch.Tensor:
        """With masks made here, since transformers' own take an image only into an empty cache."""
        embeddings, mask = inputs[EMBEDDINGS], inputs[MASK]
        total = mask.shape[1]
        past = total - embeddings.shape[1]
        age = torch.arange(past, total)[:, None] - torch.arange(total)

        # Each image is numbered by the text tokens before it. Text, and the past, get 0.
        is_image = inputs[_TYPES] == 1
        images = ((~is_image).cumsum(1) + 1) * is_image
        of_query, of_key = images[:, :, None], functional.pad(images, (past, 0))[:, None, :]
        is_same_image = (of_query == of_key) & (of_query > 0)

        seen = ((age >= 0) | is_same_image) & (mask[:, None, :] != 0)
        is_near = age < self.model.config.text_config.sliding_window
        masks = {
            "full_attention": hiding_bias(seen[:, None], embeddings.dtype),
            "sliding_attention": hiding_bias((seen & is_near)[:, None], embeddings.dtype),
        }
        text = {EMBEDDINGS: embeddings, _POSITIONS: inputs[_POSITIONS]}
        return super().logits(text, attention_mask=masks, **options)
