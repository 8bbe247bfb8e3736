"""Audio files, Whisper's features, and transcription."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor

import onnxq
from onnxq import InputError
from onnxq.data.audio import AudioFeatures, read_audio
from onnxq.model import whisper
from onnxq.model.whisper import Timestamps
from tests.encoder_decoders.models import (
    RATE,
    WHISPER_TOKENS,
    chirp,
    exported,
    save_sound,
    whisper_features,
)

ZERO = WHISPER_TOKENS["no_timestamps_token_id"] + 1


@pytest.mark.parametrize(
    "extractor",
    [
        transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=2),
        transformers.Wav2Vec2FeatureExtractor(),
    ],
    ids=lambda extractor: type(extractor).__name__,
)
def test_features_equal_those_of_transformers(extractor):
    sound = chirp(1.3) + np.random.default_rng(0).normal(0, 0.01, 20800).astype(np.float32)
    expected = extractor(sound, sampling_rate=RATE)[extractor.model_input_names[0]]
    np.testing.assert_allclose(AudioFeatures(extractor.to_dict()).of(sound), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "rate"), [("a.wav", 8000), ("a.wav", 16000), ("a.flac", 44100), ("a.mp3", 48000)]
)
def test_any_rate_and_two_channels_give_the_same_sound(name, rate, tmp_path):
    stereo = chirp(1, rate)[:, None] * [0.5, 1.5]
    sound = read_audio(save_sound(tmp_path / name, stereo, rate), RATE)
    np.testing.assert_allclose(sound[400:-400], chirp(1)[400:-400], atol=0.03)


@pytest.mark.parametrize("language", [None, "en", "de"])
def test_a_transcript_equals_that_of_transformers(language, tmp_path):
    folder, model = exported("whisper")
    features = whisper_features()(chirp(0.8), sampling_rate=RATE, return_tensors="pt")
    options = {"max_new_tokens": 12, "language": language}
    expected = model.generate(features.input_features, task="transcribe", **options)
    result = onnxq.generate(folder, audio=save_sound(tmp_path / "a.wav", chirp(0.8)), **options)
    assert result["token_ids"] == expected[0].tolist()
    assert result["audio_seconds"] == 0.8 and result["language"] in {language or "en", "de"}


def test_timestamps_follow_the_rules_of_transformers():
    settings = WHISPER_TOKENS | {"eos_token_id": 300, "max_initial_timestamp_index": 5}
    theirs = WhisperTimeStampLogitsProcessor(transformers.GenerationConfig(**settings), 1)
    ours, random, stamps = Timestamps(settings), np.random.default_rng(0), 0
    for _ in range(20):
        text = [0]
        while len(text) < 12:
            scores = random.normal(0, 3, ZERO + 51).astype(np.float32)
            expected = theirs(torch.tensor([text]), torch.tensor(scores[None]))[0]
            ours.apply(scores, text[1:])
            np.testing.assert_array_equal(scores, expected)
            text.append(int(scores.argmax()))
        stamps += sum(token >= ZERO for token in text)
    assert stamps > 2 * 20  # more than those that begin a text


@pytest.mark.parametrize(
    ("new", "kept", "seconds"),
    [
        ([ZERO, 5, ZERO + 10, ZERO + 12, 6, 1], 3, 0.2),  # the second phrase was cut
        ([ZERO, 5, ZERO + 10, ZERO + 12, 1], 3, 0.2),
        ([ZERO, 5, ZERO + 10, ZERO + 12, 6, ZERO + 40, 1], 7, None),  # silence follows
        ([ZERO, 5, 6, 1], 4, None),
    ],
)
def test_a_phrase_that_a_window_cuts_is_left_to_the_next(new, kept, seconds):
    timestamps = Timestamps(WHISPER_TOKENS | {"eos_token_id": 1})
    assert timestamps.whole_phrases(new) == (new[:kept], seconds)


def test_a_rewrite_transcribes_long_audio_without_torch(tmp_path):
    onnxq.rewrite(exported("whisper")[0], tmp_path)
    code = (
        "import sys; from onnxq.cli import main\n"
        "try: main()\n"
        "finally: assert not {'torch', 'transformers', 'huggingface_hub'} & sys.modules.keys()"
    )
    sound = save_sound(tmp_path / "a.flac", chirp(3.5, 22050), 22050)
    command = [sys.executable, "-c", code, "generate", tmp_path, "--audio", sound, "--json"]
    command += ["--threads", "1"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["audio_seconds"] == 3.5 and result["text"]
    windows = result["prompt_tokens"] // 3  # each begins with the start, language and task
    assert windows >= 4


def test_a_few_words_in_silence_are_dropped_from_long_audio(tmp_path, monkeypatch):
    scores = np.zeros(ZERO, np.float32)
    for no_speech, expected in ((6, False), (7, True)):  # chances of 55% and 77%
        scores[ZERO - 2] = no_speech
        assert whisper.is_silence(WHISPER_TOKENS, scores) == expected

    monkeypatch.setattr(whisper, "is_silence", lambda *_: True)
    for seconds, tokens, silent in ((2.5, 4, 3), (0.5, 4, 0), (1.5, 12, 0)):
        sound = save_sound(tmp_path / "a.wav", chirp(seconds))
        result = onnxq.generate(exported("whisper")[0], audio=sound, max_new_tokens=tokens)
        assert (result["silent_windows"], bool(result["token_ids"])) == (silent, not silent)


def test_bad_audio_is_named(tmp_path):
    folder, _ = exported("whisper")
    (tmp_path / "text.wav").write_text("not sound")
    for options, message in [
        ({"audio": tmp_path / "text.wav"}, "cannot read .*text.wav as audio"),
        ({"audio": save_sound(tmp_path / "empty.wav", chirp(0))}, "holds no sound"),
        ({"audio": save_sound(tmp_path / "nan.wav", chirp(1) * np.nan)}, "NaN"),
        ({"audio": "a.wav", "language": "German"}, "a code such as"),
        ({"prompt": "Hello"}, "give it a file with --audio"),
    ]:
        with pytest.raises(InputError, match=message):
            onnxq.generate(folder, **options)
