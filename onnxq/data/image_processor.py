"""From a picture to a model's pixels, as its preprocessor config describes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from onnxq.errors import InputError, warn
from onnxq.model.config_files import Source, preprocessor_config, read_config

Size = tuple[int, int]  # width and height, as Pillow has them

_KNOWN_STEPS = {
    "do_center_crop",
    "do_convert_annotations",
    "do_convert_rgb",
    "do_flip_channel_order",
    "do_normalize",
    "do_pad",  # to the largest image of a batch, which here has one size
    "do_reduce_labels",
    "do_rescale",
    "do_resize",
}
_LARGEST_CROPPED = 383  # ConvNeXt's processor squeezes a larger image whole
_SQUARE_BEFORE_CROP = ("Beit", "DeiT")
_EXAMPLE = (
    '{"size": {"shortest_edge": 256}, "crop_size": 224, "do_center_crop": true, '
    '"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}'
)


@dataclass(frozen=True)
class Preprocessor:
    exact: Size | None  # what to resize to; or else the two limits that keep the proportions
    shortest: int | None
    longest: int | None
    crop: Size | None
    resample: Image.Resampling
    scale: float
    mean: np.ndarray
    deviation: np.ndarray
    is_bgr: bool

    def shaped(self, image: Image.Image) -> Image.Image:
        image = image.resize(self.exact or self._proportional(image.size), self.resample)
        if self.crop is None:
            return image
        left, top = ((have - want) // 2 for have, want in zip(image.size, self.crop, strict=True))
        return image.crop((left, top, left + self.crop[0], top + self.crop[1]))

    def _proportional(self, size: Size) -> Size:
        short, long = sorted(size)
        wanted = self.shortest or (long if self.longest else short)
        if self.longest and wanted * long > self.longest * short:
            short, long = max(round(self.longest * short / long), 1), self.longest
        else:
            short, long = wanted, wanted * long // short
        return (short, long) if size[0] <= size[1] else (long, short)

    def normalized(self, pixels: np.ndarray) -> np.ndarray:
        """`pixels` is [height, width, channels]."""
        channels = pixels.shape[-1]
        values = (pixels * self.scale - self.mean[:channels]) / self.deviation[:channels]
        return (values[..., ::-1] if self.is_bgr else values).astype(np.float32)


def find_preprocessor(places: Iterable[Source]) -> Preprocessor:
    """That of the first of these files, folders or hub ids to have one."""
    for place in places:
        try:
            if config := _config(place):
                return _from_config(config)
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise InputError(
                f"cannot follow the preprocessor config of {place}: {error}"
            ) from error
    raise InputError(
        "there is no preprocessor_config.json beside the model, to say how it takes an image. "
        f"Copy the original's, or write one such as {_EXAMPLE}"
    )


def _config(place: Source) -> dict[str, Any] | None:
    config = preprocessor_config(place, "image_processor")
    if config or not (timm := read_config(place, "config.json").get("pretrained_cfg")):
        return config
    _, height, width = timm["input_size"]
    return {
        "size": {"shortest_edge": int(min(height, width) / timm.get("crop_pct", 1))},
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "resample": Image.Resampling[timm.get("interpolation", "bicubic").upper()],
        "image_mean": timm["mean"],
        "image_std": timm["std"],
    }


def _from_config(config: dict[str, Any]) -> Preprocessor:
    config = {key: value for key, value in config.items() if value is not None}
    steps = {key for key in config if key.startswith("do_")} - _KNOWN_STEPS
    steps |= {"keep_aspect_ratio", "include_top", "rescale_offset", "size_divisor"}
    if ignored := sorted(key for key in steps if config.get(key)):
        warn(f"images are prepared without the preprocessor's {', '.join(ignored)}")

    size = _size(config) if config.get("do_resize", True) else {}
    exact = _width_and_height(size) if "height" in size else None
    shortest = size.get("shortest_edge")
    crop = _width_and_height(config["crop_size"]) if config.get("do_center_crop") else None
    if shortest and "crop_pct" in config:
        if crop is None and shortest > _LARGEST_CROPPED:
            exact = (shortest, shortest)
        else:
            crop, shortest = crop or (shortest, shortest), int(shortest / config["crop_pct"])

    is_bgr = config.get("do_flip_channel_order", config.get("do_flip_channels", False))
    mean, deviation = 0, 1
    if config.get("do_normalize", "image_mean" in config):
        mean, deviation = config.get("image_mean", 0.5), config.get("image_std", 0.5)
    return Preprocessor(
        exact=exact,
        shortest=shortest and int(shortest),
        longest=size.get("longest_edge", config.get("max_size")),
        crop=crop,
        resample=Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)),
        scale=float(config.get("rescale_factor", 1 / 255) if config.get("do_rescale", 1) else 1),
        mean=np.broadcast_to(np.asarray(mean, float), 3),
        deviation=np.broadcast_to(np.asarray(deviation, float), 3),
        is_bgr=bool(is_bgr),
    )


def _size(config: dict[str, Any]) -> dict[str, int]:
    """Older configs give one number, whose meaning depends on the steps that follow."""
    size = config.get("size", {})
    if isinstance(size, dict):
        return {key: int(value) for key, value in size.items() if value}
    kind = config.get("image_processor_type") or config.get("feature_extractor_type", "")
    is_cropped = config.get("do_center_crop") and not kind.startswith(_SQUARE_BEFORE_CROP)
    if isinstance(size, int) and (is_cropped or config.keys() & {"crop_pct", "max_size"}):
        return {"shortest_edge": size}
    return dict(zip(("width", "height"), _width_and_height(size), strict=True))


def _width_and_height(size: Any) -> Size:
    if isinstance(size, dict):
        return int(size["width"]), int(size["height"])
    height, width = size if isinstance(size, list) else (size, size)
    return int(width), int(height)
