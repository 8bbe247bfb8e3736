"""The word error rate of speech models, such as Whisper in float and quantized.

    python benchmarks/speech.py CLIPS MODEL_DIR...

CLIPS is a folder of recordings, each with a .txt file of its words. If it is absent, it is made:
a Piper voice reads speech.txt. That is synthetic speech of one speaker, so it ranks the models, and
says little of their rates on real recordings. Needs `pip install jiwer piper-tts`.
"""

import argparse
import re
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import soundfile
from huggingface_hub import hf_hub_download

from onnxq import generate_many
from onnxq.data.audio import audio_blocks
from onnxq.terminal import print_table, size_text

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 16000
SIGNAL_TO_NOISE_DB = 10


def synthesize(folder: Path) -> None:
    import piper

    repository, name = VOICE
    voice = piper.PiperVoice.load(*(hf_hub_download(repository, name + e) for e in ("", ".json")))
    steady = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)  # the same sound on each run
    folder.mkdir(parents=True)
    for number, line in enumerate(Path(__file__).with_suffix(".txt").read_text().splitlines()):
        sound = np.concatenate([part.audio_float_array for part in voice.synthesize(line, steady)])
        soundfile.write(folder / f"{number:02}.wav", sound, voice.config.sample_rate)
        (folder / f"{number:02}.txt").write_text(line + "\n")


def conditions(clips: Path, scratch: Path) -> dict[str, dict[Path, str]]:
    """For each, the words of every file."""
    clean = {path: path.with_suffix(".txt").read_text() for path in sorted(clips.glob("*.wav"))}
    sounds = [np.concatenate([*audio_blocks(path, RATE)]) for path in clean]
    random = np.random.default_rng(0)
    noisy = {scratch / path.name: words for path, words in clean.items()}
    for path, sound in zip(noisy, sounds, strict=True):
        noise = random.normal(0, sound.std() * 10 ** (-SIGNAL_TO_NOISE_DB / 20), len(sound))
        soundfile.write(path, sound + noise, RATE, "FLOAT")
    joined = np.concatenate([np.pad(sound, (0, RATE // 3)) for sound in sounds])
    soundfile.write(scratch / "joined.flac", joined, RATE)
    return {
        "clips": clean,
        f"with noise {SIGNAL_TO_NOISE_DB} dB down": noisy,
        f"as one file of {len(joined) / RATE:.0f} s": {
            scratch / "joined.flac": " ".join(clean.values())
        },
    }


def words_of(text: str) -> str:
    return " ".join(re.findall(r"[\w']+", text.lower()))


def measure(model: Path, files: dict[str, dict[Path, str]]) -> list[str]:
    cells, seconds, heard = [], 0.0, 0.0
    for said in files.values():
        results = generate_many(model, audio=list(said), language="en", batch_size=1)
        texts = [words_of(result["text"]) for result in results]
        cells.append(f"{jiwer.wer([*map(words_of, said.values())], texts):.1%}")
        seconds += sum(result["seconds"] for result in results)
        heard += sum(result["audio_seconds"] for result in results)
    size = sum(path.stat().st_size for path in model.glob("*.onnx*"))
    return [str(model), size_text(size), *cells, f"{heard / seconds:.1f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("models", type=Path, nargs="*")
    arguments = parser.parse_args()
    if not arguments.clips.exists():
        synthesize(arguments.clips)
    with tempfile.TemporaryDirectory() as scratch:
        files = conditions(arguments.clips, Path(scratch))
        print(f"{len(words_of(' '.join(files['clips'].values())).split())} words")
        rows = [measure(model, files) for model in arguments.models]
    print_table(["model", "size", *files, "real time"], rows)


if __name__ == "__main__":
    main()
