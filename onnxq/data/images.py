"""Samples from a folder of images."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from onnxq.data.listing import files_of_kind, shuffled
from onnxq.data.parts import Part, items_in
from onnxq.data.preprocessing import Preprocessor, find_preprocessor
from onnxq.errors import InputError, warn
from onnxq.model.config_files import Source
from onnxq.model.interface import Interface, Sample
from onnxq.model.ports import Port

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff")

_PIXEL_MASK = "pixel_mask"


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
        readable = (image for image in map(_read, self._files) if image is not None)
        images, size = map(self._reader.pixels, readable), self._reader.batch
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


class ImageReader:
    """Makes a model's samples from pictures, as its preprocessor config says."""

    def __init__(self, interface: Interface, places: Iterable[Source]) -> None:
        self._port, self._mask = _image_port(interface), interface.ports.get(_PIXEL_MASK)
        self._preprocessor = find_preprocessor(places)
        self._has_channels_last = self._port.size(3) in (1, 3) and self._port.size(1) not in (1, 3)
        self.batch = self._port.size(0) or 1  # the images in a sample

    def pixels(self, image: Image.Image) -> np.ndarray:
        """[height, width, channels]"""
        axes = (3, 1, 2) if self._has_channels_last else (1, 2, 3)
        channels, height, width = map(self._port.size, axes)
        image = self._preprocessor.shaped(image.convert("L" if channels == 1 else "RGB"))
        image = _fitted(image, width, height, self._preprocessor)
        pixels = np.atleast_3d(np.asarray(image))
        # A model that takes bytes normalizes them itself.
        return pixels if self._port.dtype.kind in "iu" else self._preprocessor.normalized(pixels)

    def sample(self, batch: Sequence[np.ndarray]) -> Sample:
        """From the `pixels` of `self.batch` images."""
        pixels = np.stack(batch)
        sample = {self._port.name: pixels}
        if not self._has_channels_last:
            sample[self._port.name] = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
        if self._mask:
            shape = [self._mask.size(axis) or size for axis, size in enumerate(pixels.shape[:3])]
            sample[_PIXEL_MASK] = np.ones(shape, self._mask.dtype)
        return sample


def _image_port(interface: Interface) -> Port:
    ports = [port for name, port in interface.ports.items() if name != _PIXEL_MASK]
    if len(ports) == 1 and len(ports[0].shape) == 4:
        return ports[0]
    names = ", ".join(interface.ports)
    raise InputError(f"images cannot supply the model's inputs ({names}); give them in a .npz file")


def _fitted(
    image: Image.Image, width: int | None, height: int | None, preprocessor: Preprocessor
) -> Image.Image:
    size = (width or image.width, height or image.height)
    if size == image.size:
        return image
    warn(f"images are resized to the model's {size[0]}×{size[1]}, which is not the preprocessor's")
    return image.resize(size, preprocessor.resample)


def _read(path: Path) -> Image.Image | None:
    """The picture as a viewer shows it: upright, in 8 bits, and on white where it is clear."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        warn(f"{path} is left out, as it cannot be read: {error}")
        return None
    if image.mode.startswith(("I", "F")):  # converting would cut these off at 255
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
