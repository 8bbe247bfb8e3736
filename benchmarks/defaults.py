"""What `onnxq rewrite` makes with no options and no data, scored on real text, photos and speech.

    python benchmarks/defaults.py FOLDER --wiki wikitext2-test.txt --photos PHOTOS --clips CLIPS

FOLDER keeps the exports, and those that it lacks are made. CLIPS is as in speech.py. Encoders are
set against ONNX Runtime's quantize_dynamic; encoders.py times the two.
"""

import argparse
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from onnxruntime.quantization import QuantType, quantize_dynamic

import onnxq
from onnxq.terminal import size_text

Scores = Callable[[Path, Path, argparse.Namespace], Iterator[str]]
SENTENCES = 250


def language_model(model: Path, ours: Path, options: argparse.Namespace) -> Iterator[str]:
    for name, text in (("Wiki", options.wiki), ("code", argparse.__file__)):
        yield f"KL on {name} {onnxq.compare(model, ours, text=text)['kl']:.3f}"


def text_encoder(model: Path, ours: Path, options: argparse.Namespace) -> Iterator[str]:
    sentences = re.findall(r"[A-Z][^.=\n]{40,200} \.", options.wiki.read_text("utf-8"))
    lines = ours.with_name("sentences.txt")
    lines.write_text("\n".join(sentences[:: len(sentences) // SENTENCES]), "utf-8")
    return against_dynamic(model, ours, text=lines, windows=SENTENCES)


def image_encoder(model: Path, ours: Path, options: argparse.Namespace) -> Iterator[str]:
    return against_dynamic(model, ours, images=options.photos)


def against_dynamic(model: Path, ours: Path, **data: object) -> Iterator[str]:
    dynamic = ours.with_name("dynamic.onnx")
    quantize_dynamic(
        model / "model.onnx",
        dynamic,
        op_types_to_quantize=["MatMul", "Gather"],
        per_channel=True,
        reduce_range=True,
        weight_type=QuantType.QInt8,
    )
    for name, path in (("ours", ours), ("quantize_dynamic", dynamic)):
        result = onnxq.compare(model, path, **data)
        keys = ("pooled_cosine", "kl", "top1_agreement")
        figures = [f"{key} {result[key]:.4f}" for key in keys if result[key] is not None]
        size = size_text(result["candidate_bytes"])
        yield f"{name}: {size}, {', '.join(figures)}, on {result['examples']} examples"


def image_classifier(model: Path, ours: Path, options: argparse.Namespace) -> Iterator[str]:
    result = onnxq.compare(model, ours, images=options.photos)
    yield f"KL {result['kl']:.3f} on {result['examples']} photos"


def speech_model(model: Path, ours: Path, options: argparse.Namespace) -> Iterator[str]:
    import soundfile
    import speech

    if not options.clips.exists():
        speech.synthesize(options.clips)
    wide, silence = ours.with_name("6 bits"), ours.with_name("silence.wav")
    onnxq.rewrite(model, wide, bits=6, check=False)
    soundfile.write(silence, np.zeros(5 * speech.RATE), speech.RATE)
    files = speech.conditions(options.clips, ours.parent)
    noisy = {name: said for name, said in files.items() if "noise" in name}
    for name, folder in (("ours", ours), ("--bits 6", wide)):
        _, size, rate, _ = speech.measure(folder, noisy)
        heard = onnxq.generate(folder, audio=silence)["text"]
        yield f"{name}: {size}, word errors with noise {rate}, and from silence {heard!r}"


MODELS: dict[str, tuple[str, Scores]] = {
    "smol": ("HuggingFaceTB/SmolLM2-135M-Instruct", language_model),
    "distilgpt2": ("distilbert/distilgpt2", language_model),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", text_encoder),
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", text_encoder),
    "dinov2": ("facebook/dinov2-small", image_encoder),
    "resnet": ("microsoft/resnet-50", image_classifier),
    "whisper": ("openai/whisper-tiny", speech_model),
}


def report(name: str, scratch: Path, options: argparse.Namespace) -> None:
    (source, scores), model = MODELS[name], options.folder / name
    if not model.exists():
        onnxq.export(source, model)
    summary = onnxq.rewrite(model, f"{scratch}/ours/")
    check = summary["check"]
    print(f"{source}: {size_text(summary['output_bytes'])} in {summary['seconds']:.0f} s")
    figure = check["figure"]
    print(f"  the check's {figure}: {check[figure]:.4f}; plain INT4's: {check['plain_int4']}")
    for line in scores(model, Path(summary["output"]), options):
        print(f"  {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    for name in ("--wiki", "--photos", "--clips"):
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # quantize_dynamic's advice
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            report(name, Path(scratch), options)


if __name__ == "__main__":
    main()
