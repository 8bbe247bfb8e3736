"""Silence, repeats, segments, subtitles and folders of recordings, on scripted speech models."""

import json
import tracemalloc

import numpy as np
import pytest
import soundfile

import onnxq
from onnxq import InputError, OnnxqWarning
from onnxq.cli import main
from onnxq.generation import generate_many
from onnxq.generation.subtitles import subtitles
from tests.generation.scripted import (
    FAINT,
    RATE,
    SOFT,
    WORDS,
    save_graph,
    save_json,
    sound_file,
    tone,
    whisper,
)

pytestmark = pytest.mark.filterwarnings("ignore:the model has no KV cache")

SPEECH = ["en", "transcribe", "0.00", "w1", "w2", "0.40", "0.50", "w3", "0.90"]
NO_SPEECH = [{"no_speech": 0, "de": -3}, "transcribe", "0.00"]


def transcribe(model, *parts, **options):
    return onnxq.generate(model, audio=sound_file(model / "a.wav", *parts), threads=1, **options)


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["generate", *map(str, arguments), "--threads", "1"])
    return stop.value.code, capsys.readouterr()


def spans(result):
    return [tuple(segment.values()) for segment in result["segments"]]


@pytest.mark.parametrize(
    ("peak", "written"),
    [
        (0, WORDS[:20]),  # whatever the model would make of it
        (FAINT, WORDS[:20]),
        (SOFT, ["w9"]),
        (SOFT, ["w9"] * 40),
        (SOFT, [dict.fromkeys(WORDS[at : at + 4], 0) for at in range(20)]),  # guesses
    ],
)
def test_a_silent_window_adds_no_text_and_does_not_choose_the_language(peak, written, tmp_path):
    model = whisper(tmp_path, SPEECH, [*NO_SPEECH, *written])
    result = transcribe(model, tone(1, peak), tone(1))
    assert (result["text"], result["language"], result["silent_windows"]) == ("w1 w2 w3", "en", 1)
    assert spans(result) == [(1.0, 1.4, "w1 w2"), (1.5, 1.9, "w3")]
    alone = transcribe(model, tone(0.5, peak))
    assert (alone["text"], alone["language"], alone["segments"]) == ("", None, [])


def test_steady_noise_needs_less_doubt_than_a_lone_word_does(tmp_path):
    def text(first, *parts):
        model = whisper(tmp_path, SPEECH, [first, "transcribe", "untimed", "w9"])
        return transcribe(model, *parts)["text"]

    even, doubtful = {"no_speech": 0, "en": 0}, {"no_speech": 1, "en": 0}
    word = tone(0.7, FAINT), tone(0.3, SOFT)
    assert (text(even, tone(1, SOFT)), text(even, *word), text(doubtful, *word)) == ("", "w9", "w9")
    assert text("en", tone(1, SOFT)) == "w9"


def test_sure_speech_is_kept_though_the_model_doubts_that_anyone_speaks(tmp_path):
    model = whisper(tmp_path, SPEECH, [*NO_SPEECH, *WORDS[:20]])
    result = transcribe(model, tone(1, SOFT), tone(1))
    assert (result["text"].split(), result["language"]) == ([*WORDS[:20], "w1", "w2", "w3"], "de")


@pytest.mark.parametrize("seconds", [1, 2])
def test_a_window_that_repeats_itself_is_decoded_again(seconds, tmp_path):
    stuck = {"w9": 0, "end": -0.1}
    model = whisper(tmp_path, ["en", "transcribe", "0.00", "w1", *[stuck] * 60])
    pieces = []
    result = transcribe(model, tone(seconds), on_text=pieces.append)
    assert result["text"] == "".join(pieces) == transcribe(model, tone(seconds))["text"]
    assert result["text"].count("w1") == seconds and result["text"].count("w9") < 10 * seconds
    assert (result["repeating_windows"], result["stop"]) == (seconds, "end_token")
    greedy = transcribe(model, tone(seconds), temperature=0)
    assert greedy["text"].count("w9") > 50 and greedy["stop"] == "context_length"


def test_a_cut_phrase_is_read_again_and_times_count_from_the_recordings_start(tmp_path):
    model = whisper(tmp_path, "en transcribe 0.00 w1 0.80 0.80 w2")
    result = transcribe(model, tone(2), logprobs=True)
    assert spans(result) == [(0, 0.8, "w1"), (0.8, 1.6, "w1"), (1.6, 2.0, "w1")]
    assert len(result["logprobs"]) == len(result["token_ids"]) and result["audio_seconds"] == 2
    cut = transcribe(model, tone(2), stop=" w1")
    assert (cut["text"], cut["stop"], cut["audio_seconds"]) == ("w1", "stop_string", 2)


def test_a_long_recording_is_not_held_in_memory(tmp_path):
    model, minutes = whisper(tmp_path, SPEECH), 20
    with soundfile.SoundFile(tmp_path / "long.flac", "w", RATE, 1) as file:
        for _ in range(minutes):
            file.write(np.zeros(60 * RATE))
        file.write(tone(1))
    transcribe(model, tone(1))  # so that imports are not counted
    tracemalloc.start()
    result = onnxq.generate(model, audio=tmp_path / "long.flac", threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert spans(result)[0] == (1200, 1200.4, "w1 w2") and peak < minutes * 60 * RATE * 4 / 10


def test_subtitles_keep_their_text_as_text():
    segments = [{"start": 3599.9996, "end": 3600.0, "text": "a <b> &\n\n--> c\x1b"}]
    times = "01:00:00{0}000 --> 01:00:00{0}001"
    assert subtitles(segments, "srt") == f"1\n{times.format(',')}\na < b> & -- > c \n\n"
    vtt = f"WEBVTT\n\n{times.format('.')}\na &lt;b&gt; &amp; --&gt; c \n\n"
    assert subtitles(segments, "vtt") == vtt


def test_the_command_writes_subtitles(tmp_path, capsys):
    model, clip = whisper(tmp_path, SPEECH), sound_file(tmp_path / "a.wav", tone(1))
    srt = "1\n00:00:00,000 --> 00:00:00,400\nw1 w2\n\n2\n00:00:00,500 --> 00:00:00,900\nw3\n\n"
    code, printed = run(capsys, model, "--audio", clip, "--subtitles", "srt")
    assert (code, printed.out) == (0, srt)
    assert run(capsys, model, "--audio", clip, "-o", tmp_path / "a.srt")[0] == 0
    assert (tmp_path / "a.srt").read_text() == srt
    assert run(capsys, model, "--audio", clip, "-o", tmp_path / "new")[0] == 0
    assert (tmp_path / "new" / "a.txt").read_text() == "w1 w2 w3\n"
    (tmp_path / "link.txt").symlink_to(clip)
    code, printed = run(capsys, model, "--audio", clip, "-o", tmp_path / "link.txt")
    assert code == 2 and "would overwrite the input" in printed.err


def test_a_folder_gives_what_each_recording_does_alone(tmp_path, capsys):
    model = whisper(tmp_path / "model", SPEECH, "de transcribe 0.00 w7 0.30")
    sounds = {"a": [tone(3)], "b/c": [tone(1, SOFT), tone(1)], "d": [tone(1.5)], "f": [tone(1, 0)]}
    paths = [sound_file(tmp_path / "in" / f"{name}.wav", *parts) for name, parts in sounds.items()]
    (tmp_path / "in" / "e.wav").write_text("not sound")
    with pytest.warns(OnnxqWarning, match="recording 4: cannot read .*e.wav"):
        results = generate_many(model, audio=tmp_path / "in", batch_size=2, threads=1)
    assert results.pop(3).keys() == {"audio", "error"}
    for path, result in zip(paths, results, strict=True):
        alone = onnxq.generate(model, audio=path, threads=1)
        assert result["audio"] == str(path)
        assert (result["segments"], result["language"]) == (alone["segments"], alone["language"])

    command = [model, "--audio", tmp_path / "in", "--subtitles", "vtt", "-o", tmp_path / "out"]
    code, printed = run(capsys, *command)
    assert code == 2 and [json.loads(line)["number"] for line in printed.out.splitlines()] == [
        *range(1, 6)
    ]
    assert "00:00:00.300\nw7" in (tmp_path / "out" / "b" / "c.vtt").read_text()
    code, printed = run(capsys, *command)
    assert code == 2 and "a.vtt exists" in printed.err and not printed.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subtitles": "ass"}, "must be one of srt, vtt"),
        ({"task": "sing"}, "task must be one of"),
        ({"language": "germen"}, "Did you mean 'german'"),
        ({"system": "a"}, "goes with a prompt"),
    ],
)
def test_bad_options_are_named(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        transcribe(whisper(tmp_path, SPEECH), tone(1), **options)


def ctc_model(folder):
    """Each frame of 20 ms is the letter whose id is ten times the sound's level."""
    save_graph(
        folder / "model.onnx",
        """(float[b, n] input_values) => (float[b, t, 4] logits) {
            frames = Reshape(input_values, shape)
            levels = ReduceMean(frames, last)
            distances = Sub(levels, letters)
            sizes = Abs(distances)
            logits = Neg(sizes)
        }""",
        shape=np.array([1, -1, 320]),
        last=np.array([2]),
        letters=np.arange(4, dtype=np.float32) / 10,
    )
    features = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "do_normalize": False}
    save_json(folder, preprocessor_config=features, vocab={"<pad>": 0, "|": 1, "A": 2, "B": 3})
    return folder


def spelled(frames):
    return np.repeat(["_|AB".index(letter) / 10 for letter in frames], 320)


def test_a_ctc_model_collapses_its_frames_into_timed_words(tmp_path):
    result = transcribe(ctc_model(tmp_path), spelled("|_AA_AB||B" + "_" * 30 + "|BBA|_"))
    assert result["text"] == "AAB B BA"
    assert spans(result) == [(0.04, 0.2, "AAB B"), (0.82, 0.88, "BA")]


def test_no_word_is_cut_where_a_ctc_models_windows_meet(tmp_path):
    result = transcribe(ctc_model(tmp_path), spelled("AAB_BBAAB|___" * 300))
    assert result["text"] == " ".join(["ABBAB"] * 300)
    assert spans(result)[-1][1] == pytest.approx(result["audio_seconds"] - 0.08)
    assert max(end - start for start, end, _ in spans(result)) < 8
