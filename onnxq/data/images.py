"""Read an image as people save it, and make samples of a folder of them."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from onnxq.data.image_processor import PIXEL_MASK, PIXELS, find_image_processor
from onnxq.data.listing import files_of_kind, shuffled
from onnxq.data.parts import Part, items_in
from onnxq.errors import InputError, warn
from onnxq.model.config_files import Source
from onnxq.model.interface import Interface, Sample
from onnxq.model.ports import Port

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff")
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)  # what Pillow raises

_MOST_PIXELS = 25_000_000  # a processor makes several copies of what it is given
_EXAMPLE_CONFIG = (
    '{"size": {"shortest_edge": 256}, "crop_size": 224, "do_center_crop": true, '
    '"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}'
)


class ImageSamples:
    """The samples of a folder. Each image is read when it is needed."""

    def __init__(
        self,
        source: Source,
        interface: Interface,
        places: Iterable[Source],
        seed: int,
        part: Part = "all",
    ) -> None:
        self._source = source
        self._files = shuffled(items_in(part, files_of_kind(source, SUFFIXES, "images")), seed)
        self._reader = ImageReader(interface, places)

    def __len__(self) -> int:
        """At most so many, as a file may turn out to be damaged."""
        return len(self._files) // self._reader.batch

    def __iter__(self) -> Iterator[Sample]:
        images, size = filter(None, map(self._prepared, self._files)), self._reader.batch
        is_empty = True
        while len(batch := list(islice(images, size))) == size:
            is_empty = False
            yield self._reader.sample(batch)
        if is_empty:
            raise InputError(
                f"{self._source} holds {len(batch)} readable images; the model needs {size}"
            )
        if batch:
            warn(f"the model takes batches of {size}, which leaves {len(batch)} images out")

    def _prepared(self, path: Path) -> Sample | None:
        try:
            return self._reader.pixels(read_image(path, self._reader.resizes))
        except UNREADABLE as error:
            warn(f"{path} is left out, as it cannot be read: {error}")
            return None


class ImageReader:
    """Makes a model's samples from pictures, with its own image processor."""

    def __init__(self, interface: Interface, places: Iterable[Source]) -> None:
        self._port, self._mask = _image_port(interface), interface.ports.get(PIXEL_MASK)
        processor = find_image_processor(places)
        if processor is None:
            raise InputError(
                "there is no preprocessor_config.json beside the model, to say how it takes an "
                f"image. Copy the original's, or write one such as {_EXAMPLE_CONFIG}"
            )
        self._processor, self.resizes = processor, processor.resizes
        self._has_channels_last = self._port.size(3) in (1, 3) and self._port.size(1) not in (1, 3)
        self.batch = self._port.size(0) or 1  # the images in a sample

    def pixels(self, image: Image.Image) -> Sample:
        """The model's inputs for one image, without a batch axis."""
        axes = (3, 1, 2) if self._has_channels_last else (1, 2, 3)
        channels, height, width = map(self._port.size, axes)
        as_bytes = self._port.dtype.kind in "iu"  # such a model normalizes them itself
        options = {"do_rescale": False, "do_normalize": False} if as_bytes else {}
        made = self._processor(image.convert("L") if channels == 1 else image, **options)
        shape = list(np.shape(made.get(PIXELS, ())))
        if len(shape) != 4 or shape[0] != 1:
            raise InputError(
                f"its {PIXELS} have shape {shape}, and the model takes one plain image"
            )
        pixels = _fitted(made[PIXELS][0, :channels], height, width)
        inputs = {self._port.name: pixels.transpose(1, 2, 0) if self._has_channels_last else pixels}
        if self._mask:
            size = [self._mask.size(axis) or pixels.shape[axis] for axis in (1, 2)]
            is_given = PIXEL_MASK in made and list(made[PIXEL_MASK].shape[1:]) == size
            inputs[PIXEL_MASK] = made[PIXEL_MASK][0] if is_given else np.ones(size, np.int64)
        return inputs

    def sample(self, batch: Sequence[Sample]) -> Sample:
        """From the `pixels` of `self.batch` images."""
        if len({inputs[self._port.name].shape for inputs in batch}) > 1:
            raise InputError(f"the model takes batches of {self.batch}, so images need one size")
        return {name: np.stack([inputs[name] for inputs in batch]) for name in batch[0]}


def _image_port(interface: Interface) -> Port:
    ports = [port for name, port in interface.ports.items() if name != PIXEL_MASK]
    if len(ports) == 1 and len(ports[0].shape) == 4:
        return ports[0]
    names = ", ".join(interface.ports)
    raise InputError(f"images cannot supply the model's inputs ({names}); give them in a .npz file")


def _fitted(pixels: np.ndarray, height: int | None, width: int | None) -> np.ndarray:
    """[channels, height, width] at the size that the model fixes, if it does."""
    height, width = height or pixels.shape[1], width or pixels.shape[2]
    if (height, width) == pixels.shape[1:]:
        return pixels
    warn(f"images are resized to the model's {width}×{height}, which is not the preprocessor's")
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in pixels)
    resized = [np.asarray(p.resize((width, height), Image.Resampling.BILINEAR)) for p in planes]
    return np.stack(resized).astype(pixels.dtype)


def read_image(file: Path | BinaryIO, may_shrink: bool = True) -> Image.Image:
    large_is_fine = warnings.catch_warnings(
        action="ignore", category=Image.DecompressionBombWarning
    )
    Image.init()
    formats = [name for name in Image.ID if name != "EPS"]  # which is a program, for Ghostscript
    with large_is_fine, Image.open(file, formats=formats) as stored:
        return as_shown(_shrunk(stored) if may_shrink else stored)


def as_shown(stored: Image.Image) -> Image.Image:
    """A copy as a viewer shows it: upright, in 8 bits, and on white where it is clear."""
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # converting would cut these off at 255
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB") if image.mode in ("1", "P") else image


def _shrunk(image: Image.Image) -> Image.Image:
    """At most _MOST_PIXELS of it. A JPEG is decoded at the smaller size in the first place."""
    factor = math.ceil(math.sqrt(image.width * image.height / _MOST_PIXELS))
    if factor <= 1:
        return image
    size = math.ceil(image.width / factor), math.ceil(image.height / factor)
    image.draft(None, size)
    # Pillow averages the pixels of any other mode only in a converted copy of the whole.
    averages = image.mode in ("L", "RGB", "CMYK")
    return image.resize(size, Image.Resampling.BOX if averages else Image.Resampling.NEAREST)
