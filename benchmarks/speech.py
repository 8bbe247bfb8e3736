"""whisper-tiny's word errors, and its speed against faster-whisper.

A Piper voice reads the twelve sentences of speech.txt. That is synthetic speech of one speaker, so
it ranks the models, and says little of their rates on real recordings. The speed is that of
transcribing the clips as one file, greedily and with timestamps, from the file to the text; loading
the model is left out. The two tools take turns, and each figure is a median. It needs
`pip install faster-whisper jiwer piper-tts`.
"""

import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import soundfile
from store import MODELS, THREADS, Store, Table, megabytes, model_bytes

import onnxq
from onnxq.data.audio import audio_blocks
from onnxq.decoding.generator import Generator
from onnxq.generation.jobs import only_result, run_jobs
from onnxq.generation.request import make_request, make_speech_request
from onnxq.generation.speech import SpeechModel, Transcription
from onnxq.model.bundle import open_bundle

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 16000
SIGNAL_TO_NOISE_DB = 10
ROUNDS = 7
PEER = "faster-whisper, int8"
REWRITES = {"default": (), "`--bits 4`": ("--bits", "4")}


def synthesize(folder: Path) -> None:
    import piper
    from huggingface_hub import hf_hub_download

    repository, name = VOICE
    voice = piper.PiperVoice.load(*(hf_hub_download(repository, name + e) for e in ("", ".json")))
    steady = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)  # the same sound on each run
    folder.mkdir(parents=True)
    for number, line in enumerate(Path(__file__).with_suffix(".txt").read_text().splitlines()):
        sound = np.concatenate([part.audio_float_array for part in voice.synthesize(line, steady)])
        soundfile.write(folder / f"{number:02}.wav", sound, voice.config.sample_rate)
        (folder / f"{number:02}.txt").write_text(line + "\n")


def clips(store: Store) -> dict[Path, str]:
    """Each recording, with its words."""
    folder = store.folder / "data" / "clips"
    if not folder.exists():
        synthesize(folder)
    return {path: path.with_suffix(".txt").read_text() for path in sorted(folder.glob("*.wav"))}


def write_noisy_and_joined(recordings: list[Path], folder: Path) -> None:
    sounds = [np.concatenate([*audio_blocks(path, RATE)]) for path in recordings]
    random = np.random.default_rng(0)
    for path, sound in zip(recordings, sounds, strict=True):
        noise = random.normal(0, sound.std() * 10 ** (-SIGNAL_TO_NOISE_DB / 20), len(sound))
        soundfile.write(folder / path.name, sound + noise, RATE, "FLOAT")
    joined = np.concatenate([np.pad(sound, (0, RATE // 3)) for sound in sounds])
    soundfile.write(folder / "joined.flac", joined, RATE)


def noisy_and_joined(store: Store) -> tuple[dict[Path, str], dict[Path, str]]:
    clean = clips(store)
    folder = store.made("whisper/sounds", partial(write_noisy_and_joined, list(clean)))
    noisy = {folder / path.name: words for path, words in clean.items()}
    return noisy, {folder / "joined.flac": " ".join(clean.values())}


def error_rate(said: list[str], heard: list[str]) -> float:
    def words(text: str) -> str:
        return " ".join(re.findall(r"[\w']+", text.lower()))

    return jiwer.wer([*map(words, said)], [*map(words, heard)])


def transcribed_error_rate(model: Path, said: dict[Path, str]) -> float:
    results = onnxq.generate_many(model, audio=list(said), language="en")
    return error_rate(list(said.values()), [result["text"] for result in results])


def rewrites(store: Store) -> dict[str, Path]:
    return {name: store.rewrite("whisper", *flags) for name, flags in REWRITES.items()}


def accuracy_table(store: Store) -> Table:
    conditions = {"clean": clips(store), "noisy": noisy_and_joined(store)[0]}
    table = [["whisper-tiny", "Size", "Word errors", f"With noise {SIGNAL_TO_NOISE_DB} dB down"]]
    for name, model in ({"float32": store.export("whisper")} | rewrites(store)).items():
        rates = (
            store.score(model, condition, partial(transcribed_error_rate, model, said))
            for condition, said in conditions.items()
        )
        table.append([name, megabytes(model_bytes(model)), *(f"{rate:.1%}" for rate in rates)])
    return table


def peer_folder(store: Store) -> Path:
    def convert(folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        converter = TransformersConverter(MODELS["whisper"], copy_files=["tokenizer.json"])
        converter.convert(str(folder), quantization="int8", force=True)

    return store.made("whisper/ctranslate2", convert)


def peer_transcriber(folder: Path, sound: Path) -> Callable[[], str]:
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder), device="cpu", compute_type="int8", cpu_threads=THREADS)
    # onnxq does not prompt a window with the text before it, which costs time too.
    options = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}

    def transcribe() -> str:
        segments, _ = model.transcribe(str(sound), language="en", **options)
        return "".join(segment.text for segment in segments)

    return transcribe


def our_transcriber(folder: Path, sound: Path) -> Callable[[], str]:
    """As `onnxq.generate`, with the model opened once."""
    generator = Generator(open_bundle(folder, rewritten=True, whole=True), None, "cpu", THREADS)
    speech = make_speech_request(sound, "en", task=None, timestamps=True, subtitles=None)
    model = SpeechModel(generator, speech)
    generator.open()

    def transcribe() -> str:
        job = Transcription(model, sound, make_request(temperature=0))
        return only_result(run_jobs(generator, [job], rows=1, lookup=True))["text"]

    return transcribe


def speed_table(store: Store, rounds: int) -> Table:
    ((sound, words),) = noisy_and_joined(store)[1].items()
    tools = {PEER: peer_transcriber(peer_folder(store), sound)}
    tools |= {f"onnxq, {name}": our_transcriber(f, sound) for name, f in rewrites(store).items()}
    seconds: dict[str, list[float]] = {name: [] for name in tools}
    texts = {}
    for _ in range(rounds):
        for name, transcribe in tools.items():
            start = time.perf_counter()
            texts[name] = transcribe()
            seconds[name].append(time.perf_counter() - start)
    length = soundfile.info(sound).duration
    table = [[f"{length:.0f} s of speech", "Seconds", "Speed", "Word errors"]]
    for name, times in seconds.items():
        taken = statistics.median(times)
        speed = statistics.median(seconds[PEER]) / taken
        errors = error_rate([words], [texts[name]])
        table.append([name, f"{taken:.2f}", f"{speed:.2f}×", f"{errors:.1%}"])
    return table


def prepare(store: Store) -> None:
    peer_folder(store)
    accuracy_table(store)


def tables(store: Store, quick: bool) -> dict[str, Table]:
    return {
        "speech-accuracy": accuracy_table(store),
        "speech-speed": speed_table(store, 1 if quick else ROUNDS),
    }
