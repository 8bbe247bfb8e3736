"""Questions that suit any image, answers that suit most, and prompts made of them."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from onnxq.data.made_up.pictures import picture
from onnxq.data.made_up.texts import passages

QUESTIONS = (
    "What is in this image?",
    "Describe this picture in detail.",
    "What colours and shapes can you see, and where are they?",
    "Write a short caption for this photo, and say why it fits.",
    "Where might this have been taken? Give your reasons.",
    "List the main things in the image, and any text that you can read.",
)

# Each keeps leading up to a word that only the image can settle, such as a colour or a place.
DESCRIPTIONS = (
    "The image shows a group of objects on a plain background. The largest one is in the middle, "
    "and its colour is a pale grey. To the left of it there is a smaller one, which looks like a "
    "leaf. The background is mostly green, with a rough texture. In the top right corner we can "
    "see a dark patch. There are no people in it. It is probably a close-up, taken in daylight.",
    "This is a picture of a scene with many shapes. In the foreground there are several bright "
    "pieces, and behind them is a wall. The main colours are brown, blue and white. At the bottom "
    "of the picture there is a long shadow. The edges are sharp, and the light comes from above. "
    "No text is visible. The style is simple, and the mood is calm. It resembles a painting.",
    "In this photo I can see three main things. The first is a round shape near the centre, which "
    "is painted red. The second, on the right side, is a thin line. The third is the surface "
    "beneath them, which seems to be made of stone. The upper half is lighter than the lower "
    "half. The most common colour is yellow. It may have been taken outdoors, in a garden.",
)

_TEXT_PERIOD = 4  # one prompt in so many has no image
_FITTING_SEEDS = 1 << 20  # so that no picture is both fitted to and judged on


def made_up_prompts(purpose: str, seed: int) -> Iterator[dict[str, Any]]:
    """Records without end. `purpose` is "fitting" or "checking"."""
    texts, first = passages(purpose), seed + (_FITTING_SEEDS if purpose == "fitting" else 0)
    for number in count():
        if number % _TEXT_PERIOD == 1:
            yield {"prompt": texts[number // _TEXT_PERIOD % len(texts)]}
        else:
            yield {"prompt": QUESTIONS[number % len(QUESTIONS)], "image": picture(first + number)}
