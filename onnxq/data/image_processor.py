"""A model's own image processor, which transformers runs with Pillow and NumPy."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image

from onnxq.errors import InputError, require
from onnxq.model.config_files import Source, find_file, preprocessor_config, read_config

PIXELS, PIXEL_MASK = "pixel_values", "pixel_mask"

_CLASS_KEYS = ("image_processor_type", "feature_extractor_type", "auto_map")
_MOST_RESIZED_PIXELS = 1 << 22
_USUAL_RATIO = 4  # an image up to so many times as long as it is wide is never cut
_LONGEST_PADDED_SIDE = 4096


class ImageProcessor:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.resizes = bool(getattr(processor, "do_resize", False))
        self.size = dict(getattr(processor, "size", None) or {})
        mean = getattr(processor, "image_mean", None)
        self._mode = "L" if isinstance(mean, list | tuple) and len(mean) == 1 else "RGB"

    def __call__(self, image: Image.Image, **options: Any) -> dict[str, Any]:
        """The model's inputs for a batch of one image. `options` override the config."""
        with _failing_as(f"{type(self._processor).__name__} fails"):
            image = self._bounded(image)
            image = image if image.mode == self._mode else image.convert(self._mode)
            return dict(self._processor(image, return_tensors="np", **options))

    def _bounded(self, image: Image.Image) -> Image.Image:
        """A thin image, made such that no step of the processor blows it up."""
        short, long = sorted(image.size)
        if long <= _USUAL_RATIO * short or not self.resizes:
            return image
        size = self.size
        if size.get("shortest_edge") and not size.get("longest_edge"):
            # Only its middle is kept, which is all that the usual centre crop reads.
            ratio = max(_MOST_RESIZED_PIXELS // size["shortest_edge"] ** 2, _USUAL_RATIO)
            margin = max(long - ratio * short, 0) // 2
            left, top = (margin, 0) if image.width == long else (0, margin)
            return image.crop((left, top, image.width - left, image.height - top))
        if getattr(self._processor, "do_pad", False) and long > _LONGEST_PADDED_SIDE:
            return image.reduce(math.ceil(long / _LONGEST_PADDED_SIDE))  # it may pad to a square
        return image


def find_image_processor(places: Iterable[Source]) -> ImageProcessor | None:
    """That of the first of these files, folders or hub ids to have a config for one."""
    for place in places:
        config = preprocessor_config(place, "image_processor")
        model = read_config(place, "config.json")
        if config or "pretrained_cfg" in model:
            with _failing_as(f"cannot follow the preprocessor config of {place}"):
                processor = ImageProcessor(_load(place, config, model))
                processor(Image.new("RGB", (64, 48)))  # a fault of the config is no image's
            return processor
    return None


def _load(place: Source, config: dict[str, Any], model: dict[str, Any]) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that torch is absent
    transformers = require("transformers", "images")
    if not config:
        return _plain_processor(_timm_steps(model["pretrained_cfg"]))
    by_model_type = require("transformers.models.auto.image_processing_auto", "images")
    is_known = model.get("model_type") in by_model_type.IMAGE_PROCESSOR_MAPPING_NAMES
    if not is_known and not any(config.get(key) for key in _CLASS_KEYS):
        return _plain_processor(config)
    file = find_file(place, "preprocessor_config.json") or find_file(place, "processor_config.json")
    assert file is not None
    return transformers.AutoImageProcessor.from_pretrained(
        file.parent, backend="pil", trust_remote_code=False
    )


def _plain_processor(config: dict[str, Any]) -> Any:
    """For a config that names no class: resize, crop, rescale and normalize, as far as it says."""
    steps = {
        "do_resize",
        "do_center_crop",
        "do_rescale",
        "do_normalize",
        "do_convert_rgb",
        "do_pad",
    }
    if unknown := sorted(
        key for key in config.keys() - steps if key.startswith("do_") and config[key]
    ):
        raise InputError(
            f"it sets {unknown[0]}, but has no image_processor_type to say what that is"
        )
    defaults = {
        "do_resize": "size" in config,
        "default_to_square": not config.get("do_center_crop"),  # the meaning of a lone size
        "resample": Image.Resampling.BILINEAR,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": "image_mean" in config,
    }
    backends = require("transformers.image_processing_backends", "images")
    return backends.PilBackend(**defaults | config)


def _timm_steps(config: dict[str, Any]) -> dict[str, Any]:
    """timm's own processor needs torch, so its settings go to the plain one."""
    _, height, width = config["input_size"]
    mode, share = config.get("crop_mode") or "center", config.get("crop_pct") or 0.875
    sizes = {"squash": {"height": int(height / share), "width": int(width / share)}}
    if height == width:
        sizes["center"] = {"shortest_edge": int(height / share)}
    if mode not in sizes:
        raise InputError(f"timm's crop_mode '{mode}' is not supported at {height}×{width}")
    return {
        "size": sizes[mode],
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "resample": Image.Resampling[config.get("interpolation", "bicubic").upper()],
        "image_mean": config["mean"],
        "image_std": config["std"],
    }


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each processor raises what it likes
        reason = " ".join(str(error).split())[:400]
        raise InputError(f"{what}: {reason}") from error
