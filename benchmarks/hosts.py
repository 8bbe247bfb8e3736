"""SmolLM2-135M's folders in onnxruntime-genai, against the int4 build of genai's own builder.

Each runs in a process of its own, in turns, with the better of a whole prompt and chunks of 256.
The baseline is the builder's default, which scores every token of a prompt, as our files do. With
prune_lm_head it scores only the last, and lm-evaluation-harness cannot use it. KL is on WikiText-2.
It needs onnxruntime-genai.
"""

import json
import shutil
from pathlib import Path

import language_models
from contenders import Genai
from peers import pairs
from race import FIGURES, LENGTHS, is_sound, race
from store import THREADS, Store, Table, megabytes, model_bytes
from text_loss import text_loss

import onnxq
from onnxq.hosts.genai import CONFIG

ROUNDS = 2
BASELINE, PRUNED = "genai's int4 build", "The same, with `prune_lm_head`"
OURS, BODIES = "`--for genai`", "The same model, without the library"
ORT = "`--for genai --target ort --bits 4`"


def without_library(store: Store, source: Path) -> Path:
    """The same model, with the config that a plain rewrite writes."""

    def copy(folder: Path) -> None:
        shutil.copytree(source, folder, dirs_exist_ok=True)
        config = json.loads((source / CONFIG).read_text())
        del config["model"]["decoder"]["session_options"]["custom_ops_library"]
        (folder / CONFIG).write_text(json.dumps(config))

    return store.made("smol/for-genai-without-library", copy)


def folders(store: Store) -> dict[str, Path]:
    builder = (store.checkpoint("smol"), store.folder / "smol", "cpu")
    ours = store.rewrite("smol", "--for", "genai")
    decoder = json.loads((ours / CONFIG).read_text())["model"]["decoder"]
    # A folder that was kept from an earlier run holds an earlier build of the library.
    shutil.copy(onnxq.library_path(), ours / decoder["session_options"]["custom_ops_library"])
    return {
        BASELINE: language_models.genai_folder(*builder, every_token=True),
        PRUNED: language_models.genai_folder(*builder),
        OURS: ours,
        BODIES: without_library(store, ours),
        ORT: store.rewrite("smol", "--for", "genai", "--target", "ort", "--bits", "4"),
    }


def losses(store: Store) -> dict[str, float]:
    paths = folders(store)
    kl = {
        name: text_loss(store, "smol", paths[name], "Wiki")["kl"] for name in (BASELINE, OURS, ORT)
    }
    return kl | {PRUNED: kl[BASELINE], BODIES: kl[OURS]}  # which have the same weights


def prepare(store: Store) -> None:
    losses(store)


def tables(store: Store, quick: bool) -> dict[str, Table]:
    paths, kl = folders(store), losses(store)
    rounds, longest = (1, 16) if quick else (ROUNDS, max(LENGTHS))
    runners = {name: (Genai, folder) for name, folder in paths.items()}
    result = race(runners, "cpu", THREADS, rounds, longest)
    if faulty := [row for row in result["settings"] if not is_sound(row)]:
        raise RuntimeError(f"these failed: {faulty}")
    best, rows = result["best"], []
    for name, folder in paths.items():
        ratios = {key: best[name][key] / best[BASELINE][key] for key in FIGURES}
        size = megabytes(model_bytes(folder))
        rows.append([name, size, f"{kl[name]:.3f}", *pairs(ratios, "{:.2f}×")])
    lengths = [f"Prefill / decode, {length:,} tokens" for length in LENGTHS]
    return {"genai": [["In genai", "File", "KL", *lengths], *rows]}
