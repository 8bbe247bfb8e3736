import json

import numpy as np
import pytest
import soundfile

from onnxq import InputError
from onnxq.data.arrays import array_samples
from onnxq.data.recordings import audio_samples
from onnxq.data.sources import Data, open_samples
from onnxq.data.text import read_documents, read_records
from onnxq.model.bundle import open_bundle
from onnxq.model.interface import Interface
from tests.graphs import parsed, square_product

PARTS = ("fitted", "held")
LINES = [f"this is line number {number} of the file" for number in range(2000)]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_lines_and_windows_hold_out_the_same_fifth(tmp_path, name):
    rows = LINES if name == "a.txt" else [json.dumps({"text": line}) for line in LINES]
    (path := tmp_path / name).write_text("\n\n".join(rows))
    fitted, held = ([text for (text,) in read_records(path, part=part)] for part in PARTS)
    assert sorted(fitted + held) == sorted(LINES) and 0.17 < len(held) / len(LINES) < 0.23
    documents = read_documents(path, blank_lines=False, part="fitted")
    assert [line for parts in documents for line in "".join(parts).splitlines()] == fitted


def test_arrays_are_split_by_sample():
    interface, x = Interface(square_product().graph), np.arange(10)[:, None].repeat(64, axis=1)
    fitted, held = (array_samples({"x": x}, interface, part) for part in PARTS)
    assert [sample["x"][0, 0] for sample in held] == [4, 9] and len(fitted) == 8


@pytest.mark.parametrize(("files", "seconds"), [(10, 1), (2, 5)])
def test_recordings_are_split_by_file_or_else_by_clip(tmp_path, files, seconds):
    config = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "chunk_length": 1}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    (folder := tmp_path / "audio").mkdir()
    for number in range(files):
        noise = np.random.default_rng(number).uniform(-1, 1, 16000 * seconds)
        soundfile.write(folder / f"{number}.wav", noise, 16000)
    model = parsed("(float[b, t] input_values) => (float[b, t] y) { y = Relu(input_values) }")
    fitted, held = (
        {
            s["input_values"].tobytes()
            for s in audio_samples(folder, Interface(model.graph), [tmp_path], seed, part)
        }
        for seed, part in enumerate(PARTS)
    )
    assert (len(fitted), len(held), len(fitted | held)) == (8, 2, 10)


def test_too_little_data_has_no_held_part():
    model, data = square_product(), Data("inputs", {"x": np.ones((4, 64))}, part="held")
    with pytest.raises(InputError, match="too little to hold some out"):
        open_samples(data, open_bundle(model), Interface(model.graph), dict)
