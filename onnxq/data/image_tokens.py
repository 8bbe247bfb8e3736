"""A vision-language model's processor: an image's pixels, and the tokens that stand for it.

The pixels come from the model's own image processor. The tokens are laid out here as transformers'
processors lay them out, since some of those cannot be loaded without torchvision.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from onnxq.data.image_processor import ImageProcessor, find_image_processor
from onnxq.errors import InputError, some, warn
from onnxq.model.generation_config import GenerationConfig
from onnxq.model.image_spans import Grid
from onnxq.model.interface import Interface, Sample
from onnxq.model.vision_language import PATCH_GRIDS, PIXELS

Made = Mapping[str, Any]  # by the image processor
Layout = tuple[str, Grid | None]

# Qwen-VL's attention is over all of an image's patches, and its configs allow about 65,000.
_MOST_PATCHES, _MOST_BRIEF_PATCHES = 8192, 1024
_TILE_BORDER, _WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"


@dataclass(frozen=True)
class ImageTokens:
    text: str  # takes the place of the marker that the chat template writes
    count: int  # of placeholders in it, each of which gets a row of the encoder's output
    grid: Grid | None


class VisionProcessor:
    """With `brief`, an image is one tile or about that much work, to measure or calibrate on."""

    def __init__(
        self, encoder: Interface, config: GenerationConfig, tokenizer: Tokenizer, *, brief: bool
    ) -> None:
        self._ports, self._places, self._config = encoder.ports, config.places, config.model_config
        self._tokenizer, self._brief = tokenizer, brief
        families: dict[str, Callable[[Image.Image], tuple[Made, Layout]]] = {
            "gemma3": self._gemma3,
            "idefics3": self._tiled,
            "llava": self._llava,
            "qwen2_5_vl": self._qwen,
            "qwen2_vl": self._qwen,
            "smolvlm": self._tiled,
        }
        family = str(self._setting("model_type"))
        if family not in families:
            raise InputError(
                f"onnxq cannot prepare images for a model of type '{family}'; "
                f"it can for {', '.join(families)}"
            )
        self._prepare = families[family]
        self.placeholder_id, self._placeholder = self._token("image_token")
        self.marker = self._token("boi_token")[1] if family == "gemma3" else self._placeholder

    def __call__(self, image: Image.Image) -> tuple[Sample, ImageTokens]:
        """The vision encoder's inputs, and the image's tokens."""
        made, (text, grid) = self._prepare(image)
        if unknown := [name for name in self._ports if name not in made]:
            raise InputError(f"the image processor does not make the input {some(unknown)}")
        inputs = {name: np.asarray(made[name], port.dtype) for name, port in self._ports.items()}
        return inputs, ImageTokens(text, text.count(self._placeholder), grid)

    @cached_property
    def images(self) -> ImageProcessor:
        if processor := find_image_processor(self._places):
            return processor
        raise InputError(
            "there is no preprocessor_config.json beside the model, to say how it takes an image"
        )

    def _tiled(self, image: Image.Image) -> tuple[Made, Layout]:
        """Idefics3 and SmolVLM: the tiles row by row, and then the whole image, shrunk."""
        options = {"do_image_splitting": False} if self._brief else {}
        made = self.images(image, return_row_col_info=True, do_pad=True, **options)
        patches = self._patches(made[PIXELS])
        tile = self._placeholder * (patches // self._config.get("scale_factor", 2) ** 2)
        rows, columns = (range(1, int(made[key][0][0]) + 1) for key in ("rows", "cols"))
        lines = [
            "".join(f"{_TILE_BORDER}<row_{row}_col_{column}>{tile}" for column in columns)
            for row in rows
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        return made, (f"{tiles}{_TILE_BORDER}{_WHOLE_IMAGE}{tile}{_TILE_BORDER}", None)

    def _llava(self, image: Image.Image) -> tuple[Made, Layout]:
        """A token for each patch, and for CLIP's class token. The default drops the first."""
        made = self.images(image)
        has_class_token = "clip" in self._setting("vision_config").get("model_type", "clip")
        drops_first = self._config.get("vision_feature_select_strategy", "default") == "default"
        count = self._patches(made[PIXELS]) + has_class_token - drops_first
        return made, (self._placeholder * count, None)

    def _gemma3(self, image: Image.Image) -> tuple[Made, Layout]:
        made = self.images(image, do_pan_and_scan=False)
        tokens = self._placeholder * self._config.get("mm_tokens_per_image", 256)
        return made, (f"\n\n{self.marker}{tokens}{self._token('eoi_token')[1]}\n\n", None)

    def _qwen(self, image: Image.Image) -> tuple[Made, Layout]:
        """The image keeps its shape, and each square of a few patches is a token."""
        vision, size = self._setting("vision_config"), self.images.size
        patches = _MOST_BRIEF_PATCHES if self._brief else _MOST_PATCHES
        most = min(patches * vision.get("patch_size", 14) ** 2, size["longest_edge"])
        if most < min(size["longest_edge"], math.prod(image.size)) and not self._brief:
            warn(f"images are shrunk to {most / 1e6:.1f} megapixels, to bound time and memory")
        made = self.images(
            image, size={"shortest_edge": min(size["shortest_edge"], most), "longest_edge": most}
        )
        grids, merged = made["image_grid_thw"], vision.get("spatial_merge_size", 2)
        frames, rows, columns = grids[0].tolist()
        grid = frames, rows // merged, columns // merged
        return made | dict.fromkeys(PATCH_GRIDS, grids), (self._placeholder * math.prod(grid), grid)

    def _patches(self, pixels: np.ndarray) -> int:
        side = self._setting("vision_config").get("patch_size")
        if not side:
            raise InputError("the model's config.json has no patch_size in its vision_config")
        return (pixels.shape[-2] // side) * (pixels.shape[-1] // side)

    def _setting(self, *names: str) -> Any:
        for name in (name for name in names if name in self._config):
            return self._config[name]
        raise InputError(f"images need a config.json beside the model, with its {names[0]}")

    def _token(self, name: str) -> tuple[int, str]:
        id = self._setting(f"{name}_id", f"{name}_index")
        text = self._tokenizer.id_to_token(id) if isinstance(id, int) and 0 <= id < 2**32 else None
        if text is None:
            raise InputError(f"the tokenizer has no token {id!r:.20}, which is the model's {name}")
        return id, text
