"""Audio files, Whisper's features, and transcription."""

import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import onnxq
from onnxq import InputError
from onnxq.data.audio import AudioFeatures, audio_blocks
from onnxq.model.whisper import Timestamps
from onnxq.model.whisper_languages import CODES
from tests.encoder_decoders.models import (
    RATE,
    WHISPER_TOKENS,
    chirp,
    configure,
    exported,
    save_sound,
    whisper_features,
)

ZERO = WHISPER_TOKENS["no_timestamps_token_id"] + 1
GERMAN, TRANSLATE = (
    WHISPER_TOKENS["lang_to_id"]["<|de|>"],
    WHISPER_TOKENS["task_to_id"]["translate"],
)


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
    sound = np.concatenate([*audio_blocks(save_sound(tmp_path / name, stereo, rate), RATE)])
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


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"language": "German"}, {}),
        ({"language": "<|de|>", "task": "translate"}, {}),
        ({"task": "translate", "forced_decoder_ids": [[1, GERMAN]]}, {}),
        ({"forced_decoder_ids": [[1, GERMAN]]}, {}),
        ({"forced_decoder_ids": [[1, None], [2, TRANSLATE]]}, {}),
        ({"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE], [3, ZERO - 1]]}, {}),
        ({"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE]]}, {"language": "english"}),
        ({"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE]], "lang_to_id": None}, {}),
        ({"forced_decoder_ids": [[1, ZERO - 1]], "lang_to_id": None, "task_to_id": None}, {}),
        ({"language": "en"}, {"task": "translate", "language": "de"}),
    ],
)
def test_language_and_task_are_read_in_each_form(settings, options, tmp_path):
    folder, model = exported("whisper", tmp_path / "whisper")
    configure(folder, **settings)
    given = json.loads((folder / "generation_config.json").read_text())
    config = transformers.GenerationConfig(**{k: v for k, v in given.items() if v is not None})
    features = whisper_features()(chirp(0.8), sampling_rate=RATE, return_tensors="pt")
    with mock.patch.object(model, "generation_config", config):
        expected = model.generate(
            features.input_features, max_new_tokens=12, return_dict_in_generate=True, **options
        ).sequences[0]
    sound = save_sound(tmp_path / "a.wav", chirp(0.8))
    result = onnxq.generate(folder, audio=sound, max_new_tokens=12, threads=1, **options)
    assert result["token_ids"] == expected[result["prompt_tokens"] :].tolist()


def test_forced_tokens_with_a_gap_are_refused(tmp_path):
    folder, _ = exported("whisper", tmp_path / "whisper")
    configure(folder, forced_decoder_ids=[[1, GERMAN], [3, ZERO - 1]])
    with pytest.raises(InputError, match="forced_decoder_ids must be"):
        onnxq.generate(folder, audio="a.wav")


def test_languages_have_the_names_that_transformers_knows():
    assert CODES == TO_LANGUAGE_CODE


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


def test_bad_audio_is_named(tmp_path):
    folder, _ = exported("whisper")
    (tmp_path / "text.wav").write_text("not sound")
    for options, message in [
        ({"audio": tmp_path / "text.wav"}, "cannot read .*text.wav as audio"),
        ({"audio": save_sound(tmp_path / "empty.wav", chirp(0))}, "holds no sound"),
        ({"audio": save_sound(tmp_path / "nan.wav", chirp(1) * np.nan)}, "NaN"),
        ({"audio": "a.wav", "language": "French"}, "has no language"),
        ({"prompt": "Hello"}, "give it a file with --audio"),
    ]:
        with pytest.raises(InputError, match=message):
            onnxq.generate(folder, **options)
