"""SmolVLM-256M-Instruct's default rewrite against its float32 export.

KL and top-1 agreement are `onnxq compare`'s, over the float model's own answers to questions about
8 photos. There each photo is one tile, since all of its tiles would take a minute. The time to the
first token is for "What is in this image?" about a photo of 4 by 3, as `generate` takes it, in 13
tiles. It covers the vision encoder and the prompt, but neither loading the model nor preparing
the pixels. It is one run of each.
"""

import json
import shutil
from pathlib import Path

from PIL import Image
from store import THREADS, Store, Table, megabytes, model_bytes

import onnxq
from onnxq.data.images import read_image
from onnxq.model.config_files import own_files

MODEL, QUESTION = "smolvlm", "What is in this image?"
PHOTOS = 8


def one_tile_files(store: Store) -> Path:
    """The model's tokenizer and configs, with a processor that does not cut a photo up."""

    def write(folder: Path) -> None:
        for name, file in own_files(store.export(MODEL)).items():
            shutil.copyfile(file, folder / name)
        config = folder / "preprocessor_config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"do_image_splitting": False})
        )

    return store.made(f"{MODEL}/one-tile", write)


def accuracy(store: Store) -> dict[str, float]:
    def measure() -> dict[str, float]:
        result = onnxq.compare(
            store.export(MODEL),
            store.rewrite(MODEL),
            images=store.data("photos"),
            windows=PHOTOS,
            tokenizer=one_tile_files(store),
        )
        return {key: result[key] for key in ("kl", "top1_agreement", "predictions")}

    return store.score(store.rewrite(MODEL), "photos", measure)


def prepare(store: Store) -> None:
    accuracy(store)


def first_token_seconds(folder: Path, photo: Image.Image, files: Path | None) -> float:
    options = {"max_new_tokens": 1, "threads": THREADS, "tokenizer": files}
    result = onnxq.generate(folder, QUESTION, image=photo, **options)
    return result["prompt_tokens"] / result["prefill_tokens_per_second"]


def tables(store: Store, quick: bool) -> dict[str, Table]:
    folders = store.export(MODEL), store.rewrite(MODEL)
    photo = read_image(min(store.data("photos").glob("*.jpg"))).resize((1024, 768))
    files = one_tile_files(store) if quick else None
    slow, fast = (first_token_seconds(folder, photo, files) for folder in folders)
    scores = accuracy(store)
    sizes = [megabytes(model_bytes(folder)) for folder in folders]
    kl, agreement = f"{scores['kl']:.3f}", f"{scores['top1_agreement']:.1%}"
    return {
        "vision": [
            ["SmolVLM-256M-Instruct", "Size", "KL", "Top-1 agreement", "First token", "Speed"],
            ["float32", sizes[0], "0", "100%", f"{slow:.1f} s", "1.00×"],
            ["The default", sizes[1], kl, agreement, f"{fast:.1f} s", f"{slow / fast:.2f}×"],
        ]
    }
