"""Pictures with the statistics of photographs: edges at every scale, textures and shading.

They are "dead leaves": opaque shapes that hide each other, whose sizes follow a power law. White
noise would not do, since no layer of a vision model responds to it as it does to a photograph.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

_SIDE = 320
_MOST_LEAVES = 250
_SMALLEST, _LARGEST = 3, 200  # radii, in pixels
_COLOURS = 6  # a scene has few, in many shades


def picture(seed: int) -> Image.Image:
    random = np.random.default_rng(seed)
    greys = random.uniform(30, 225, (_COLOURS, 1))
    palette = greys + random.normal(0, random.uniform(8, 35), (_COLOURS, 3))
    image = Image.fromarray(_bytes(palette[0] + 40 * _clouds(random, falloff=1.8)))
    draw = ImageDraw.Draw(image)
    radii = 1 / random.uniform(1 / _LARGEST, 1 / _SMALLEST, random.integers(30, _MOST_LEAVES))
    middle = random.uniform(0.3, 0.7, 2) * _SIDE
    # The large leaves fall first, or they would hide the rest. Small ones crowd round a subject.
    for radius in sorted(radii * random.uniform(1, 2), reverse=True):
        angles = np.sort(random.uniform(0, 2 * np.pi, random.integers(3, 16)))
        outline = radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        corners = random.normal(middle, _SIDE / 5 + radius) + outline * random.uniform(0.3, 1.7, 2)
        colour = _bytes(random.choice(palette) * random.uniform(0.6, 1.3))
        draw.polygon(corners.ravel().tolist(), tuple(colour.tolist()))
    blurred = image.filter(ImageFilter.GaussianBlur(random.uniform(0.4, 1.5)))
    texture = random.uniform(5, 25) * _clouds(random, falloff=1.4)
    return Image.fromarray(_bytes(np.asarray(blurred) + texture))


def _clouds(random: np.random.Generator, falloff: float) -> np.ndarray:
    """[side, side, 1] of unit variance, whose amplitude falls as 1 / frequency ** `falloff`."""
    frequencies = np.hypot(np.fft.fftfreq(_SIDE)[:, None], np.fft.rfftfreq(_SIDE))
    frequencies[0, 0] = np.inf
    spectrum = np.fft.rfft2(random.standard_normal((_SIDE, _SIDE))) / frequencies**falloff
    field = np.fft.irfft2(spectrum)
    return (field / field.std())[..., None]


def _bytes(values: np.ndarray) -> np.ndarray:
    return np.clip(values, 0, 255).astype(np.uint8)
