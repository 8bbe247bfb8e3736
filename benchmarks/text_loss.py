"""A language model's loss on the windows that `onnxq compare` takes, and by its measure.

The float model's logits are kept on disk, as computing them takes longer than scoring a quantized
file does. That also lets llama.cpp's files be scored in their own runtime.
"""

import argparse
import json
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
from contenders import LlamaCpp
from store import THREADS, Store

import onnxq
from onnxq.data.text import read_documents
from onnxq.data.windows import WINDOW, token_windows
from onnxq.model.tokenizer import load_tokenizer
from onnxq.running.probing.metrics import Divergence

TEXTS = ("Wiki", "Code")
MEASURED_WINDOWS = 8

Logits = Callable[[np.ndarray], np.ndarray]  # from a window's ids to [tokens, vocabulary]


def windows(model: Path, text: Path, count: int) -> list[np.ndarray]:
    every = token_windows(read_documents(text), load_tokenizer(model), WINDOW, special_tokens=False)
    return list(islice(every, count))


def onnx_logits(folder: Path) -> Logits:
    session = onnxq.session(folder / "model.onnx", threads=THREADS)

    def empty_cache(shape: list[int | str]) -> np.ndarray:
        _, heads, _, size = shape
        if isinstance(size, str):  # genai's builds leave it open
            config = json.loads((folder / "genai_config.json").read_text())
            size = config["model"]["decoder"]["head_size"]
        return np.zeros((1, heads, 0, size), np.float32)

    def logits(ids: np.ndarray) -> np.ndarray:
        rows = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        rows["position_ids"] = np.arange(len(ids))
        inputs = {
            port.name: rows[port.name][None] if port.name in rows else empty_cache(port.shape)
            for port in session.get_inputs()
        }
        return session.run(["logits"], inputs)[0][0]

    return logits


def logits_of(folder: Path) -> Logits:
    if not (folder / "model.gguf").exists():
        return onnx_logits(folder)
    runtime = LlamaCpp(folder / "model.gguf", "cpu", THREADS, WINDOW)
    return lambda ids: runtime.all_logits(ids.tolist())


def text_loss(store: Store, model: str, folder: Path, text: str) -> dict[str, float]:
    """The KL and perplexity of a folder's model.onnx or model.gguf, on one of TEXTS."""
    original = store.export(model)
    file = store.data("wikitext2-test.txt") if text == "Wiki" else Path(argparse.__file__)

    def write_expected(kept: Path) -> None:
        logits = onnx_logits(original)
        for number, ids in enumerate(windows(original, file, MEASURED_WINDOWS)):
            np.save(kept / f"{number}.npy", logits(ids))

    def measure() -> dict[str, float]:
        kept = store.made(f"{model}/logits-{text}", write_expected)
        logits, divergence = logits_of(folder), Divergence()
        for number, ids in enumerate(windows(original, file, MEASURED_WINDOWS)):
            expected = np.load(kept / f"{number}.npy", mmap_mode="r")
            divergence.add(expected, logits(ids), np.append(ids[1:], -1))
        return divergence.figures()

    return store.score(folder, text, measure)
